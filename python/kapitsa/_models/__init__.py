"""Model families. Each is a short mapping from its config and tensor names to the one decoder's."""

from collections.abc import Callable
from typing import Any

from kapitsa._errors import KapitsaError
from kapitsa._models.config import Config
from kapitsa._models.layout import Layout
from kapitsa._models.llama import map_llama
from kapitsa._models.qwen import map_qwen2, map_qwen3, map_qwen3_moe
from kapitsa._models.qwen3_5 import map_qwen3_5, map_qwen3_5_moe

# By model_type: how the names of its transformers classes start, and the mapping.
_FAMILIES: dict[str, tuple[str, Callable[[Config], Layout]]] = {
    "llama": ("Llama", map_llama),
    "qwen2": ("Qwen2", map_qwen2),
    "qwen3": ("Qwen3", map_qwen3),
    "qwen3_moe": ("Qwen3Moe", map_qwen3_moe),
    "qwen3_5": ("Qwen3_5", map_qwen3_5),
    "qwen3_5_moe": ("Qwen3_5Moe", map_qwen3_5_moe),
}
_CLASS_ENDINGS = ("ForCausalLM", "ForConditionalGeneration", "Model", "TextModel")


def map_model(values: dict[str, Any], source: str = "config.json") -> Layout:
    """The layout for the contents of a config.json."""
    config = Config(values, source)
    kind, architecture = values.get("model_type"), config.architecture()
    for model_type, (prefix, mapper) in _FAMILIES.items():
        typed = kind in (model_type, f"{model_type}_text")
        classes = [f"{prefix}{ending}".lower() for ending in _CLASS_ENDINGS]
        named = architecture.lower() in classes
        if (typed and not architecture) or (named and (typed or kind is None)):
            return mapper(config)
    raise KapitsaError(
        f"unknown architecture {architecture or kind} (model_type {kind}): "
        f"Kapitsa runs {', '.join(_FAMILIES)}"
    )
