"""Draw a split in which samples keep the roles that initial weights or an earlier draw gave them."""

from collections.abc import Mapping, Sequence

from accelerate import Accelerator

from segwright.common.fingerprint import hash_text
from segwright.common.logging import log
from segwright.data.splits.cache import load_classes, open_cache
from segwright.data.splits.config import SplitConfig
from segwright.data.splits.draw import Candidate, SplitRole, draw_roles
from segwright.data.splits.source import SplitSource


def assign_roles[T](
    source: SplitSource[T],
    hashes: Mapping[T, int],
    config: SplitConfig,
    accelerator: Accelerator | None,
    required_roles: Mapping[T, SplitRole],
    previous_roles: Mapping[T, SplitRole],
) -> dict[T, SplitRole] | None:
    """Return the role of each sample, or None if training or validation would be empty.

    Args:
        source: The data set.
        hashes: The samples to assign, with their content hashes.
        config: Gives the fraction to hold out, and the seed.
        accelerator: All of its ranks must call this.
        required_roles: The roles that `train.init` gives.
        previous_roles: Roles to keep unless a split would be empty. If there is none, the last draw for this
            directory and `config` is kept, which the cache directory has.
    """
    samples = list(hashes)
    candidates = [
        Candidate(source.get_stem(sample), hashes[sample], source.get_group(sample), classes)
        for sample, classes in zip(samples, load_classes(source, samples, accelerator), strict=True)
    ]

    def draw_with(preferred_roles: Mapping[T, SplitRole]) -> list[SplitRole] | None:
        known_roles = {**preferred_roles, **required_roles}
        fixed_roles = {index: known_roles[sample] for index, sample in enumerate(samples) if sample in known_roles}
        return draw_roles(candidates, fixed_roles, config, can_divide_group=source.can_divide_group)

    if previous_roles or required_roles:
        roles = draw_with(previous_roles) or draw_with({})
        return dict(zip(samples, roles, strict=True)) if roles else None

    cache = open_cache(source, f"sides-{config.val_share}-{config.split_seed}", accelerator)
    keys = [f"{hashes[sample] or hash_text(source.get_name(sample)):016x}" for sample in samples]
    entries = cache.read_entries()
    cached_roles = {sample: entries[key] for sample, key in zip(samples, keys, strict=True) if key in entries}
    roles = draw_with({})
    if roles is None:
        return None
    if cached_roles:
        retained_roles = draw_with(cached_roles)
        if retained_roles and retained_roles != roles and _has_similar_size(retained_roles, roles):
            log.info(f"The data has changed. Its {source.sample_noun} stay in their earlier splits, from {cache.path}.")
            roles = retained_roles
    cache.write_entries(dict(zip(keys, roles, strict=True)))
    return dict(zip(samples, roles, strict=True))


def _has_similar_size(roles: Sequence[SplitRole], reference_roles: Sequence[SplitRole]) -> bool:
    """Removing files can leave an earlier draw far from `data.val_share`."""
    return 1 / 3 <= roles.count("val") / reference_roles.count("val") <= 3
