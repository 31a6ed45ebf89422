"""The model card of a point cloud model."""

from typing import Any

from segwright.evaluate.export.task_card import TaskCard
from segwright.evaluate.predictor import LoadedModel

_EXAMPLE_TEMPLATE = """
points = np.random.rand(2000, 3) * {extent:g}  # x, y, z in {unit}, with {up} up
colors = np.random.randint(256, size=(2000, 3), dtype=np.uint8)
{fields}result = predictor.predict(points, colors{field_arguments})
class_names = dict(zip(predictor.class_labels, predictor.class_names))
print(class_names[result.labels[0]])  # labels has a class label for each point
"""
_EXAMPLE_EXTENT_IN_VOXELS = 20
_CARD = TaskCard("Semantic segmentation of point clouds", ("semantic-segmentation", "point-cloud"))


def create_card(loaded: LoadedModel[Any, Any]) -> TaskCard:
    """Return the card, with an example that runs on these weights."""
    data_config = loaded.config.data
    if not loaded.model.num_classes:
        return _CARD.replace_example_with_note(
            "This encoder has no classifier. To train one, give it as train.init to the recipe finetune_linear."
        )
    if not (data_config.voxel and data_config.classes and data_config.features):
        return _CARD.replace_example_with_note(
            "To predict, load_predictor needs the data.classes, data.features and data.voxel of the training data."
        )
    return _CARD._replace(example=_format_example(data_config))


def _format_example(data_config: Any) -> str:
    """Return the example for the `data.*` settings of a point cloud model, with a value for each of `data.fields`."""
    unit = data_config.input_unit or data_config.explicit_unit
    field_lines = []
    for name in data_config.named_fields:
        offset, scale = data_config.field_scaling.get(name, (0, 1))
        field_lines.append(f"    {name!r}: np.random.normal({offset:g}, {scale:g}, 2000),\n")
    fields = f"fields = {{  # required, in the range of the training files\n{''.join(field_lines)}}}\n"
    return _EXAMPLE_TEMPLATE.format(
        extent=_EXAMPLE_EXTENT_IN_VOXELS * data_config.voxel,
        unit=unit if isinstance(unit, str) else "the unit of the training data",
        up=data_config.up,
        fields=fields if field_lines else "",
        field_arguments=", **fields" if field_lines else "",
    )
