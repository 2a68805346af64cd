"""Qwen3.5 and its successors: gated delta nets, with gated attention every few layers."""

from dataclasses import replace

from kapitsa._models.config import Config
from kapitsa._models.layout import ATTENTION, Layout, basic_layout
from kapitsa._models.qwen import expert_sizes
from kapitsa._models.rope import rope_settings


def map_qwen3_5(config: Config) -> Layout:
    text = _text_config(config)
    return _hybrid(text, feed_forward=text.size("intermediate_size"))


def map_qwen3_5_moe(config: Config) -> Layout:
    text = _text_config(config)
    shared = text.size("shared_expert_intermediate_size")
    # It renormalises whatever norm_topk_prob says.
    layout = _hybrid(text, **expert_sizes(text), shared_expert_size=shared, renormalize=1)
    return replace(layout, expert_layers=range(layout.spec.layers))


def _text_config(config: Config) -> Config:
    """Published checkpoints are multimodal, and may tie their embeddings at either level."""
    text = config.merged(config.section("text_config"))
    tied = config.flag("tie_word_embeddings") or text.flag("tie_word_embeddings")
    return text.merged({"tie_word_embeddings": tied})


def _hybrid(config: Config, **sizes: int) -> Layout:
    rope = rope_settings(config)
    rope.positive("rope_theta")  # libraries disagree on its default, so it must be stated
    layout = basic_layout(
        config,
        head_size=config.size("head_dim"),
        rotary_share=rope.positive("partial_rotary_factor", 0.25),
        delta_key_heads=config.size("linear_num_key_heads"),
        delta_value_heads=config.size("linear_num_value_heads"),
        delta_key_size=config.size("linear_key_head_dim"),
        delta_value_size=config.size("linear_value_head_dim"),
        delta_taps=config.size("linear_conv_kernel_dim"),
        tiled_heads=int(config.flag("tiled_value_heads")),
        **sizes,
    )
    return replace(
        layout,
        biased=ATTENTION if config.flag("attention_bias") else (),
        head_norms=True,
        gated_attention=True,
        zero_centred_norms=not config.flag("shifted_norms"),
        delta_layers=_delta_layers(config, layout.spec.layers),
    )


def _delta_layers(config: Config, layers: int) -> list[int]:
    if "layer_types" not in config.values:
        interval = config.size("full_attention_interval", 4)
        return [index for index in range(layers) if (index + 1) % interval]
    kinds = config.layer_types(layers, "linear_attention", "full_attention")
    return [index for index, kind in enumerate(kinds) if kind == "linear_attention"]
