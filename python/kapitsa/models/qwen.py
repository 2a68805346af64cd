"""Qwen2, Qwen2.5 and the dense Qwen3 models."""

from kapitsa import _checks
from kapitsa._errors import KapitsaError
from kapitsa.models.config import Config
from kapitsa.models.dense import ATTENTION, map_dense
from kapitsa.models.mapping import ModelMapping


def map_qwen2(config: Config) -> ModelMapping:
    _refuse_sliding_window(config)
    return map_dense(config, biased=("q_proj", "k_proj", "v_proj"))


def map_qwen3(config: Config) -> ModelMapping:
    _refuse_sliding_window(config)
    biased = ATTENTION if config.flag("attention_bias") else ()
    return map_dense(config, biased, head_norms=True, head_size=128)


def _refuse_sliding_window(config: Config) -> None:
    """Published configs name a window and leave it off, or start it beyond their last layer."""
    if "layer_types" in config.values:
        kinds = _checks.items("layer_types in config.json", config.get("layer_types"))
        kinds = [_checks.text("each of layer_types in config.json", kind) for kind in kinds]
        other = next((kind for kind in kinds if kind != "full_attention"), None)
    elif config.flag("use_sliding_window"):
        first = _checks.integer("max_window_layers", config.get("max_window_layers", 28))
        other = "sliding_attention" if first < config.size("num_hidden_layers") else None
    else:
        other = None
    if other is not None:
        raise KapitsaError(f"layers of type {other} are not supported: only full_attention is")
