"""The dataset interface, and loading of batches in worker processes."""

import multiprocessing
import os
import signal
import sys
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from pydantic import NonNegativeInt, PositiveInt
from torch.utils.data import DataLoader, default_collate, get_worker_info

from segwright.common.config import Config
from segwright.common.errors import UserError, collect_errors, report_data_error
from segwright.common.torch_internals import shut_down_workers

type SampleKey = tuple[int, tuple[int, ...] | None]  # a sample's index, and the seed of its augmentation

GPU_WORKER_COUNT = 4
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# Never "forkserver", the default since Python 3.14: a SIGTERM to the whole job kills that server, and the loader then
# reports its workers as dead. Forked workers also need no imports and share the dataset's memory.
WORKER_START_METHOD = "fork" if sys.platform == "linux" else "spawn"


class CacheStatistics(NamedTuple):
    """Of a dataset that computes each sample's cache entry on first use."""

    missing_count: int = 0  # the entries that all ranks together had to compute when this process started
    computed_count: int = 0  # by this process
    seconds: float = 0  # spent on `computed_count`


class Dataset[Batch](ABC):
    """A task's samples. A subclass sets `names` and defines `load_sample`; the other methods have defaults."""

    names: Sequence[str]  # one for each sample, independent of where the files are stored
    overlap: Mapping[str, str] = {}  # protocol entries of `evaluate` on the overlap with the training data
    gpu_batch_size: ClassVar[int] = 1  # the default of `eval.batch_size` on a GPU
    supports_workers: ClassVar[bool] = True  # if false, this process loads each batch when it is needed
    cache_statistics = CacheStatistics()  # for the estimate of a run's remaining time

    @abstractmethod
    def load_sample(self, index: int, rng: np.random.Generator | None) -> Any:
        """Return a sample. With `rng` it is augmented, and uses no other randomness; without, it is as scored."""

    def collate(self, samples: list[Any]) -> Batch:
        """Return the batch of `samples`. Tensors in it are moved to the device by `accelerate.utils.send_to_device`."""
        batch: Batch = default_collate(samples)
        return batch

    def get_batch_key(self, index: int) -> Hashable:
        """Return a key, such as the sample's shape. Only samples with equal keys share a batch in inference."""
        return None

    def iterate_passes(self, indices: list[int], batch: Batch) -> Iterator[tuple[Any, Any]]:
        """Split a batch into the model passes that score it.

        By default a batch is the pair of inputs and targets, and takes one pass. A recording or a floor is one sample
        of many passes, between which the predictor keeps its state.

        Args:
            indices: The indices of the batch's samples.
            batch: The result of `collate`, on the device.

        Yields:
            The argument of `Predictor.predict_batch`, and the targets for `Metric.update`.
        """
        assert isinstance(batch, Sequence)
        yield batch[0], batch[1]

    def count_passes(self, indices: list[int]) -> int:
        """Return the number of items that `iterate_passes` yields for these samples, for the progress bar."""
        return 1


class EvalConfig(Config):
    """The `eval.*` settings that all tasks have."""

    batch_size: PositiveInt | None = None
    """The samples in one pass on each device. `null` means 1, and on a GPU 32 images of one shape."""
    workers: NonNegativeInt | None = None
    """The data loader processes of each rank. `null` means `train.workers`; outside training, 4 on a GPU and 0 on a
    CPU."""

    resume_mutable_fields: ClassVar[tuple[str, ...]] = ("batch_size", "workers")


def load_batches[Batch](
    dataset: Dataset[Batch], batch_keys: Iterable[list[SampleKey]], worker_count: int, device: torch.device
) -> Generator[tuple[list[int], Batch], None, None]:
    """Load batches in order. Close the generator to end its workers.

    While errors are being collected, an unreadable sample is left out, and so is a batch that has no other.

    Args:
        dataset: The samples.
        batch_keys: For each batch, the keys of its samples.
        worker_count: The number of worker processes; with 0, this process loads.
        device: Where to move the batches.

    Yields:
        The indices of a batch's samples, and the batch.
    """
    if not dataset.supports_workers:
        worker_count = 0
    loader = DataLoader(
        _BatchReader(dataset),
        sampler=batch_keys,
        batch_size=None,
        collate_fn=_collate_identity,
        num_workers=worker_count,
        pin_memory=device.type == "cuda",
        worker_init_fn=_initialize_worker,
        multiprocessing_context=WORKER_START_METHOD if worker_count else None,
        generator=torch.Generator(),  # or starting the loader would draw from the global generator
    )
    # Workers inherit the signal mask, which protects them until `_initialize_worker` has run.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        iterator = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    try:
        for indices, batch, error_messages in iterator:
            for message in error_messages:
                report_data_error(message)
            if indices:
                yield indices, batch if device.type == "cpu" else send_to_device(batch, device, non_blocking=True)
    finally:
        if worker_count:  # workers ignore the signal with which Python ends them at exit
            shut_down_workers(iterator)


def plan_inference_batches(
    dataset: Dataset[Any], config: EvalConfig, accelerator: Accelerator, indices: Sequence[int] | None = None
) -> list[list[int]]:
    """Group samples into batches, which are the same on any number of ranks, and return this rank's shard.

    Args:
        dataset: The samples.
        config: Gives the batch size.
        accelerator: Gives the rank and the device.
        indices: The samples to include; default: all.

    Returns:
        The sample indices of each batch. A rank may get no batch.
    """
    batch_size = config.batch_size or (1 if accelerator.device.type == "cpu" else dataset.gpu_batch_size)
    groups = defaultdict[Hashable, list[int]](list)
    for index in range(len(dataset.names)) if indices is None else indices:
        groups[dataset.get_batch_key(index) if batch_size > 1 else None].append(index)
    batches = []
    for group in groups.values():
        batches += [group[start : start + batch_size] for start in range(0, len(group), batch_size)]
    return batches[accelerator.process_index :: accelerator.num_processes]


def load_inference_batches[Batch](
    dataset: Dataset[Batch], plan: Sequence[list[int]], config: EvalConfig, device: torch.device
) -> Generator[tuple[list[int], Batch], None, None]:
    """Load the batches of `plan_inference_batches` without augmentation. See `load_batches`."""
    worker_count = config.workers
    if worker_count is None:
        worker_count = 0 if device.type == "cpu" else GPU_WORKER_COUNT
    batch_keys: list[list[SampleKey]] = [[(index, None) for index in indices] for indices in plan]
    return load_batches(dataset, batch_keys, min(worker_count, len(plan)), device)


class _BatchReader[Batch](torch.utils.data.Dataset[Any]):
    def __init__(self, dataset: Dataset[Batch]) -> None:
        self.dataset = dataset

    def __getitem__(self, keys: list[SampleKey]) -> tuple[list[int], Batch | None, list[str]]:
        """Errors are returned, since PyTorch would put a worker's traceback into the message of a raised one."""
        indices = []
        samples = []
        error_messages = []
        for index, seed in keys:
            rng = None if seed is None else np.random.default_rng(seed)
            try:
                # A forked worker has only a copy of the collecting list, where an error would be lost.
                with collect_errors(None) if get_worker_info() else nullcontext():
                    samples.append(self.dataset.load_sample(index, rng))
                indices.append(index)
            except UserError as error:
                error_messages.append(str(error))
        return indices, self.dataset.collate(samples) if samples else None, error_messages


def _collate_identity(batch: Any) -> Any:
    return batch


def _initialize_worker(_worker_id: int) -> None:
    """Make a worker survive a signal to the whole job, so that its rank can save, but never outlive the rank."""
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
