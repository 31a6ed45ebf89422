"""Find the splits that the user has defined: by lists, or by directories at any depth."""

from segwright.common.errors import UserError
from segwright.data.splits.names import SPLIT_NAMES, find_directory_split, get_canonical_name
from segwright.data.splits.source import SplitSource, Subset


def find_explicit_subset[T](source: SplitSource[T], name: str) -> Subset[T] | None:
    """Return the samples of the split `name`, or None if the data does not define it."""
    subset = source.find_split(name)
    canonical_name = get_canonical_name(name)
    if subset or canonical_name not in SPLIT_NAMES or source.is_benchmark or source.find_split(source.train_name):
        return subset
    unassigned = _list_unassigned_samples(source)
    nested = [sample for sample in unassigned if find_directory_split(source.get_name(sample)) == canonical_name]
    return Subset(name, nested) if nested else None


def find_training_candidates[T](source: SplitSource[T]) -> tuple[Subset[T], dict[T, str]]:
    """Return the training split, which by default has every sample that no top-level split has.

    Returns:
        The candidates, and "val" or "test" for those of them that are in a nested directory of such a name.
    """
    if subset := source.find_split(source.train_name):
        return subset, {}
    if source.train_name != "train":
        raise create_missing_split_error(source, source.train_name)
    samples = _list_unassigned_samples(source)
    if not samples:
        raise UserError(f"{source.root}: has only validation and test {source.sample_noun}. Add some to train on.")
    directory_splits = {sample: find_directory_split(source.get_name(sample)) for sample in samples}
    nested_splits = {sample: split for sample, split in directory_splits.items() if split and split != "train"}
    return Subset("train", samples), nested_splits


def create_missing_split_error[T](source: SplitSource[T], name: str) -> UserError:
    """Return the error for a split that was asked for by `name` and does not exist."""
    return UserError(
        f"{source.root}: has no split {name}. Expected a directory or a list of {source.sample_noun} with that name. "
        "Correct the name; `--split all` scores everything."
    )


def _list_unassigned_samples[T](source: SplitSource[T]) -> list[T]:
    assigned: set[T] = set()
    for name in dict.fromkeys((source.val_name, "val", "test")):
        if subset := source.find_split(name):
            assigned.update(subset.samples)
    return [sample for sample in source.list_samples().samples if sample not in assigned]
