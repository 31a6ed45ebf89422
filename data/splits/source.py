"""What a task supplies to the split logic, and what it gets back."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from accelerate import Accelerator

from segwright.common.checkpoint import ModelMetadata
from segwright.common.training_record import Boundary, TrainingRecord


@dataclass(frozen=True)
class Subset[T]:
    """Some samples of a data set."""

    description: str  # their origin, for messages and results
    samples: list[T]
    boundary: Boundary | None = None  # if set, the subset is the part of one sample on one side of it
    is_held_out: bool = False  # which side of `boundary`
    overlap: Mapping[str, str] = field(default_factory=dict)  # for `evaluate`: protocol entries on training samples


@dataclass(frozen=True)
class Splits[T]:
    train: Subset[T]
    val: Subset[T]
    record: TrainingRecord  # for the run's weights


@dataclass(frozen=True)
class SplitContext:
    """The command that needs a split. The default is a new run in a single process."""

    accelerator: Accelerator | None = None  # its ranks share the hashing, so all of them must make the same calls
    metadata: ModelMetadata | None = None  # of the weights that are resumed, fine-tuned or scored
    is_resuming: bool = False
    has_initial_weights: bool = False  # whether `train.init` is set
    is_checking: bool = False  # `check` reports the duplicates of a benchmark too


class SplitSource[T](ABC):
    """A task's samples. `T` is any hashable value that identifies one.

    Attributes:
        root: The data set's path.
        sample_noun: What the samples are, in the plural.
        train_name: The argument of `find_split` for the training split.
        val_name: That for the validation split. A name other than "val" must exist.
        decoder_settings: The settings on which `compute_hash` and `read_classes` depend, for the cache.
        is_benchmark: Whether the splits are those of a published benchmark, which are used as they are.
        has_content_hashes: False if `compute_hash` cannot read the inputs, and so misses copies.
        can_divide_group: Whether a block of a group may be held out, if the data has only one group.
    """

    root: Path
    sample_noun = "samples"
    train_name = "train"
    val_name = "val"
    decoder_settings = ""
    is_benchmark = False
    has_content_hashes = True
    can_divide_group = True

    @abstractmethod
    def list_samples(self) -> Subset[T]:
        """Return all samples."""

    @abstractmethod
    def find_split(self, name: str) -> Subset[T] | None:
        """Return the split that a list, a top-level directory or a benchmark defines, or None."""

    @abstractmethod
    def get_name(self, sample: T) -> str:
        """Return a unique name that does not depend on where `root` is: a relative path with forward slashes."""

    @abstractmethod
    def get_files(self, sample: T) -> Iterable[Path]:
        """Return the files that `compute_hash` and `read_classes` read. Without any, their results are not cached."""

    @abstractmethod
    def compute_hash(self, sample: T) -> int:
        """Return the hash of the decoded inputs without labels, or `NO_HASH` if they are blank. Is thread-safe."""

    def list_checked_files(self, samples: Sequence[T]) -> list[Path]:
        """Return the files, with labels and calibrations, that must be unchanged for a run on `samples` to resume."""
        return [path for sample in samples for path in self.get_files(sample)]

    def list_large_files(self, samples: Sequence[T]) -> list[Path]:
        """Return further files that must be unchanged. Only their size and their middle 64 KiB are compared."""
        return []

    def get_stem(self, sample: T) -> str:
        """Return the name without a file suffix. Samples with one stem are formats of the same content."""
        return self.get_name(sample)

    def get_group(self, sample: T) -> str | None:
        """Return the scene, sequence or building that the layout defines for `sample`, or None."""
        return None

    def read_classes(self, sample: T) -> Collection[int | str]:
        """Return the classes that occur in the labels. Is thread-safe."""
        return ()

    def select_boundary(self, sample: T) -> Boundary | None:
        """Return where to divide the only sample of a data set, or None if samples cannot be divided."""
        return None

    def describe_part(self, sample: T, *, is_held_out: bool) -> str:
        """Return the description of the part of `sample` on one side of its boundary."""
        return f"a part of {self.get_name(sample)}"

    def get_default_subset(self) -> Subset[T]:
        """Return what `evaluate` scores of new data that has no validation split."""
        return self.list_samples()

    def has_version1_format(self, sample: T) -> bool:
        """Return whether release 0.1.0 read the file format of `sample`. It skipped the files of other formats."""
        return True

    def get_version1_keys(self, sample: T) -> Collection[str]:
        """Return the values by which the `data.held_out` of weights without a record may refer to `sample`."""
        return ()

    def select_version1_boundary(self, sample: T) -> Boundary:
        """Return where weights without a record divided `sample`."""
        return self.select_boundary(sample) or {}

    def create_partial_subset(self, sample: T, boundary: Boundary, *, is_held_out: bool) -> Subset[T]:
        """Return the part of `sample` on one side of `boundary`."""
        return Subset(self.describe_part(sample, is_held_out=is_held_out), [sample], boundary, is_held_out)
