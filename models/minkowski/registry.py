"""The point cloud models that `model.architecture` selects."""

from segwright.models.minkowski import point_mlp
from segwright.models.minkowski.config import MinkowskiUNetConfig
from segwright.models.minkowski.convert import convert_upstream_checkpoint, read_model_io
from segwright.models.minkowski.ptv3 import convert as ptv3_convert
from segwright.models.minkowski.ptv3.config import PointTransformerConfig
from segwright.models.minkowski.ptv3.network import PointTransformer
from segwright.models.minkowski.unet import MinkowskiUNet
from segwright.models.spec import ModelSpec, ModelTable

MODELS: ModelTable = {
    "minkowski_unet": ModelSpec(
        config_class=MinkowskiUNetConfig,
        build_model=lambda config, model_io: MinkowskiUNet(config, model_io.in_channels, model_io.num_classes),
        infer_model_io=lambda _, checkpoint: read_model_io(checkpoint.state_dict, checkpoint.path),
        convert_checkpoint=convert_upstream_checkpoint,
    ),
    "point_mlp": ModelSpec(point_mlp.PointMLPConfig, point_mlp.PointMLP, point_mlp.read_model_io),
    "ptv3": ModelSpec(
        config_class=PointTransformerConfig,
        build_model=lambda config, model_io: PointTransformer(config, model_io.in_channels, model_io.num_classes),
        infer_model_io=lambda _, checkpoint: ptv3_convert.read_model_io(checkpoint.state_dict, checkpoint.path),
        convert_checkpoint=ptv3_convert.convert_pointcept_checkpoint,
    ),
}
