"""Select the samples that `evaluate` scores, and state their overlap with the training data."""

from dataclasses import replace

from segwright.common.errors import UserError
from segwright.common.fingerprint import hash_text
from segwright.common.training_record import TrainingRecord, unpack_hashes
from segwright.data.splits.cache import load_hashes
from segwright.data.splits.explicit import create_missing_split_error, find_explicit_subset, find_training_candidates
from segwright.data.splits.names import get_canonical_name
from segwright.data.splits.source import SplitContext, SplitSource, Subset
from segwright.data.splits.version1 import find_version1_split

OVERLAP_KEY = "training_overlap"  # keys of a result's protocol
OMITTED_KEY = "not_scored"


def select_evaluation_subset[T](
    source: SplitSource[T], name: str | None, context: SplitContext | None = None
) -> Subset[T]:
    """Return the samples to score, with `Subset.overlap`.

    Args:
        source: The data set.
        name: The value of `--split`. None selects the validation split, else what the weights held out of this data,
            else all samples that they were not trained on.
        context: The ranks, and the weights to score.
    """
    context = context or SplitContext()
    record = context.metadata.training_record if context.metadata else None
    role = "val" if name is None else get_canonical_name(name)
    explicit_subset = None
    if role == "all":
        explicit_subset = source.find_split("all") or source.list_samples()
    elif role == "train" and not source.find_split(name or role):
        candidates, nested_splits = find_training_candidates(source)
        explicit_subset = replace(
            candidates, samples=[item for item in candidates.samples if item not in nested_splits]
        )
    else:
        explicit_subset = find_explicit_subset(source, name or source.val_name)
        if explicit_subset is None and role == "val":
            explicit_subset = find_explicit_subset(source, "val")
    if explicit_subset is None and role != "val":
        raise create_missing_split_error(source, role)
    is_training_split = role == "train" or name == source.train_name
    if record is None:
        return _select_without_record(source, name, explicit_subset, context, is_training_split)

    selector = _Selector(source, explicit_subset or source.list_samples(), record, context)
    if explicit_subset is None:
        return selector.select_held_out(name)
    if role != "val":
        return selector.select_training_subset() if is_training_split else selector.describe_overlap(explicit_subset)
    untrained = selector.list_untrained(explicit_subset.samples)
    if name is not None and (source.is_benchmark or not untrained):
        return selector.describe_overlap(explicit_subset)
    return selector.describe_overlap(replace(explicit_subset, samples=untrained))


class _Selector[T]:
    """Compares `subset` with a training record."""

    def __init__(self, source: SplitSource[T], subset: Subset[T], record: TrainingRecord, context: SplitContext):
        self._source = source
        self._subset = subset
        self._record = record
        self._hashes = dict(zip(subset.samples, load_hashes(source, subset.samples, context.accelerator), strict=True))
        self._trained = self._find_samples(record.trained)
        self._validated = self._find_samples(record.validated) - self._trained
        self._gap = self._find_samples(record.gap) - self._validated - self._trained

    def list_untrained(self, samples: list[T]) -> list[T]:
        """Return those of `samples` that are not in the training record."""
        return [sample for sample in samples if sample not in self._trained]

    def select_held_out(self, name: str | None) -> Subset[T]:
        """Return what to score of data without a validation split."""
        source = self._source
        samples = self._subset.samples
        if not (self._trained or self._validated or self._gap):
            if name is not None:
                raise create_missing_split_error(source, name)
            return self.describe_overlap(source.get_default_subset())
        untrained = [sample for sample in self.list_untrained(samples) if sample not in self._gap]
        if self._trained and self._is_mostly_known():
            # This is the run's own data, in which a blank or an edited sample is known by its name.
            val_names = unpack_hashes(self._record.val_names)
            held_out = [
                sample
                for sample in untrained
                if sample in self._validated or hash_text(source.get_name(sample)) in val_names
            ]
            if held_out:
                description = f"the {len(held_out)} of {len(samples)} {source.sample_noun} held out"
                return self.describe_overlap(Subset(description, held_out))
        if not untrained and (partial_subset := self._find_partial_subset(is_held_out=True)):
            return replace(partial_subset, overlap=self._create_overlap(0, 1))
        description = self._subset.description
        if len(untrained) < len(samples):
            description = f"the {len(untrained)} of {len(samples)} {source.sample_noun} not trained on"
        return self.describe_overlap(Subset(description, untrained))

    def select_training_subset(self) -> Subset[T]:
        """Return the subset without what the run held out of it."""
        partial_subset = self._find_partial_subset(is_held_out=False) if len(self._subset.samples) == 1 else None
        held_out = self._validated | self._gap if self._trained else set()
        samples = [sample for sample in self._subset.samples if sample not in held_out]
        return self.describe_overlap(partial_subset or replace(self._subset, samples=samples))

    def describe_overlap(self, subset: Subset[T]) -> Subset[T]:
        """Return `subset` with its protocol entries. Raise `UserError` if it is empty."""
        source = self._source
        if not subset.samples:
            raise UserError(
                f"{source.root}: these weights were trained on all {source.sample_noun} of "
                f"{self._subset.description}, or on their neighbors in a sequence. Name other data, or pass "
                "`--split all` to score training data."
            )
        trained_count = len(self._trained.intersection(subset.samples))
        overlap = self._create_overlap(trained_count, len(subset.samples))
        omitted = set(self._subset.samples).difference(subset.samples)
        if omitted:
            omitted_trained_count = len(omitted & self._trained)
            overlap[OMITTED_KEY] = (
                f"{omitted_trained_count:,} {source.sample_noun} that were trained on, "
                f"and {len(omitted) - omitted_trained_count:,} others"
            )
        return replace(subset, overlap=overlap)

    def _is_mostly_known(self) -> bool:
        """Return whether the record has most samples. No run reads the test split, so its size must not matter."""
        known_samples = self._trained | self._validated | self._gap
        test_subset = find_explicit_subset(self._source, "test")
        unknown_samples = set(self._subset.samples).difference(
            known_samples, test_subset.samples if test_subset else ()
        )
        return len(known_samples) > len(unknown_samples)

    def _create_overlap(self, trained_count: int, sample_count: int) -> dict[str, str]:
        text = f"{trained_count:,} of the {sample_count:,} scored {self._source.sample_noun} were trained on"
        if not self._source.has_content_hashes:
            text += "; unknown for copies, since this data has no content hashes"
        elif not self._record.is_complete:
            text += "; unknown for earlier training that has no record"
        return {OVERLAP_KEY: text}

    def _find_partial_subset(self, *, is_held_out: bool) -> Subset[T] | None:
        for sample, content_hash in self._hashes.items():
            if content_hash in self._record.boundaries:
                boundary = self._record.boundaries[content_hash]
                return self._source.create_partial_subset(sample, boundary, is_held_out=is_held_out)
        return None

    def _find_samples(self, packed_hashes: bytes) -> set[T]:
        hashes = unpack_hashes(packed_hashes)
        return {sample for sample, content_hash in self._hashes.items() if content_hash in hashes}


def _select_without_record[T](
    source: SplitSource[T],
    name: str | None,
    explicit_subset: Subset[T] | None,
    context: SplitContext,
    is_training_split: bool,
) -> Subset[T]:
    """Select by the split that format version 1 stores. The authors' files have none."""
    unknown_overlap = {OVERLAP_KEY: "unknown: these weights have no record of their training data"}
    # Release 0.1.0 ignored nested split directories, and drew its split from all of their samples.
    is_nested_val = get_canonical_name(name or "val") == "val" and not source.find_split(name or source.val_name)
    if explicit_subset is not None and not (is_training_split or is_nested_val):
        return replace(explicit_subset, overlap=unknown_overlap)
    subset = source.find_split(source.train_name) or source.list_samples()
    stored_split = find_version1_split(source, subset.samples, context.metadata)
    if stored_split is None:
        if explicit_subset is None and name is not None:
            raise create_missing_split_error(source, name)
        return replace(explicit_subset or source.get_default_subset(), overlap=unknown_overlap)

    samples = stored_split.held_out
    if stored_split.is_partial:
        boundary = source.select_version1_boundary(samples[0])
        subset = source.create_partial_subset(samples[0], boundary, is_held_out=not is_training_split)
    elif is_training_split:
        held_out = set(samples)
        subset = replace(subset, samples=[sample for sample in subset.samples if sample not in held_out])
    else:
        subset = Subset(f"the {len(samples)} of {len(subset.samples)} {source.sample_noun} held out", samples)
    if not subset.samples:
        raise create_missing_split_error(source, "train")
    counts = f"{len(subset.samples) if is_training_split else 0:,} of the {len(subset.samples):,}"
    return replace(
        subset, overlap={OVERLAP_KEY: f"{counts} scored {source.sample_noun} were trained on, by the stored split"}
    )
