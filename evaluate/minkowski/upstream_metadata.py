"""The classes and the preprocessing of the authors' files, which store neither."""

from collections.abc import Sequence

from segwright import models
from segwright.common.checkpoint import Checkpoint
from segwright.common.config import flatten_dict
from segwright.data.minkowski import benchmarks
from segwright.data.minkowski.config import DataConfig, DatasetInfo, serialize_preprocessing
from segwright.models.minkowski.ptv3.config import PointTransformerConfig
from segwright.models.minkowski.registry import MODELS

_UNET_ASSUMED_SETTINGS = ("voxel", "normalise_colour")
_PTV3_ASSUMED_SETTINGS = ("voxel", "features", "centre")


def complete_metadata(checkpoint: Checkpoint) -> Checkpoint:
    """Identify the benchmark of an upstream file by its network, its input channel count and its class count."""
    if checkpoint.metadata.preprocessing:
        return checkpoint
    model_config = models.get_model_config(checkpoint, {})
    model_io = MODELS[model_config.architecture].infer_model_io(model_config, checkpoint)
    configs: Sequence[DataConfig] = (benchmarks.SCANNET, benchmarks.S3DIS, benchmarks.SYNTHIA)
    if isinstance(model_config, PointTransformerConfig):
        configs = _list_ptv3_configs(model_config, checkpoint.path.name.lower())
    configs = [config for config in configs if DatasetInfo.from_config(config).in_channels == model_io.in_channels]
    for config in configs:
        if len(DatasetInfo.from_config(config).class_names) == model_io.num_classes:
            return _apply_data_config(checkpoint, config)
    if not isinstance(model_config, PointTransformerConfig):
        return checkpoint
    # An encoder, or a model of other classes, still has its family's inputs.
    config = configs[0] if configs else DataConfig(sampling="point", voxel=benchmarks.PTV3_SCANNET.voxel)
    return _apply_data_config(checkpoint, config.apply_overrides({"classes": {}, "class_order": ()}))


def _list_ptv3_configs(model_config: PointTransformerConfig, file_name: str) -> list[DataConfig]:
    """Only file names distinguish Concerto's smaller files from Sonata's, and its outdoor file from the indoor one."""
    if model_config.family == "utonia":
        encoder_config = benchmarks.UTONIA_SCANNET
    elif "concerto_large_outdoor" in file_name:
        encoder_config = benchmarks.CONCERTO_OUTDOOR
    elif "concerto" in model_config.variant or "concerto" in file_name:
        encoder_config = benchmarks.SONATA_SCANNET.apply_overrides({"normals": "read"})
    else:
        encoder_config = benchmarks.SONATA_SCANNET
    s3dis_classes = {"classes": benchmarks.PTV3_S3DIS.classes, "class_order": benchmarks.PTV3_S3DIS.class_order}
    return [
        encoder_config,
        encoder_config.apply_overrides(s3dis_classes),
        benchmarks.PTV3_SCANNET,
        benchmarks.PTV3_S3DIS,
        benchmarks.PTV3_NUSCENES,
    ]


def _apply_data_config(checkpoint: Checkpoint, config: DataConfig) -> Checkpoint:
    info = DatasetInfo.from_config(config)
    preprocessing = serialize_preprocessing(config, info)
    names = list(_UNET_ASSUMED_SETTINGS if config.sampling == "voxel" else _PTV3_ASSUMED_SETTINGS)
    if config.sampling == "point":
        names += ["colour_range"] if info.uses_color else ["field_scaling"]
    assumed_settings = flatten_dict({"data": {name: preprocessing[name] for name in names}})
    return checkpoint.replace_metadata(
        preprocessing=preprocessing,
        class_names=tuple(info.class_names),
        assumed_settings={**checkpoint.metadata.assumed_settings, **assumed_settings},
    )
