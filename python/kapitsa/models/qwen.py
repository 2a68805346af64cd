"""Qwen2, Qwen2.5 and Qwen3, dense or with experts."""

from dataclasses import replace

from kapitsa import _checks
from kapitsa._errors import KapitsaError
from kapitsa.models.config import Config
from kapitsa.models.layout import ATTENTION, Layout, basic_layout


def map_qwen2(config: Config) -> Layout:
    _refuse_sliding_window(config)
    layout = basic_layout(config, feed_forward=config.size("intermediate_size"))
    return replace(layout, biased=("q_proj", "k_proj", "v_proj"))


def map_qwen3(config: Config) -> Layout:
    return _qwen3(config, head_size=128, feed_forward=config.size("intermediate_size"))


def map_qwen3_moe(config: Config) -> Layout:
    if config.flag("use_sliding_window"):  # here it applies to every layer
        raise KapitsaError("use_sliding_window is not supported: only full attention is")
    layers = range(min(config.size("num_hidden_layers"), 2**16))
    dense = _checks.integers("mlp_only_layers", config.get("mlp_only_layers", []))
    step = config.size("decoder_sparse_step", 1)
    sparse = [index for index in layers if index not in dense and (index + 1) % step == 0]
    layout = _qwen3(
        config,
        head_size=None,
        feed_forward=0 if len(sparse) == len(layers) else config.size("intermediate_size"),
        renormalize=int(config.flag("norm_topk_prob")),
        **expert_sizes(config),
    )
    return replace(layout, expert_layers=sparse)


def expert_sizes(config: Config) -> dict[str, int]:
    count = "num_local_experts" if "num_local_experts" in config.values else "num_experts"
    return {
        "experts": config.size(count),
        "experts_used": config.size("num_experts_per_tok"),
        "expert_size": config.size("moe_intermediate_size"),
    }


def _qwen3(config: Config, head_size: int | None, **sizes: int) -> Layout:
    _refuse_sliding_window(config)
    biased = ATTENTION if config.flag("attention_bias") else ()
    return replace(basic_layout(config, head_size, None, **sizes), biased=biased, head_norms=True)


def _refuse_sliding_window(config: Config) -> None:
    """Published configs name a window and leave it off, or start it beyond their last layer."""
    if "layer_types" in config.values:
        kinds = config.texts("layer_types")
        other = next((kind for kind in kinds if kind != "full_attention"), None)
    elif config.flag("use_sliding_window"):
        first = _checks.integer("max_window_layers", config.get("max_window_layers", 28))
        other = "sliding_attention" if first < config.size("num_hidden_layers") else None
    else:
        other = None
    if other is not None:
        raise KapitsaError(f"layers of type {other} are not supported: only full_attention is")
