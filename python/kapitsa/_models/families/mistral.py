"""Mistral and Ministral: Llama with sliding windows. Ministral 3 has growing queries instead."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config
from kapitsa._models import common
from kapitsa._models.family import Family, Gguf
from kapitsa._models.rope import rope_settings
from kapitsa._models.spec import Dense, Layer, Spec

_USUAL_WINDOW = 4096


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


# The older models are written as Llama's architecture, without their window.
_GGUF = Gguf(
    "mistral3",
    end_tokens=("</s>",),
    interleaved_rope=True,
    keys={"attention.temperature_scale": "llama_4_scaling_beta"},
    config=_gguf_config,
)
FAMILIES = [
    Family("mistral", "Mistral", _windowed, None),
    Family("ministral", "Ministral", _windowed, None),
    Family("ministral3", "Ministral3", _spec, None),
    Family("mistral3", "Mistral3", _multimodal, _GGUF),
]
