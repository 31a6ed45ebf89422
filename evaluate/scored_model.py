"""Identify the model behind a result by its contents, since a path can hold other weights later."""

import json
from typing import Any, NamedTuple, Self

from segwright.common.fingerprint import compute_state_dict_checksum, hash_text
from segwright.evaluate.predictor import LoadedModel


class ScoredModel(NamedTuple):
    """The key `model` of a result file. The field names are stored."""

    fingerprint: str  # of the task, the stored settings, the class names and the tensors
    settings: dict[str, str]  # the user's overrides by dotted name, as text

    @classmethod
    def from_loaded_model(cls, loaded: LoadedModel[Any, Any]) -> Self:
        """Return the identity of `loaded`, which does not depend on its path, device or autocast precision."""
        metadata = loaded.metadata
        stored_values = [metadata.task, dict(metadata.model_config), dict(metadata.preprocessing), metadata.class_names]
        metadata_hash = hash_text(json.dumps(stored_values, default=str))
        fingerprint = f"{metadata_hash:016x}-{compute_state_dict_checksum(loaded.model.state_dict())}"
        return cls(fingerprint, {name: str(value) for name, value in loaded.overrides.items()})
