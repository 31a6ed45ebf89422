"""The samples of each step and their random seeds, as a pure function of `train.seed` and the step."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch

from segwright.common.loader import SampleKey
from segwright.train.engine.config import TrainConfig

type Sampler = Callable[[int, int], list[SampleKey]]  # (finished steps, micro-batch index) → the samples

# These numbers are part of each seed, so that the random streams are independent.
_ORDER_STREAM = 0
_AUGMENTATION_STREAM = 1
_DROPOUT_STREAM = 2


def get_sample_keys(config: TrainConfig, sample_count: int, step: int, micro_batch_index: int) -> list[SampleKey]:
    """Return the samples of one micro-batch. A batch may span two epochs.

    Args:
        config: The `train.*` settings.
        sample_count: The number of training samples.
        step: The number of finished steps.
        micro_batch_index: The micro-batch's index in the next step, counted over all ranks.

    Returns:
        For each sample, its index and the seed of its augmentation.
    """
    start = step * config.batch_size + micro_batch_index * config.micro_batch
    keys: list[SampleKey] = []
    for position in range(start, start + config.micro_batch):
        epoch, offset = divmod(position, sample_count)
        sample_index = int(_get_epoch_order(config.seed, sample_count, epoch)[offset])
        keys.append((sample_index, (config.seed, _AUGMENTATION_STREAM, position)))
    return keys


def create_shard_sampler(config: TrainConfig, shards: Sequence[Sequence[int]]) -> Sampler:
    """Return a sampler that spends an equal part of the run on each of `shards`, which hold sample indices, in turn."""
    total_steps = config.get_total_steps(sum(map(len, shards)))

    def get_shard_keys(step: int, micro_batch_index: int) -> list[SampleKey]:
        shard = shards[step * len(shards) // total_steps % len(shards)]
        return [(shard[index], seed) for index, seed in get_sample_keys(config, len(shard), step, micro_batch_index)]

    return get_shard_keys


def seed_micro_batch(seed: int, step: int, micro_batch_index: int) -> None:
    """Seed PyTorch for one micro-batch, so that dropout does not depend on the rank and no random state is saved."""
    sequence = np.random.SeedSequence((seed, _DROPOUT_STREAM, step, micro_batch_index))
    torch.manual_seed(int(sequence.generate_state(1)[0]))


@lru_cache(maxsize=2)
def _get_epoch_order(seed: int, sample_count: int, epoch: int) -> np.ndarray:
    return np.random.default_rng((seed, _ORDER_STREAM, epoch)).permutation(sample_count)
