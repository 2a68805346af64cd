"""Model families. Each is a short mapping from its config and tensor names to the one decoder's."""

from collections.abc import Callable
from typing import Any

from kapitsa._errors import KapitsaError
from kapitsa.models.config import Config
from kapitsa.models.llama import map_llama
from kapitsa.models.mapping import ModelMapping
from kapitsa.models.qwen import map_qwen2, map_qwen3

# By model_type: the transformers class, and the mapping.
_FAMILIES: dict[str, tuple[str, Callable[[Config], ModelMapping]]] = {
    "llama": ("Llama", map_llama),
    "qwen2": ("Qwen2", map_qwen2),
    "qwen3": ("Qwen3", map_qwen3),
}


def map_model(values: dict[str, Any]) -> ModelMapping:
    """The mapping for the contents of a config.json."""
    kind = values.get("model_type")
    listed = values.get("architectures")
    architecture = str(listed[0]) if isinstance(listed, list) and listed else None
    for model_type, (prefix, mapper) in _FAMILIES.items():
        classes = (f"{prefix}ForCausalLM".lower(), f"{prefix}Model".lower())
        named = architecture is not None and architecture.lower() in classes
        if (kind == model_type and architecture is None) or (kind in (model_type, None) and named):
            return mapper(Config(values))
    raise KapitsaError(
        f"unknown architecture {architecture or kind} (model_type {kind}): "
        f"Kapitsa runs {', '.join(_FAMILIES)}"
    )
