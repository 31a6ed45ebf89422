"""The training and validation splits of a run, and the record of them that its weights store."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import PurePath

from segwright.common.errors import UserError, format_list, report_data_error
from segwright.common.fingerprint import hash_text
from segwright.common.logging import log
from segwright.common.training_record import (
    MAX_RECORDED_HASHES,
    Boundary,
    TrainingRecord,
    pack_hashes,
    unpack_hashes,
)
from segwright.data.splits.assignment import assign_roles
from segwright.data.splits.cache import load_hashes
from segwright.data.splits.config import SplitConfig
from segwright.data.splits.draw import Candidate, SplitRole, are_all_related
from segwright.data.splits.explicit import create_missing_split_error, find_training_candidates
from segwright.data.splits.hashes import NO_HASH
from segwright.data.splits.source import SplitContext, Splits, SplitSource, Subset
from segwright.data.splits.version1 import find_version1_split, find_version1_trained_samples

_TRAINED_DATA_REMEDY = (
    "Add new {noun}, or start from weights that were not trained on these. To accept inflated scores, remove the "
    "record from the weights: `segwright export WEIGHTS OUT.safetensors training_record=false`."
)


def resolve_splits[T](
    source: SplitSource[T],
    config: SplitConfig,
    context: SplitContext | None = None,
    previous_roles: Mapping[T, SplitRole] | None = None,
) -> Splits[T]:
    """Return the splits of a run: those that it has stored, else the user's own, else a draw.

    Args:
        source: The data set.
        config: The task's data settings.
        context: The ranks, and the weights that the run starts from.
        previous_roles: For `prepare`, the result of its earlier draw.
    """
    resolver = _Resolver(source, config, context or SplitContext())
    if resolver.context.is_resuming:
        train, val = resolver.restore_subsets()
    elif resolver.explicit_val or "val" in resolver.nested_splits.values():
        train, val = resolver.select_explicit_subsets()
    else:
        train, val = resolver.draw_subsets(previous_roles or {})
    return Splits(train, val, resolver.create_record(train, val))


class _Resolver[T]:
    def __init__(self, source: SplitSource[T], config: SplitConfig, context: SplitContext) -> None:
        self.source = source
        self.config = config
        self.context = context
        self.candidates, self.nested_splits = find_training_candidates(source)
        self.explicit_val = source.find_split(source.val_name)
        if self.explicit_val is None and source.val_name != "val":
            raise create_missing_split_error(source, source.val_name)
        self._explicit_val_samples = self.explicit_val.samples if self.explicit_val else []
        samples = list(dict.fromkeys(self.candidates.samples + self._explicit_val_samples))
        self._hashes = dict(zip(samples, load_hashes(source, samples, context.accelerator), strict=True))
        self._version1_split = find_version1_split(source, self.candidates.samples, context.metadata)
        self._initial_record = self._get_initial_record()
        self._trained_hashes = unpack_hashes(self._initial_record.trained)

    def restore_subsets(self) -> tuple[Subset[T], Subset[T]]:
        """Return a resumed run's subsets. Names identify them, so that a repaired sample stays in its split."""
        record = self._initial_record
        val_names = unpack_hashes(record.val_names)
        excluded_names = val_names | unpack_hashes(record.unused_train_names)
        unused_val_names = unpack_hashes(record.unused_val_names)
        train = [sample for sample in self.candidates.samples if self._hash_name(sample) not in excluded_names]
        held_out = [sample for sample in self.candidates.samples if self._hash_name(sample) in val_names]
        val = [sample for sample in self._explicit_val_samples if self._hash_name(sample) not in unused_val_names]
        if self.context.metadata and self.context.metadata.training_record is None:
            train = list(filter(self.source.has_version1_format, train))
            val = list(filter(self.source.has_version1_format, val))
        if not train and len(held_out) == 1 and record.boundaries:
            *_, boundary = record.boundaries.values()
            return self._divide_sample(held_out[0], boundary)
        if not train or not (val or held_out):
            raise UserError(
                f"{self.source.root}: the run cannot continue, because its "
                f"{'validation' if train else 'training'} data is not there. Restore the files and their names, or "
                "start a new run in another --out."
            )
        description = self.explicit_val.description if self.explicit_val else self._describe_draw(held_out)
        return replace(self.candidates, samples=train), Subset(description, val + held_out)

    def select_explicit_subsets(self) -> tuple[Subset[T], Subset[T]]:
        """Return the user's own splits, after checking that validation has no training sample."""
        source = self.source
        train = replace(self.candidates, samples=self._list_unreserved_candidates())
        nested = [sample for sample, split in self.nested_splits.items() if split == "val"]
        val = Subset(self.explicit_val.description if self.explicit_val else "val", self._explicit_val_samples + nested)
        if (source.is_benchmark and not self.context.is_checking) or PurePath(source.train_name).stem == "trainval":
            return train, val
        val = self._remove_duplicates(train, val)
        trained = {sample for sample in val.samples if self._hashes[sample] in self._trained_hashes}
        if len(trained) == len(val.samples):
            raise self._create_trained_data_error(f"of {val.description}")
        if trained:
            names = format_list(sorted(map(source.get_name, trained)))
            log.warning(f"left out of validation, since train.init was trained on them: {names}.")
        return train, replace(val, samples=[sample for sample in val.samples if sample not in trained])

    def draw_subsets(self, previous_roles: Mapping[T, SplitRole]) -> tuple[Subset[T], Subset[T]]:
        """Hold out some training candidates, or a part of the only one."""
        source = self.source
        hashes = {sample: self._hashes[sample] for sample in self._list_unreserved_candidates()}
        required_roles: dict[T, SplitRole] = {}
        validated_hashes = unpack_hashes(self._initial_record.validated)
        for sample, content_hash in hashes.items():
            if content_hash in self._trained_hashes:
                required_roles[sample] = "train"
            elif content_hash in validated_hashes:
                required_roles[sample] = "val"
        roles = assign_roles(source, hashes, self.config, self.context.accelerator, required_roles, previous_roles)
        if roles is not None:
            val = [sample for sample, role in roles.items() if role == "val"]
            train = [sample for sample, role in roles.items() if role == "train"]
            gap_count = len(roles) - len(train) - len(val)
            if gap_count:
                log.info(f"Unused {source.sample_noun}, as a gap between training and validation: {gap_count:,}.")
            return replace(self.candidates, samples=train), Subset(self._describe_draw(val), val)

        first_sample = next(iter(hashes))
        is_trained = "train" in required_roles.values()
        are_copies = are_all_related([Candidate(source.get_stem(sample), hashes[sample], None) for sample in hashes])
        if are_copies:
            # Of several formats, the one with a recorded boundary comes first.
            first_sample = max(hashes, key=lambda sample: hashes[sample] in self._initial_record.boundaries)
            boundary = self._initial_record.boundaries.get(hashes[first_sample])
            if boundary is None and not is_trained:
                boundary = source.select_boundary(first_sample)
            if boundary is not None:
                return self._divide_sample(first_sample, boundary)
        if is_trained:
            raise self._create_trained_data_error("that could be held out")
        only_name = source.get_name(first_sample) if are_copies else f"the group {source.get_group(first_sample)}"
        copy_note = f" and {len(hashes) - 1:,} copies of it" if are_copies and len(hashes) > 1 else ""
        raise UserError(
            f"{source.root}: has only {only_name}{copy_note}. Training and validation need one each. "
            f"Add other {source.sample_noun}."
        )

    def create_record(self, train: Subset[T], val: Subset[T]) -> TrainingRecord:
        """Return the record of the initial weights, extended by this run."""
        initial_record = self._initial_record
        trained_hashes = {self._hashes[sample] for sample in train.samples}
        boundaries = {key: value for key, value in initial_record.boundaries.items() if key not in trained_hashes}
        if train.boundary is not None:
            boundaries[self._hashes[train.samples[0]]] = train.boundary  # `restore_subsets` takes the last entry
        explicit_val = set(self._explicit_val_samples)
        unused = set(self.candidates.samples).difference(train.samples, set(val.samples) - explicit_val)
        record = TrainingRecord(
            trained=pack_hashes((trained_hashes | self._trained_hashes) - {NO_HASH}),
            validated=self._pack_content_hashes(val.samples),
            gap=self._pack_content_hashes(unused.difference(self.nested_splits)),
            val_names=pack_hashes(self._hash_name(sample) for sample in val.samples if sample not in explicit_val),
            unused_train_names=pack_hashes(map(self._hash_name, unused)),
            unused_val_names=pack_hashes(map(self._hash_name, explicit_val.difference(val.samples))),
            boundaries=boundaries,
            is_complete=initial_record.is_complete and self.source.has_content_hashes,
        )
        if record.hash_count > MAX_RECORDED_HASHES:
            raise UserError(
                f"{self.source.root}: needs {record.hash_count:,} hashes in the training record, and the limit is "
                f"{MAX_RECORDED_HASHES:,}. Train on fewer {self.source.sample_noun}."
            )
        return record

    def _get_initial_record(self) -> TrainingRecord:
        """For weights of format version 1, whatever they did not hold out of their data counts as trained on."""
        context = self.context
        if context.metadata is None:
            return TrainingRecord()
        if context.metadata.training_record is not None:
            return context.metadata.training_record
        record = TrainingRecord(is_complete=context.is_resuming and not context.has_initial_weights)
        if self._version1_split is None and self.explicit_val is None:
            named = find_version1_trained_samples(self.source, self.candidates.samples, context.metadata)
            return replace(record, trained=self._pack_content_hashes(named))
        if self._version1_split is None or (self.explicit_val and not self._version1_split.is_partial):
            return record
        held_out, is_partial = self._version1_split
        record = replace(record, val_names=pack_hashes(map(self._hash_name, held_out)))
        if is_partial:
            boundaries = {self._hashes[held_out[0]]: self.source.select_version1_boundary(held_out[0])}
            return replace(record, trained=self._pack_content_hashes(held_out), boundaries=boundaries)
        trained = self._pack_content_hashes(set(self.candidates.samples).difference(held_out))
        return replace(record, trained=trained, validated=self._pack_content_hashes(held_out))

    def _list_unreserved_candidates(self) -> list[T]:
        samples = [sample for sample in self.candidates.samples if sample not in self.nested_splits]
        if not samples:
            raise UserError(f"{self.source.root}: has only validation and test {self.source.sample_noun}.")
        return samples

    def _remove_duplicates(self, train: Subset[T], val: Subset[T]) -> Subset[T]:
        source = self.source
        train_samples = set(train.samples)
        originals = {self._hashes[sample]: sample for sample in reversed(train.samples)}
        originals.pop(NO_HASH, None)
        pairs = {}
        messages = []  # for `check`, which lists each error
        for sample in val.samples:
            name = source.get_name(sample)
            if sample in train_samples:
                pairs[sample] = name
                messages.append(f"{name}: in both val and train. Remove it from one split.")
            elif self._hashes[sample] in originals:
                original_name = source.get_name(originals[self._hashes[sample]])
                pairs[sample] = f"{name} = {original_name}"
                messages.append(f"{name}: is in both val and train, where its name is {original_name}. Remove one.")
        if not pairs:
            return val
        pair_list = format_list(list(pairs.values()), 10)
        remaining = [sample for sample in val.samples if sample not in pairs]
        if remaining and self.config.duplicates == "drop":
            log.warning(f"left out of validation, since they are also training {source.sample_noun}: {pair_list}.")
            return replace(val, samples=remaining)
        remedy = "Remove one of each pair"
        remedy += ", or set data.duplicates=drop to leave them out of validation." if remaining else "."
        report_data_error(
            f"{source.root}: {pair_list}: in both validation and training. {remedy}",
            messages,
        )
        return val

    def _divide_sample(self, sample: T, boundary: Boundary) -> tuple[Subset[T], Subset[T]]:
        train = self.source.create_partial_subset(sample, boundary, is_held_out=False)
        return train, self.source.create_partial_subset(sample, boundary, is_held_out=True)

    def _describe_draw(self, held_out: list[T]) -> str:
        if "val" in self.nested_splits.values():
            return "val"
        return f"the {len(held_out)} of {len(self.candidates.samples)} {self.source.sample_noun} held out"

    def _create_trained_data_error(self, scope: str) -> UserError:
        noun = self.source.sample_noun
        remedy = _TRAINED_DATA_REMEDY.format(noun=noun)
        return UserError(
            f"{self.source.root}: train.init was trained on all {noun} {scope}, so none can validate. {remedy}"
        )

    def _hash_name(self, sample: T) -> int:
        return hash_text(self.source.get_name(sample))

    def _pack_content_hashes(self, samples: Iterable[T]) -> bytes:
        return pack_hashes({self._hashes[sample] for sample in samples} - {NO_HASH})
