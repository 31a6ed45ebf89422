"""Draw validation samples: whole groups, or a contiguous block with a gap from each sequence."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import scipy

from segwright.common.fingerprint import hash_text
from segwright.data.listing import get_natural_sort_key
from segwright.data.splits.config import SplitConfig
from segwright.data.splits.hashes import NO_HASH
from segwright.data.splits.names import MIN_SEQUENCE_LENGTH, parse_name_keys

GAP_FRACTION = 0.02  # of a sequence's length, before and after a block
MAX_GAP = 30  # samples

type SplitRole = Literal["train", "val", "gap"]


class Candidate(NamedTuple):
    stem: str
    content_hash: int
    group: str | None
    classes: Collection[int | str] = ()


def draw_roles(
    candidates: Sequence[Candidate],
    fixed_roles: Mapping[int, SplitRole],
    config: SplitConfig,
    *,
    can_divide_group: bool,
) -> list[SplitRole] | None:
    """Assign a role to each candidate.

    Args:
        candidates: The samples.
        fixed_roles: By index, the candidates that are already "train" or "val". Among related ones, "train" prevails.
        config: Gives the fraction to hold out, and the seed.
        can_divide_group: Whether to draw blocks if all candidates are in one group.

    Returns:
        The role of each candidate, or None if training or validation would be empty.
    """
    layout = _Layout(candidates)
    if len(layout.units) == 1 and can_divide_group:
        layout = _Layout([candidate._replace(group=None) for candidate in candidates])
    for keeps_classes, has_gaps in ((True, True), (True, False), (False, True), (False, False)):
        draw = _Draw(layout, fixed_roles, config, keeps_classes=keeps_classes, has_gaps=has_gaps)
        roles = draw.assign_roles()
        if "train" in roles and "val" in roles:
            return roles
    return None


def are_all_related(candidates: Sequence[Candidate]) -> bool:
    """Return whether all `candidates` are copies or formats of one sample."""
    return len(_Layout([candidate._replace(group=None) for candidate in candidates]).units) == 1


class _Layout:
    """The relations between candidates, which are identified by their indices.

    Attributes:
        units: The smallest sets that stay in one split: a group or a sample, with all copies.
        unit_indices: The index into `units` of each candidate.
        sequences: The candidates without a group, by directory and name prefix, in natural order.
        positions: For each of those, its sequence and its index in it.
    """

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        self.candidates = candidates
        name_keys = parse_name_keys([candidate.stem for candidate in candidates])
        first_indices: dict[Hashable, int] = {}
        edges = []
        sequences = defaultdict(list)
        for index, (candidate, keys) in enumerate(zip(candidates, name_keys, strict=True)):
            links: list[Hashable] = [("stem", candidate.stem)]
            if candidate.group is None:
                links.append(("item", keys.item))
                sequences[keys.sequence].append(index)
            else:
                links.append(("group", candidate.group))
            if candidate.content_hash != NO_HASH:
                links.append(candidate.content_hash)
            edges += [(index, other) for other in {first_indices.setdefault(link, index) for link in links}]
        rows, columns = np.array(edges).T
        graph = scipy.sparse.coo_array(
            (np.ones(len(edges), bool), (rows, columns)), shape=(len(candidates), len(candidates))
        )
        unit_count, labels = scipy.sparse.csgraph.connected_components(graph, directed=False)
        self.unit_indices: list[int] = labels.tolist()
        self.units: list[list[int]] = [[] for _ in range(unit_count)]
        for index, unit_index in enumerate(self.unit_indices):
            self.units[unit_index].append(index)
        self.sequences = list(sequences.values())
        self.positions: dict[int, tuple[list[int], int]] = {}
        for sequence in self.sequences:
            sequence.sort(key=lambda index: get_natural_sort_key(candidates[index].stem))
            self.positions.update({index: (sequence, position) for position, index in enumerate(sequence)})

    def expand_to_units(self, indices: Iterable[int]) -> set[int]:
        """Return all members of the units of `indices`."""
        return {member for unit in {self.unit_indices[index] for index in indices} for member in self.units[unit]}

    def find_neighbors(self, indices: Iterable[int]) -> set[int]:
        """Return the candidates that are at most a gap away from one of `indices`, in the same sequence."""
        # A gap in two to four numbered files would cost much of the training data.
        min_length = 3 if len(self.sequences) > 1 else MIN_SEQUENCE_LENGTH
        neighbors: set[int] = set()
        for index in indices:
            sequence, position = self.positions.get(index, ([], 0))
            if len(sequence) >= min_length:
                gap = min(math.ceil(GAP_FRACTION * len(sequence)), MAX_GAP)
                neighbors.update(sequence[max(position - gap, 0) : position + gap + 1])
        return neighbors


class _Draw:
    """One attempt, with or without gaps and the condition that every class stays in training."""

    def __init__(
        self,
        layout: _Layout,
        fixed_roles: Mapping[int, SplitRole],
        config: SplitConfig,
        *,
        keeps_classes: bool,
        has_gaps: bool,
    ) -> None:
        self._layout = layout
        self._config = config
        self._keeps_classes = keeps_classes
        self._has_gaps = has_gaps
        self._roles: list[SplitRole] = ["train"] * len(layout.candidates)
        self._train_count = len(self._roles)
        self._val_count = 0
        self._target_count = max(round(config.val_share * len(self._roles)), 1)
        self._class_counts = self._count_classes(range(len(self._roles)))  # of the training samples
        self._fixed_train = layout.expand_to_units(index for index, role in fixed_roles.items() if role == "train")
        self._ineligible = self._fixed_train | self._find_gap(self._fixed_train)
        fixed_val = layout.expand_to_units(index for index, role in fixed_roles.items() if role == "val")
        fixed_val -= self._fixed_train
        self._move_to_validation(fixed_val, self._find_removed(fixed_val))

    def assign_roles(self) -> list[SplitRole]:
        """Return the role of each candidate. Validation may be empty."""
        layout = self._layout
        fraction = self._config.val_share
        long_sequences: list[list[int]] = []
        short_sequences: list[list[int]] = []
        for sequence in sorted(layout.sequences, key=self._get_rank):
            is_long = len(sequence) >= max(round(1 / fraction), 3)
            (long_sequences if is_long else short_sequences).append(sequence)

        deficit = 0.0  # carried over, so that rounding errors do not add up
        for sequence in long_sequences:
            deficit += fraction * len(sequence) - self._count_held_out(sequence)
            deficit -= self._hold_out_block(sequence, min(round(deficit), self._target_count - self._val_count))

        groups = [unit for unit in layout.units if any(index not in layout.positions for index in unit)]
        groups += [sorted(layout.expand_to_units(sequence)) for sequence in short_sequences]
        groups.sort(key=self._get_rank)
        for max_excess in (0, 0.5):  # of a group's size: first those that fit, then those that reduce the error
            for group in groups:
                if len(group) * (1 - max_excess) <= self._target_count - self._val_count:
                    self._try_hold_out(group)
        for sequence in short_sequences:
            if self._val_count < 0.75 * self._target_count:
                self._hold_out_block(sequence, 1)
        if not self._val_count:
            for unit in sorted(layout.units, key=lambda unit: (len(unit), self._get_rank(unit))):
                if self._try_hold_out(unit):
                    break
        return self._roles

    def _hold_out_block(self, sequence: list[int], size: int) -> int:
        """Hold out `size` consecutive candidates if possible, and return by how many the held-out ones increased.

        Seed 0 selects the last block, which needs only one gap. Each further seed selects the block before.
        """
        if size < 1:
            return 0
        eligible = [index for index in sequence if index not in self._ineligible and self._roles[index] != "val"]
        size = max(min(size, len(eligible), len(sequence) - 1), 1)
        block_count = len(eligible) // size
        previous_count = self._count_held_out(sequence)
        for attempt in range(block_count):
            end = len(eligible) - (self._config.split_seed + attempt) % block_count * size
            if self._try_hold_out(eligible[end - size : end]):
                break
        return self._count_held_out(sequence) - previous_count

    def _try_hold_out(self, indices: Iterable[int]) -> bool:
        members = self._layout.expand_to_units(indices)
        if not members.isdisjoint(self._ineligible):
            return False
        removed = self._find_removed(members)
        if len(removed) == self._train_count:
            return False
        if self._keeps_classes and self._class_counts:
            loses_class = any(self._class_counts[name] == count for name, count in self._count_classes(removed).items())
            if loses_class or not self._count_classes(members):
                return False
        self._move_to_validation(members, removed)
        return True

    def _find_gap(self, indices: set[int]) -> set[int]:
        return self._layout.expand_to_units(self._layout.find_neighbors(indices)) if self._has_gaps else set()

    def _find_removed(self, members: set[int]) -> list[int]:
        """Return the candidates that training loses if `members` are held out."""
        affected = members | self._find_gap(members)
        return [index for index in affected if self._roles[index] == "train" and index not in self._fixed_train]

    def _move_to_validation(self, members: set[int], removed: list[int]) -> None:
        self._class_counts.subtract(self._count_classes(removed))
        self._train_count -= len(removed)
        self._val_count += len(members) - self._count_held_out(members)
        for index in removed:
            self._roles[index] = "gap"
        for index in members:
            self._roles[index] = "val"

    def _count_held_out(self, indices: Iterable[int]) -> int:
        return sum(1 for index in indices if self._roles[index] == "val")

    def _count_classes(self, indices: Iterable[int]) -> Counter[int | str]:
        return Counter(name for index in indices for name in self._layout.candidates[index].classes)

    def _get_rank(self, indices: list[int]) -> int:
        """Return a seeded random sort key that does not depend on the other candidates."""
        candidate = self._layout.candidates[indices[0]]
        return hash_text(f"{self._config.split_seed} {candidate.group or candidate.stem}")
