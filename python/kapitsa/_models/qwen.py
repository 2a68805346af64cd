"""Qwen2, Qwen2.5 and Qwen3, dense or with experts."""

from dataclasses import replace

from kapitsa import _checks
from kapitsa._errors import KapitsaError
from kapitsa._models.config import Config
from kapitsa._models.layout import ATTENTION, Layout, basic_layout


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


def first_sliding_layer(config: Config) -> int | None:
    """By Qwen's rule for a config without layer_types. It may be beyond the last layer."""
    if not config.flag("use_sliding_window"):
        return None
    return _checks.integer("max_window_layers", config.get("max_window_layers", 28))


def _refuse_sliding_window(config: Config) -> None:
    """Published configs name a window and leave it off, or start it beyond their last layer."""
    layers = config.size("num_hidden_layers")
    if "layer_types" in config.values:
        config.layer_types(layers, "full_attention")
    elif (first := first_sliding_layer(config)) is not None and first < layers:
        raise KapitsaError(
            "layers of type sliding_attention are not supported: only full_attention"
        )
