"""EAGLE-3, as SafeAILab, SpecForge and speculators package it; csrc/draft/ has its maths."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config
from kapitsa._formats.weights import Weights
from kapitsa._models import common
from kapitsa._models.block.parts import LONGEST_CONTEXT, Parts
from kapitsa._models.placed import under
from kapitsa._models.placement import Placement
from kapitsa._models.spec import Layer, Spec

_TAPS = "eagle_aux_hidden_state_layer_ids"
# By key: the only value that is implemented.
_VARIANTS = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_drafting": False,
}


def is_eagle3(stored: Mapping[str, Any]) -> bool:
    """SafeAILab's look like a Llama, but for the size of their head."""
    if "speculators_model_type" in stored:
        return bool(stored["speculators_model_type"] == "eagle3")
    name = Config(dict(stored)).architecture().lower()
    one_layer = name == "llamaforcausallm" and stored.get("num_hidden_layers") == 1
    return "eagle3" in name or (one_layer and "draft_vocab_size" in stored)


def _values(stored: dict[str, Any]) -> Config:
    top = Config(stored)
    layer = top.section("transformer_layer_config")
    values = top.merged(layer).merged(top.section("eagle_config"))
    for key, implemented in _VARIANTS.items():
        if values.get(key, implemented) != implemented:
            raise KapitsaError(f"EAGLE-3 drafters with {key}={values.get(key)} are not supported")
    if (family := values.get("model_type", "llama")) not in ("llama", "qwen3"):
        raise KapitsaError(f"EAGLE-3 layers of model_type {family} are not supported")
    return values


def eagle_spec(stored: dict[str, Any]) -> Spec:
    values = _values(stored)
    head_norms = values.get("model_type", "llama") == "qwen3"
    attention = replace(common.attention(values), head_norms=head_norms)
    windows = [0 for _ in common.layer_indices(values)]
    if "layer_types" in values or values.flag("use_sliding_window"):
        windows = common.windows(values)
    layers = [Layer(replace(attention, window=size), common.dense(values)) for size in windows]
    return common.decoder(values.merged({"max_position_embeddings": LONGEST_CONTEXT}), layers)


def _place_taps(parts: Parts, speculators: bool) -> int:
    """Returns how many there are. Without a list, C++ takes the usual three.

    speculators counts the embedding as 0, and SpecForge the first layer. Other publishers use
    SpecForge's key with either meaning, which shows in the usual first or last value.
    """
    if not parts.values.values.get(_TAPS):
        return 3
    listed = checks.integers(f"{_TAPS} in config.json", parts.values.get(_TAPS))
    if min(listed) < 0:
        raise KapitsaError(f"{_TAPS} in config.json must list layers, not {listed}")
    counts_embedding = speculators or listed[0] == 2
    parts.taps([layer - counts_embedding for layer in listed])
    parts.settings["taps_may_count_embedding"] = int(not counts_embedding and listed[0] != 1)
    return len(listed)


def _place_first_layer(parts: Parts) -> None:
    """Its projections are twice as wide as Placement expects."""
    spec = parts.spec
    at = parts.find("layers.0|midlayer", ".hidden_norm.weight").removesuffix(".hidden_norm.weight")
    parts.tensors["state_norm"] = parts.weights.take(f"{at}.hidden_norm.weight", spec.hidden)
    placement = Placement(spec, parts.weights, attention_inputs=2 * spec.hidden)
    parts.tensors |= under("layers.0", placement.layer(at, spec.layers[0]))


def place_eagle(stored: dict[str, Any], weights: Weights) -> Parts:
    values, spec = _values(stored), eagle_spec(stored)
    parts = Parts(values, weights, spec, data={"drafter_kind": b"eagle3"})
    width = values.size("target_hidden_size", spec.hidden)
    parts.settings |= {
        "target_hidden": width,
        "normed_residual": int(values.flag("norm_before_residual")),
        "normed_output": int(values.flag("norm_output")),
    }
    taps = _place_taps(parts, "speculators_model_type" in stored)
    if values.flag("norm_before_fc"):
        parts.vector("features_norm", "input_norm.weight", taps * width)
    for tap in range(taps if values.flag("fc_norm") else 0):
        parts.vector(f"tap_norm.{tap}", f"fc_norm.{tap}.weight", width)
    has_bias = weights.peek("model.fc.bias") is not None
    parts.linear("context", "fc", spec.hidden, taps * width, has_bias)
    _place_first_layer(parts)
    for index, layer in list(enumerate(spec.layers))[1:]:
        placed = Placement(spec, weights).layer(f"model.layers.{index}", layer)
        parts.tensors |= under(f"layers.{index}", placed)
    parts.vector("final_norm", "norm.weight", spec.hidden)
    parts.tables()
    return parts
