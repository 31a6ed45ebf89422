"""The text of a model card that depends on the task."""

from typing import NamedTuple, Self


class TaskCard(NamedTuple):
    """What `TaskSpec.create_card` returns.

    Attributes:
        title: What the task's models do.
        tags: Tags for the hub's search.
        example: Python that uses `np` and `predictor`. It generates its input, so that it runs as it is.
        pipeline_tag: One of the hub's task names.
        load_arguments: Follows the weights in the example's call of `load_predictor`.
    """

    title: str
    tags: tuple[str, ...] = ()
    example: str = "print(predictor.class_names)\n"
    pipeline_tag: str | None = None
    load_arguments: str = ""

    def replace_example_with_note(self, note: str) -> Self:
        """Return the card for weights whose `predict` cannot run on arrays alone. `note` says why, in one line."""
        return self._replace(example=f"\n# {note}\nprint(predictor.model)\n")
