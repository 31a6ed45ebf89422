"""Write docs/settings.md and docs/settings/<task>.md from the config classes.

    python scripts/settings_reference.py

A setting's description is the docstring under its field. A subclass that only changes a default inherits it.
"""

import ast
import inspect
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from segwright.common.config import Config
from segwright.evaluate.export.config import RepositoryConfig
from segwright.evaluate.smnet.config import LabelProjectionConfig
from segwright.evaluate.tasks import TASKS, get_task
from segwright.models import get_model_table

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
TASK_TITLES = {
    "bevcar": "BEVCar",
    "esr": "ESR",
    "imagenet_s": "Image segmentation",
    "minkowski": "Point cloud segmentation",
    "smnet": "Semantic MapNet",
}
# The config classes that a `TaskSpec` does not name, by command and task
COMMAND_CONFIG_CLASSES = {
    ("prepare", "bevcar"): "segwright.evaluate.bevcar.config.PrepareConfig",
    ("prepare", "esr"): "segwright.data.esr.prepare.PrepareConfig",
    ("prepare", "imagenet_s"): "segwright.data.imagenet_s.prepare.PrepareConfig",
    ("prepare", "minkowski"): "segwright.data.minkowski.prepare.PrepareConfig",
    ("prepare", "smnet"): "segwright.evaluate.smnet.config.MappingConfig",
    ("export", "bevcar"): "segwright.evaluate.bevcar.export.ExportConfig",
    ("export", "smnet"): "segwright.evaluate.smnet.export.ExportConfig",
}
GENERATED_NOTICE = "<!-- Generated from the config classes by `make docs`. Edit their docstrings, not this file. -->"
INTRODUCTION = """\
Write a setting as `key=value` after a command, or in a YAML file that a training script takes in place of a recipe.
Values are YAML, and a list may be written `a,b`. A table with numeric keys is replaced whole.
A recipe replaces the defaults, and a run's `config.yaml` has every value. Weights replace the defaults of `model.*` and of their preprocessing."""  # noqa: E501
RESUME_NOTE = "Settings marked * may change when a run resumes."
BOUND_SYMBOLS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
TYPE_NAMES = {"boolean": "`true`, `false`", "integer": "integer", "number": "number", "null": "`null`"}


@dataclass(frozen=True)
class Setting:
    """One row of the reference. The strings are Markdown."""

    key: str
    allowed_values: str
    default: str
    description: str
    is_resume_mutable: bool


@cache
def read_field_docstrings(config_class: type) -> dict[str, str]:
    """Return the docstrings under the fields that `config_class` itself declares, each as one line."""
    class_node = ast.parse(inspect.getsource(config_class)).body[0]
    assert isinstance(class_node, ast.ClassDef)
    docstrings = {}
    for statement, next_statement in pairwise(class_node.body):
        match statement, next_statement:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                docstrings[name] = " ".join(text.split())
    return docstrings


def has_source(config_class: type) -> bool:
    """Return False for the subclass that is generated when a recipe selects another architecture."""
    return config_class.__name__ in vars(import_module(config_class.__module__))


def find_description(config_class: type[Config], field_name: str) -> str:
    """Return the docstring of a field from the nearest class that has one, or "" if none has."""
    for base in config_class.__mro__:
        if issubclass(base, Config) and has_source(base) and field_name in read_field_docstrings(base):
            return read_field_docstrings(base)[field_name]
    return ""


def format_value(value: Any) -> str:
    """Return a JSON value as the user would type it. A long list or table is replaced by its length."""
    if isinstance(value, str) and value:
        return f"`{value}`"
    if isinstance(value, float):
        return f"`{value:g}`"
    text = json.dumps(value, ensure_ascii=False).replace('"', "") or '""'
    return f"`{text}`" if len(text) <= 60 else f"{len(value)} entries"


def format_schema(schema: Mapping[str, Any], definitions: Mapping[str, Any]) -> str:
    """Return the values that a JSON schema allows. `definitions` has the targets of its references."""
    match schema:
        case {"$ref": reference}:
            return format_schema(definitions[reference.rpartition("/")[2]], definitions)
        case {"anyOf": alternatives}:
            return ", ".join(format_schema(alternative, definitions) for alternative in alternatives)
        case {"enum": values}:
            return ", ".join(map(format_value, values))
        case {"const": value}:
            return format_value(value)
        case {"type": "array", "prefixItems": items}:
            return f"list of {len(items)}"
        case {"type": "array", "items": items}:
            return f"list of ({format_schema(items, definitions)})"
        case {"type": "object"}:
            return "table"
        case {"type": "string"}:
            return "path" if schema.get("format") == "path" else "text"
        case {"type": type_name}:
            bounds = [f"{symbol} {schema[name]:,}" for name, symbol in BOUND_SYMBOLS.items() if name in schema]
            return " ".join([TYPE_NAMES[type_name], " and ".join(bounds)]).strip()
    return "any"


def iterate_settings(config: Config, prefix: str = "", is_resume_mutable: bool = False) -> Iterator[Setting]:
    """Yield the settings of `config` in the order of declaration, with its values as their defaults."""
    config_class = type(config)
    schema = config_class.model_json_schema(by_alias=False)
    values = config.model_dump(mode="json")
    for name, field_value in config:
        is_mutable = is_resume_mutable or name in config.resume_mutable_fields
        if isinstance(field_value, Config):
            yield from iterate_settings(field_value, f"{prefix}{name}.", is_mutable)
            continue
        allowed_values = format_schema(schema["properties"][name], schema.get("$defs", {}))
        allowed_values = re.sub(r"\(([^(),]*)\)", r"\1", allowed_values)  # parentheses around a single type
        description = find_description(config_class, name)
        yield Setting(prefix + name, allowed_values, format_value(values[name]), description, is_mutable)


def import_object(dotted_name: str) -> Any:
    module_name, _, name = dotted_name.rpartition(".")
    return vars(import_module(module_name))[name]


def get_recipes(task_name: str) -> Mapping[str, Config]:
    recipes: Mapping[str, Config] = import_object(f"segwright.train.recipes.{task_name}.RECIPES")
    return recipes


def list_training_settings(task_name: str) -> list[Setting]:
    """Return the settings of a task's training script, with the defaults of its config class."""
    config_class = next(filter(has_source, type(get_recipes(task_name)["finetune"]).__mro__))
    return list(iterate_settings(config_class()))


def get_finetune_values(task_name: str, architecture: str) -> dict[str, str]:
    """Return the recipe's formatted values by key. It has those of `model.*` only if it selects `architecture`."""
    values = {setting.key: setting.default for setting in iterate_settings(get_recipes(task_name)["finetune"])}
    if values["model.architecture"] == format_value(architecture):
        return values
    return {key: value for key, value in values.items() if key == "model.architecture" or not key.startswith("model.")}


def list_command_settings(task_name: str) -> dict[str, list[Setting]]:
    """Return the settings of each `segwright` command that has some."""
    task = get_task(task_name)
    config_classes = {
        "evaluate": task.evaluation_config_class or task.config_class,
        "predict": task.prediction_config_class or task.config_class,
        "demo-data": task.synthetic_data_config_class,
    }
    for (command, name), class_name in COMMAND_CONFIG_CLASSES.items():
        if name == task_name:
            config_classes[command] = import_object(class_name)
    return {command: list(iterate_settings(cls())) for command, cls in config_classes.items() if cls}


def list_architecture_settings(task_name: str) -> dict[str, list[Setting]]:
    """Return the `model.*` settings of each architecture. The first is `model.architecture`."""
    models = get_model_table(task_name)
    return {name: list(iterate_settings(spec.config_class(), "model.")) for name, spec in models.items()}


def format_table(
    settings: Iterable[Setting], finetune_values: Mapping[str, str] | None = None, marks_mutable: bool = True
) -> str:
    """Return a Markdown table. It has a column for the `finetune_values` that differ from the default, if any do."""
    settings = list(settings)
    finetune_values = finetune_values or {}
    has_finetune_column = any(
        finetune_values.get(setting.key, setting.default) != setting.default for setting in settings
    )
    header = ["Setting", "Values", "Default", *(["In `finetune`"] if has_finetune_column else []), "Description"]
    rows = [header, ["---"] * len(header)]
    for setting in settings:
        mark = " *" if marks_mutable and setting.is_resume_mutable else ""
        cells = [f"`{setting.key}`{mark}", setting.allowed_values, setting.default]
        if has_finetune_column:
            finetune_value = finetune_values.get(setting.key, setting.default)
            cells.append("" if finetune_value == setting.default else finetune_value)
        rows.append([*cells, setting.description])
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)


def get_group_name(setting: Setting) -> str:
    """Return the first component of the key, or "" if it has only one."""
    return setting.key.partition(".")[0] if "." in setting.key else ""


def format_groups(
    settings: Iterable[Setting], level: int, finetune_values: Mapping[str, str] | None = None
) -> list[str]:
    """Return a heading of `level` and a table for each first component of the keys."""
    blocks = []
    for group_name, group in groupby(sorted(settings, key=get_group_name), get_group_name):
        title = f"`{group_name}.*`" if group_name else "Top level"
        blocks += [f"{'#' * level} {title}", format_table(group, finetune_values)]
    return blocks


def format_architecture_sections(task_name: str) -> list[str]:
    """Return a section for each architecture but the first, whose settings are among those of training."""
    (first_name, first_settings), *other_architectures = list_architecture_settings(task_name).items()
    blocks = []
    for name, settings in other_architectures:
        blocks.append(f"## `model.architecture={name}`")
        if [setting.key for setting in settings] != [setting.key for setting in first_settings]:
            table = format_table(settings[1:], get_finetune_values(task_name, name))
            blocks += [f"These replace the `model.*` settings of `{first_name}`.", table]
            continue
        blocks.append(f"It has the settings of `{first_name}`.")
        if changed_settings := [setting for setting in settings[1:] if setting not in first_settings]:
            blocks += ["These defaults differ:", format_table(changed_settings)]
    return blocks


def format_command_sections(task_name: str, training_settings: list[Setting]) -> list[str]:
    """Return a section for each command. Groups that it shares with training are named, not repeated."""
    training_keys = {setting.key for setting in training_settings}
    blocks = []
    for command, settings in list_command_settings(task_name).items():
        blocks.append(f"## `segwright {command}`")
        shared_groups = dict.fromkeys(get_group_name(setting) for setting in settings if setting.key in training_keys)
        if shared_groups:
            blocks.append(f"It takes {', '.join(f'`{name}.*`' for name in shared_groups)}, as in training.")
        if command_settings := [setting for setting in settings if setting.key not in training_keys]:
            blocks.append(format_table(command_settings, marks_mutable=False))
    return blocks


def format_label_projection_section(training_settings: list[Setting]) -> list[str]:
    training_keys = {setting.key for setting in training_settings}
    settings = [
        setting
        for setting in iterate_settings(LabelProjectionConfig())
        if setting.key not in training_keys or get_group_name(setting) == "model"
    ]
    return [
        "## With an image model's weights",
        "`evaluate`, `predict` and the predictor then take `data.*`, `eval.*` and these.",
        format_table(settings, marks_mutable=False),
    ]


def format_task_page(task_name: str, shared_settings: list[Setting]) -> str:
    training_settings = list_training_settings(task_name)
    finetune_values = get_finetune_values(task_name, next(iter(get_model_table(task_name))))
    task_settings = [
        setting
        for setting in training_settings
        if setting not in shared_settings or finetune_values.get(setting.key, setting.default) != setting.default
    ]
    blocks = [
        f"# {TASK_TITLES[task_name]} settings",
        GENERATED_NOTICE,
        f"[`{task_name}`](../{task_name}.md) takes these, and [the settings of all tasks](../settings.md).",
        f"Its architectures are {', '.join(map(format_value, get_model_table(task_name)))}. {RESUME_NOTE}",
        "## Training",
        *format_groups(task_settings, 3, finetune_values),
        *format_architecture_sections(task_name),
        *format_command_sections(task_name, training_settings),
        *(format_label_projection_section(training_settings) if task_name == "smnet" else []),
    ]
    return "\n\n".join(blocks) + "\n"


def format_pages() -> dict[Path, str]:
    """Return the text of each page of the reference."""
    first_settings, *other_settings = map(list_training_settings, TASKS)
    shared_settings = [setting for setting in first_settings if all(setting in other for other in other_settings)]
    task_links = ", ".join(f"[{TASK_TITLES[name]}](settings/{name}.md)" for name in TASKS)
    blocks = [
        "# Settings reference",
        GENERATED_NOTICE,
        INTRODUCTION,
        f"Each task has a page of its own: {task_links}. This page has what all five share. {RESUME_NOTE}",
        *format_groups(shared_settings, 2),
        "## `segwright export` to a directory",
        format_table(iterate_settings(RepositoryConfig())),
    ]
    pages = {DOCS_DIRECTORY / "settings" / f"{name}.md": format_task_page(name, shared_settings) for name in TASKS}
    return pages | {DOCS_DIRECTORY / "settings.md": "\n\n".join(blocks) + "\n"}


def write_pages() -> None:
    for path, text in format_pages().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    write_pages()
