"""The scenes of a point MLP, which are scored and predicted block by block."""

from collections.abc import Iterator

import numpy as np

from segwright.common.errors import wrap_read_errors
from segwright.common.logging import log
from segwright.data.minkowski.blocks import BlockStore
from segwright.data.minkowski.dataset import FrameDataset, SceneDataset
from segwright.data.minkowski.pointwise import PointwisePreprocessor
from segwright.data.minkowski.preprocess import Preprocessor, Scene
from segwright.data.minkowski.splits import Split

type EvaluationDataset = SceneDataset | BlockDataset


class BlockDataset(FrameDataset[list[BlockStore]]):
    """A sample is a file, and each of its blocks takes one pass."""

    preprocessor: PointwisePreprocessor
    supports_workers = False  # a temporary file cannot be sent to another process

    def __init__(self, split: Split, preprocessor: PointwisePreprocessor, *, with_labels: bool = True) -> None:
        super().__init__(split, split.get_sliding_windows(1, 1), preprocessor)
        self.with_labels = with_labels

    def load_sample(self, index: int, rng: np.random.Generator | None = None) -> BlockStore:
        """Return the blocks of file `index`. They do not depend on `rng`."""
        (file,) = self.windows[index]
        with wrap_read_errors(self.split.root / file, "a point cloud"):
            return self.load_blocks(file, with_labels=self.with_labels)

    def collate(self, samples: list[BlockStore]) -> list[BlockStore]:
        return samples

    def iterate_passes(self, indices: list[int], batch: list[BlockStore]) -> Iterator[tuple[Scene, int]]:
        """Yield the scene of each block, which contains its own labels, with its sample index."""
        for index, blocks in zip(indices, batch, strict=True):
            for scene, _ in self.iterate_scenes(index, blocks):
                yield scene, index

    def count_passes(self, indices: list[int]) -> int:
        """Return one for each file, since its block count is known only once it is read."""
        return len(indices)

    def iterate_scenes(self, index: int, blocks: BlockStore) -> Iterator[tuple[Scene, np.ndarray]]:
        """Yield the scene of each of the `blocks` of sample `index`, with the indices of its points in the file."""
        for block_index, block in enumerate(blocks):
            if len(blocks) > 1:
                log.info(f"{self.names[index]}: block {block_index + 1:,} of {len(blocks):,}")
            with wrap_read_errors(self.split.root / self.names[index], "a point cloud"):
                scene = self.preprocessor.create_block_scene(block)
            yield scene, block.input_indices


def create_evaluation_dataset(split: Split, preprocessor: Preprocessor, vote_count: int) -> EvaluationDataset:
    """Return the labeled scenes of `split`. A point MLP takes them in blocks, unless `data.eval_crop` is set."""
    if isinstance(preprocessor, PointwisePreprocessor) and not preprocessor.config.eval_crop:
        return BlockDataset(split, preprocessor)
    return SceneDataset(split, preprocessor, vote_count)
