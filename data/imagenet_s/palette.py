"""Find the colors in which the user, the weights or a dataset want the classes drawn."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from segwright.common.errors import UserError, format_list, format_suggestion
from segwright.data.imagenet_s.config import DataConfig
from segwright.data.imagenet_s.label_tables import COLOR_TABLE_NAMES, locate_class_file, normalize_label
from segwright.data.io.color_table import read_color_table

type ClassColors = tuple[str | None, ...]  # by class id: "#rrggbb", or None for a generated color


def resolve_class_colors(
    config: DataConfig, class_names: Sequence[str], dataset_colors: Mapping[str, str] | None = None
) -> ClassColors:
    """Return each class's color from `data.palette`, or else from the weights, or else from `read_dataset_colors`."""
    stored_colors = config.class_colors or (None,) * len(class_names)
    if len(stored_colors) != len(class_names):
        raise UserError(
            f"data.class_colors: has {len(stored_colors)} colors for {len(class_names)} classes. Use data.palette."
        )
    user_colors = _match_palette(config.palette, class_names)
    return tuple(
        user_colors.get(class_id) or stored_color or (dataset_colors or {}).get(normalize_label(name))
        for class_id, (name, stored_color) in enumerate(zip(class_names, stored_colors, strict=True))
    )


def read_dataset_colors(config: DataConfig, root: Path, label_map: Mapping[str, str]) -> dict[str, str]:
    """Return the colors in the dataset's class file or color table, by `normalize_label` of the class name.

    A class that only `label_map` names gets the color of the first label that is mapped to it.
    """
    colors: dict[str, str] = {}
    for path in (locate_class_file(config, root), *(root / name for name in COLOR_TABLE_NAMES)):
        if path is not None and path.is_file() and not colors:
            with suppress(UserError):  # if the masks depend on this file, their reader reports the error
                colors = _read_colors_by_label(path)
    for label, class_name in label_map.items():
        if normalize_label(label) in colors:
            colors.setdefault(normalize_label(class_name), colors[normalize_label(label)])
    return colors


def _match_palette(palette: Mapping[str, str] | Path, class_names: Sequence[str]) -> dict[int, str]:
    """Return the colors of `data.palette` by class id. A file may list further classes, and a mapping may not."""
    class_ids = {normalize_label(name): class_id for class_id, name in enumerate(class_names)}
    if isinstance(palette, Path):
        colors = _read_colors_by_label(palette.expanduser())
        if colors.keys().isdisjoint(class_ids):
            raise UserError(
                f"{palette}: has no color for any of the classes ({format_list(class_names, 8)}). data.palette needs "
                "a name and a color on each line, such as `road 128 64 128` or `road #804080`."
            )
        return {class_ids[label]: color for label, color in colors.items() if label in class_ids}
    class_ids = {str(class_id): class_id for class_id in range(len(class_names))} | class_ids
    for name in palette:
        if normalize_label(name) not in class_ids:
            raise UserError(f"data.palette: there is no class {name}. {format_suggestion(name, class_names)}")
    return {class_ids[normalize_label(name)]: color for name, color in palette.items()}


def _read_colors_by_label(path: Path) -> dict[str, str]:
    return {normalize_label(entry.name): f"#{entry.color:06x}" for entry in reversed(read_color_table(path))}
