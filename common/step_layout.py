"""Which windows of a stream one step of a model reads, and on which grid. Models state it, and readers follow it."""

from typing import NamedTuple


class StepLayout(NamedTuple):
    """A step reads consecutive windows, and super-resolves one of them: its current window.

    Attributes:
        past_count: The number of windows before the current one.
        future_count: The number of windows after it.
        has_coarse_input: Whether they are counted on the input sensor's grid. Otherwise they are on the output grid.
        scores_first_window: Whether evaluation scores the first window too, repeated in place of its predecessors.
        needs_aligned_crops: Whether a crop on the output grid must start at an input pixel.
    """

    past_count: int = 1
    future_count: int = 1
    has_coarse_input: bool = False
    scores_first_window: bool = False
    needs_aligned_crops: bool = False

    @property
    def window_count(self) -> int:
        """The number of windows that a step reads."""
        return self.past_count + 1 + self.future_count

    def get_current_slice(self, sequence_length: int) -> slice:
        """Return the windows of a sequence that are the current window of a step, and so have a target."""
        return slice(self.past_count, sequence_length - self.future_count)

    def get_input_size(self, sensor_size: tuple[int, int], output_size: tuple[int, int]) -> tuple[int, int]:
        """Return the height and width of the model's count images."""
        return sensor_size if self.has_coarse_input else output_size
