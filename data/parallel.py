"""Apply a function to every file of a data set, on all ranks and several threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from segwright.common.errors import skip_on_data_error
from segwright.common.progress import ProgressBar

MAX_THREAD_COUNT = 4  # each thread may hold a large file in memory


def map_across_processes[Item, Result](
    description: str, function: Callable[[Item], Result], items: Sequence[Item], accelerator: Accelerator
) -> list[Result]:
    """Apply `function` to each of `items`, on exactly one rank. All ranks must call this.

    Args:
        description: The label of the progress bar.
        function: Must be thread-safe, and return a picklable value.
        items: The same on every rank.
        accelerator: Gives the ranks.

    Returns:
        On every rank, all results in the order of `items`. Within `collect_errors`, an item for which `function` raises
        `UserError` has no result.
    """

    def process_item(index: int) -> list[tuple[int, Result]]:
        with skip_on_data_error():
            return [(index, function(items[index]))]
        return []

    local_indices = range(accelerator.process_index, len(items), accelerator.num_processes)
    local_results = []
    context = copy_context()  # so that the threads collect errors if the caller does
    with (
        ThreadPoolExecutor(min(torch.get_num_threads(), MAX_THREAD_COUNT)) as executor,
        ProgressBar(description, len(local_indices)) as progress_bar,
    ):
        # The executor waits for its running calls after Ctrl-C, and a single item may be a file that takes hours.
        map_indices = executor.map if len(local_indices) > 1 else map
        for results in map_indices(lambda index: context.copy().run(process_item, index), local_indices):
            local_results += results
            progress_bar.advance()
    return [result for _, result in sorted(gather_object(local_results), key=lambda entry: entry[0])]
