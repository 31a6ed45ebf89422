"""BEVCar (Schramm et al., 2024): deformable attention lifts image features to the grid and fuses them with radar."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segwright.models.bevcar.attention import GridAttention, GridLayer, ImageAttention
from segwright.models.bevcar.base import BevModel, RadarInputs
from segwright.models.bevcar.config import BevModelConfig
from segwright.models.bevcar.decoder import GridUNet, create_decoder
from segwright.models.bevcar.geometry import CameraGeometry, Projection, VolumeCompressor, lift_features
from segwright.models.bevcar.layers import FlipMasks, apply_flips, map_to_tokens
from segwright.models.ops.memory import run_repeated_block


class BEVCar(BevModel):
    attends_to_images = True

    def __init__(self, config: BevModelConfig) -> None:
        super().__init__(config, lifts_one_level=False)
        has_radar = config.radar != "none"
        if config.image_queries:
            self.compress_volume = VolumeCompressor(config.width, config.grid.heights)
            if has_radar:
                self.query_attention = GridAttention(config)
        # Checkpoints contain the query embeddings even where a setting disables them.
        self.uses_learned_queries = config.learned_queries or not config.image_queries
        self.queries = _create_grid_embedding(config, requires_grad=self.uses_learned_queries)
        self.query_positions = _create_grid_embedding(config)
        self.lifting_layers = nn.ModuleList(
            GridLayer(config, ImageAttention(config, self.encoder.level_count)) for _ in range(config.layers)
        )
        if has_radar:
            self.uses_fusion_queries = config.learned_queries or config.learned_fusion_queries
            self.fusion_queries = _create_grid_embedding(config, requires_grad=self.uses_fusion_queries)
            self.fusion_positions = _create_grid_embedding(config)
            self.fusion_layers = nn.ModuleList(GridLayer(config, GridAttention(config)) for _ in range(config.layers))
        unet = GridUNet(config.width, config.recompute) if config.bev_unet else nn.Identity()
        self._add_output_layers(unet, create_decoder(config.width))

    def _compute_bev_features(
        self, images: Tensor, geometry: CameraGeometry, radar_inputs: RadarInputs
    ) -> tuple[Tensor, FlipMasks]:
        projection, views = geometry
        radar = self._encode_radar(radar_inputs, self.config.width)
        levels = self._encode_images(images)
        x = self._initialize_queries(levels[self.encoder.lifted_level_index], projection, radar)  # (B, Z·X, C)
        level_shapes = [(level.shape[2], level.shape[3]) for level in levels]
        image_tokens = torch.cat([map_to_tokens(level) for level in levels], 1)
        del levels  # frees their memory
        for layer in self.lifting_layers:
            x = run_repeated_block(self.config.recompute, layer, x, views, image_tokens, level_shapes)
        if radar is not None:
            x = self._fuse_radar(x, radar)
        bev = self._tokens_to_bev_map(x)
        flip_masks = self._sample_flips(bev, dims=(2, 3))
        return apply_flips(bev, flip_masks), flip_masks

    def _initialize_queries(self, features: Tensor, projection: Projection, radar: Tensor | None) -> Tensor:
        config = self.config
        embedding = self.compute_once("query embedding", self._compute_query_embedding)
        if not config.image_queries:
            return embedding.repeat(len(projection.points), 1, 1)
        volume = self._tokens_to_bev_map(lift_features(features, projection).flatten(2))
        x = map_to_tokens(self.compress_volume(volume))
        del volume  # frees its memory
        if radar is not None:
            x = radar + F.dropout(self.query_attention(radar, x), config.dropout, self.training)
        return x + embedding

    def _compute_query_embedding(self) -> Tensor:
        embedding = self.query_positions + self.queries if self.config.learned_queries else self.query_positions
        return _embedding_to_tokens(embedding if self.config.image_queries else embedding + self.queries)

    def _compute_fusion_embedding(self) -> Tensor:
        embedding = self.fusion_positions + self.fusion_queries if self.uses_fusion_queries else self.fusion_positions
        return _embedding_to_tokens(embedding)

    def _fuse_radar(self, camera_tokens: Tensor, radar: Tensor) -> Tensor:
        x = radar + self.compute_once("fusion embedding", self._compute_fusion_embedding)
        for layer in self.fusion_layers:
            x = run_repeated_block(self.config.recompute, layer, x, camera_tokens)
        return x


def _create_grid_embedding(config: BevModelConfig, *, requires_grad: bool = True) -> nn.Parameter:
    return nn.Parameter(torch.randn(config.width, config.grid.cells, config.grid.cells).mul_(0.1), requires_grad)


def _embedding_to_tokens(embedding: Tensor) -> Tensor:
    """Reshape (C, Z, X) to (Z·X, C)."""
    return embedding.flatten(1).T.contiguous()
