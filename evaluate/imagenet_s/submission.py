"""The zip file that the ImageNet-S benchmark server accepts."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

from segwright.common.config import Config
from segwright.common.io import atomic_write


class MethodConfig(Config):
    """The `method.*` settings: the lines of a submission's method.txt."""

    name: str = "unnamed"
    """The method's name in a submission."""
    training_data: str = "null"
    """The data that it was trained on."""
    training_scheme: str = "null"
    """How it was trained."""
    networks: str | None = None
    """Its networks. `null` means `model.backbone`."""
    link: str = "null"
    """The address of its paper or project."""
    description: str = "null"
    """Its description."""

    def format_text(self, backbone: str) -> str:
        """Return the contents of method.txt. Whitespace in a value is collapsed, so that it takes one line."""
        values = {
            "Method name": self.name,
            "Training data": self.training_data,
            "Training scheme": self.training_scheme,
            "Networks": self.networks or backbone,
            "Paper/Project link": self.link,
            "Method description": self.description,
        }
        return "\n".join(f"{label}: {' '.join(value.split())}" for label, value in values.items())


def write_submission(path: Path, mask_paths: Mapping[Path, Path], method_text: str) -> None:
    """Write the zip file `path`. `mask_paths` maps each image's path to that of its predicted mask."""
    with atomic_write(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        archive.writestr("method.txt", method_text)
        for image_path, mask_path in mask_paths.items():
            archive.write(mask_path, f"{image_path.parent.name}/{image_path.stem}.png")
