"""Typed configuration, and overrides by dotted name."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self, get_origin

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from segwright.common.errors import UserError, check_size, format_suggestion, wrap_read_errors

MAX_CONFIG_BYTES = 2**24
_OPENCV_DIRECTIVE = b"%YAML:"  # OpenCV's FileStorage starts a file with `%YAML:1.0`, which is not valid YAML


class Config(BaseModel):
    """A frozen group of settings that rejects unknown names."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    resume_mutable_fields: ClassVar[tuple[str, ...]] = ()
    """The fields that do not alter what a run learns, and so may differ when it resumes."""

    @field_validator("*", mode="before")
    @classmethod
    def _parse_shorthand(cls, value: Any, info: ValidationInfo) -> Any:
        """Accept `a,b` for a list, and `2e3`, which YAML reads as a string, for an integer."""
        annotation = cls.model_fields[str(info.field_name)].annotation
        if get_origin(annotation) is tuple:
            if value is None:
                return []
            return [item.strip() for item in str(value).split(",")] if isinstance(value, str | int) else value
        if isinstance(value, str) and re.fullmatch(r"[\d.]+e\+?\d+", value, re.IGNORECASE):
            is_integer = "int" in str(annotation) and "str" not in str(annotation)
            return float(value) if is_integer else value
        return value

    def flatten(self, *, exclude_resume_mutable: bool = False) -> dict[str, Any]:
        """Return each setting's JSON value under its dotted name, optionally without `resume_mutable_fields`."""
        values: dict[str, Any] = {}
        for name, json_value in self.model_dump(mode="json").items():
            if exclude_resume_mutable and name in self.resume_mutable_fields:
                continue
            field_value = getattr(self, name)
            if isinstance(field_value, Config):
                nested = field_value.flatten(exclude_resume_mutable=exclude_resume_mutable)
                values |= {f"{name}.{key}": value for key, value in nested.items()}
            else:
                values[name] = json_value
        return values

    def get_resume_mutable_settings(self) -> dict[str, Any]:
        """Return the JSON values of all `resume_mutable_fields` under their dotted names."""
        fixed_names = self.flatten(exclude_resume_mutable=True)
        return {name: value for name, value in self.flatten().items() if name not in fixed_names}

    def replace_values(self, settings: Mapping[str, Any], source: object) -> Self:
        """Return a validated copy with values from `flatten`. Unlike an override, a table replaces the previous one."""
        values = self.model_dump()
        for name, value in settings.items():
            *parent_keys, key = name.split(".")
            parent = values
            for parent_key in parent_keys:
                parent = parent[parent_key]
            parent[key] = value
        return self._validate_values(values, source)

    def apply_overrides(self, overrides: Mapping[str, Any], source: object = "settings") -> Self:
        """Return a validated copy with other values.

        Args:
            overrides: The new values, nested or under dotted names.
            source: Where they come from, such as a file. An error message starts with it.
        """
        values = self.model_dump()
        valid_names = self.flatten()
        mapping_prefixes = tuple(f"{name}." for name in self._iterate_mapping_fields())
        replaced_tables = set()
        for name, value in flatten_dict(overrides).items():
            is_empty = value is None or (isinstance(value, Mapping) and not value)
            if is_empty and any(key.startswith(f"{name}.") for key in valid_names):
                continue  # a YAML heading with nothing under it
            is_mapping_entry = name.startswith(mapping_prefixes)  # any key is valid there
            if name not in valid_names and not is_mapping_entry:
                raise UserError(f"{source}: there is no setting {name}. {format_suggestion(name, valid_names)}")
            *parent_keys, key = name.split(".")
            parent = values
            for parent_key in parent_keys:
                if not isinstance(parent.get(parent_key), dict):
                    parent[parent_key] = {}
                parent = parent[parent_key]
            if is_mapping_entry and key.lstrip("-").isdigit() and tuple(parent_keys) not in replaced_tables:
                replaced_tables.add(tuple(parent_keys))
                parent.clear()  # a table with numeric keys is replaced, since leftover entries would change its meaning
            parent[key] = value
        return self._validate_values(values, source)

    def _validate_values(self, values: Mapping[str, Any], source: object) -> Self:
        try:
            return self.model_validate(values)
        except ValidationError as error:
            raise UserError(_format_validation_error(error, source)) from None

    @classmethod
    def _iterate_mapping_fields(cls) -> Iterator[str]:
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Config):
                yield from (f"{name}.{key}" for key in field.default._iterate_mapping_fields())
            elif isinstance(field.default, dict):
                yield name


def _format_validation_error(error: ValidationError, source: object) -> str:
    details = error.errors()[0]
    setting = ".".join(key for key in details["loc"] if isinstance(key, str))
    if not isinstance(details["input"], dict):
        setting += f" = {details['input']!r}"
    cause = details["msg"].removeprefix("Value error, ")
    return ": ".join(filter(None, [str(source), setting, f"{cause}."]))


def flatten_dict(nested: Mapping[str, Any]) -> dict[str, Any]:
    """Return `nested` with dotted keys: {"a": {"b": 1}} becomes {"a.b": 1}."""
    values: dict[str, Any] = {}
    for name, value in nested.items():
        if isinstance(value, Mapping) and value:
            values |= {f"{name}.{key}": leaf for key, leaf in flatten_dict(value).items()}
        else:
            values[str(name)] = value
    return values


def format_config_diff(previous: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    """Return "NAME was X and is now Y" for each changed value, or "" if there is none.

    A key that only one side has is skipped.
    """
    changed_names = [name for name in current if name in previous and previous[name] != current[name]]
    return "; ".join(f"{name} was {previous[name]} and is now {current[name]}" for name in changed_names)


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Return overrides for command-line arguments: ["train.steps=5"] becomes {"train.steps": 5}. Values are YAML."""
    overrides = {}
    for assignment in assignments:
        name, separator, text = assignment.partition("=")
        if not separator:
            raise UserError(f"{assignment}: expected a setting, written as key=value.")
        if "{split}" in text and not text.startswith(("'", '"')):  # a path template, which YAML may take for a mapping
            overrides[name] = text
            continue
        try:
            overrides[name] = yaml.safe_load(text)
        except yaml.YAMLError:
            raise UserError(f"{assignment}: the value is not valid YAML. Check its brackets.") from None
    return overrides


class _UniqueKeyLoader(yaml.SafeLoader):
    """Rejects duplicate keys. PyYAML would silently let a second `train:` replace the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise ValueError(f"{key.value} is given twice (line {key.start_mark.line + 1})")
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_opencv_matrix(self, node: yaml.MappingNode) -> dict[Any, Any]:
        """Return a node with the tag `!!opencv-matrix` as a plain mapping."""
        return self.construct_mapping(node, deep=True)


_UniqueKeyLoader.add_constructor("tag:yaml.org,2002:opencv-matrix", _UniqueKeyLoader.construct_opencv_matrix)


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping in a YAML file. A `.json` file is parsed as JSON, whose tabs YAML would reject."""
    with wrap_read_errors(path, "YAML settings", yaml.YAMLError), path.open("rb") as file:
        check_size(path.stat().st_size, MAX_CONFIG_BYTES, "bytes")
        if file.read(len(_OPENCV_DIRECTIVE)) == _OPENCV_DIRECTIVE:
            file.read(len("1.0"))
        else:
            file.seek(0)
        values = json.load(file) if path.suffix.lower() == ".json" else yaml.load(file, _UniqueKeyLoader)
        if not isinstance(values, dict):
            raise ValueError("it does not hold lines of the form `key: value`")
    return values
