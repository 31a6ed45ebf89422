"""Load a state dict into a model, with errors that name the file and the keys."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from torch import Tensor, nn

from segwright.common.errors import UserError, format_list, format_suggestion


def has_module_prefix(name: str, prefixes: Iterable[str]) -> bool:
    """Return whether the dotted `name` equals one of `prefixes` or lies below one."""
    return any(f"{name}.".startswith(f"{prefix}.") for prefix in prefixes)


def load_state_dict_checked(
    model: nn.Module, state_dict: Mapping[str, Tensor], source: Path, skip: Collection[str] = ()
) -> None:
    """Load every tensor of `model`. A missing key, an unexpected key or another shape raises `UserError`.

    Args:
        model: The model. If it is on the meta device, it takes over the tensors without a copy.
        state_dict: The values to load.
        source: The file that they come from, for error messages.
        skip: Names of modules to leave as they are.
    """
    expected = model.state_dict()
    for prefix in skip:
        if not any(has_module_prefix(name, [prefix]) for name in (*expected, *state_dict)):
            names = [name for name, _ in model.named_modules() if name and name.count(".") <= prefix.count(".")]
            raise UserError(f"{source}: there is no module {prefix} to skip. {format_suggestion(prefix, names)}")
    expected = {name: tensor for name, tensor in expected.items() if not has_module_prefix(name, skip)}
    actual = {name: tensor for name, tensor in state_dict.items() if not has_module_prefix(name, skip)}
    if mismatch := _describe_mismatch(expected, actual):
        raise UserError(
            f"{source}: the state dict does not match the model. {mismatch} "
            "Check the checkpoint path and the model.* settings."
        )
    is_meta = any(tensor.is_meta for tensor in expected.values())
    if is_meta:
        actual = {name: tensor.to(expected[name].dtype).contiguous() for name, tensor in actual.items()}
    model.load_state_dict(actual, strict=False, assign=is_meta)


def _describe_mismatch(expected: Mapping[str, Tensor], actual: Mapping[str, Tensor]) -> str:
    mismatches = {
        "Missing keys:": [name for name in expected if name not in actual],
        "Unexpected keys:": [name for name in actual if name not in expected],
        "Shape mismatch for": [
            f"{name}: expected {tuple(expected[name].shape)}, got {tuple(tensor.shape)}"
            for name, tensor in actual.items()
            if name in expected and tensor.shape != expected[name].shape
        ],
    }
    return " ".join(f"{label} {format_list(names, 3)}." for label, names in mismatches.items() if names)
