"""Train, score and run segmentation and super-resolution models. Importing the package does not import PyTorch."""

from typing import TYPE_CHECKING, Any

from segwright.common.errors import UserError

if TYPE_CHECKING:
    from segwright.data.bevcar.ros.stream import read_bag
    from segwright.evaluate.model_loading import load_predictor

__all__ = ["UserError", "load_predictor", "read_bag"]
__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    if name == "load_predictor":
        from segwright.evaluate.model_loading import load_predictor

        return load_predictor
    if name == "read_bag":
        from segwright.data.bevcar.ros.stream import read_bag

        return read_bag
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
