"""Match the classes of a model or of a stored map to those of a dataset, by name."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from segwright.common.errors import UserError, format_list, format_suggestion


class ClassMatch(NamedTuple):
    lookup: np.ndarray  # (predicted classes,) uint8 index of each one's class in the dataset
    protocol: dict[str, str]  # describes the match in the result; empty if both have the same classes


def match_classes(
    predicted_names: Sequence[str], dataset_names: Sequence[str], label_map: Mapping[str, str], source: object
) -> ClassMatch:
    """Assign each predicted class to the dataset's class of the same name, or else to the background.

    Args:
        predicted_names: The classes of the model or of the map.
        dataset_names: The dataset's classes, background first.
        label_map: By predicted class, the dataset's class that it counts as. It takes precedence.
        source: The origin of `predicted_names`, for error messages.
    """
    for predicted_name, dataset_name in label_map.items():
        for name, valid_names, owner in (
            (predicted_name, predicted_names, source),
            (dataset_name, dataset_names, "the dataset"),
        ):
            if name not in valid_names:
                raise UserError(f"eval.label_map: {owner} has no class {name}. {format_suggestion(name, valid_names)}")
    indices = {_normalize_name(name): index for index, name in enumerate(dataset_names)}
    exact_indices = {name: index for index, name in enumerate(dataset_names)}
    matches = [
        exact_indices.get(label_map.get(name, name), indices.get(_normalize_name(name))) for name in predicted_names
    ]
    if not any(matches):
        raise UserError(
            f"{source}: predicts {format_list(predicted_names, 10)}, and none is one of the dataset's classes "
            f"{format_list(dataset_names[1:], 15)}. Assign them with eval.label_map='{{PREDICTED: CLASS}}'."
        )

    protocol = {}
    if unmatched_names := [name for name, match in zip(predicted_names, matches, strict=True) if match is None]:
        protocol["counted_as_background"] = format_list(unmatched_names, 20)
    if missing_names := [name for index, name in enumerate(dataset_names) if index > 0 and index not in matches]:
        protocol["never_predicted"] = format_list(missing_names, 20)
    return ClassMatch(np.array([match or 0 for match in matches], np.uint8), protocol)


def _normalize_name(name: str) -> str:
    """Ignore case and word separators. ADE20K and ImageNet append synonyms to a name, after a comma or a semicolon."""
    return re.sub(r"[\s_-]+", " ", re.split(r"[,;]", name)[0]).strip().casefold()
