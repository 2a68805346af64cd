"""Mistral and Ministral: Llama with sliding windows. Ministral 3 has growing queries instead."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config
from kapitsa._formats.conventions import Conventions
from kapitsa._models import common
from kapitsa._models.family import Family, Gguf
from kapitsa._models.rope import rope_settings
from kapitsa._models.spec import Dense, Layer, Spec

_USUAL_WINDOW = 4096
# Mistral 7B v0.1 and its fine-tunes. Later releases have no window, and another base for RoPE.
_FIRST_NAME = re.compile(r"mistral.?7b.{0,20}v0\.1", re.IGNORECASE)
_FIRST_SIZES = {
    "block_count": 32,
    "context_length": 32768,
    "embedding_length": 4096,
    "feed_forward_length": 14336,
    "attention.head_count_kv": 8,
}
_PAIRED = ("INST", "SYSTEM_PROMPT", "AVAILABLE_TOOLS", "TOOL_RESULTS")
CONTROL_TOKENS = (
    *(tag for name in _PAIRED for tag in (f"[{name}]", f"[/{name}]")),
    *("[TOOL_CALLS]", "[TOOL_CONTENT]", "[ARGS]", "[CALL_ID]"),
)


def _windowed(config: Config) -> Spec:
    """An absent window is the usual one, and a null is none."""
    if "sliding_window" not in config.nulls:
        config = config.with_defaults({"sliding_window": _USUAL_WINDOW})
    return _spec(config)


def _spec(config: Config) -> Spec:
    attention, rope = common.attention(config), rope_settings(config)
    if rope.values.get("llama_4_scaling_beta"):
        attention = replace(attention, query_growth=rope.positive("llama_4_scaling_beta"))
    dense = Dense(config.size("intermediate_size"))
    layers = [Layer(replace(attention, window=size), dense) for size in common.windows(config)]
    return common.decoder(config, layers)


def _multimodal(config: Config) -> Spec:
    kind = config.section("text_config").get("model_type", "mistral")
    if "text_config" not in config:  # as from a GGUF file
        return _spec(config)
    if kind not in ("mistral", "ministral3"):
        raise KapitsaError(
            f"a text model of type {kind} is not supported: only mistral and ministral3"
        )
    return (_windowed if kind == "mistral" else _spec)(common.text_config(config, tied=True))


def _gguf_config(metadata: Config, _: Mapping[str, object]) -> dict[str, Any]:
    if metadata.values.get("expert_count"):
        raise KapitsaError("Mistral models with experts are not supported: use a dense one")
    return {}


def lost_window(metadata: Config) -> dict[str, Any]:
    """The older models are written as Llama's architecture, without their window."""
    values, key = metadata.values, "llama.attention.sliding_window"
    names = (str(value) for key, value in values.items() if key.startswith("general."))
    first = any(map(_FIRST_NAME.search, names)) or all(
        values.get(f"llama.{name}") == size for name, size in _FIRST_SIZES.items()
    )
    lost = first and values.get("llama.rope.freq_base", 1e4) == 1e4 and key not in values
    return {key: _USUAL_WINDOW} if lost else {}


_GGUF = Gguf(
    "mistral3",
    end_tokens=("</s>",),
    interleaved_rope=True,
    keys={
        "attention.sliding_window": "sliding_window",
        "attention.temperature_scale": "llama_4_scaling_beta",
        "rope.scaling_beta": "llama_4_scaling_beta",  # Ollama's
    },
    config=_gguf_config,
)
_TEXT = Conventions((), ("<s>", "</s>", *CONTROL_TOKENS), None, {"temperature": 0.7, "top_p": 0.95})
FAMILIES = [
    Family("mistral", "Mistral", _windowed, None, text=_TEXT),
    Family("ministral", "Ministral", _windowed, None, text=_TEXT),
    Family("ministral3", "Ministral3", _spec, None, text=_TEXT),
    Family("mistral3", "Mistral3", _multimodal, _GGUF, text=_TEXT),
]
