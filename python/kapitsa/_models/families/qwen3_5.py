"""Qwen3.5 and its successors: gated delta nets, with gated attention every few layers."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from kapitsa._formats.config import Config
from kapitsa._formats.conventions import Conventions
from kapitsa._formats.gguf.vocabulary import PreTokenizer, word_pattern
from kapitsa._formats.weights import Weights
from kapitsa._models import common
from kapitsa._models.family import Family, Gguf
from kapitsa._models.rope import rope_settings
from kapitsa._models.spec import DeltaNet, Dense, Experts, Layer, Spec


def dense(config: Config) -> Spec:
    text = common.text_config(config)
    return _hybrid(text, Dense(text.size("intermediate_size")))


def moe(config: Config, renormalize: bool = True) -> Spec:
    """Qwen3.5 renormalises whatever norm_topk_prob says."""
    text = common.text_config(config)
    experts = common.experts(text, "moe_intermediate_size", renormalize)
    shared = text.size("shared_expert_intermediate_size")
    return _hybrid(text, replace(experts, shared_width=shared, shared_gate=True))


def _hybrid(config: Config, feed_forward: Dense | Experts) -> Spec:
    rope = rope_settings(config)
    rope.positive("rope_theta")  # libraries disagree on its default, so it must be stated
    share = rope.positive("partial_rotary_factor", 0.25)
    attention = common.attention(config, config.size("head_dim"), share)
    full = Layer(replace(attention, head_norms=True, gated=True), feed_forward)
    delta = DeltaNet(
        key_heads=config.size("linear_num_key_heads"),
        value_heads=config.size("linear_num_value_heads"),
        key_size=config.size("linear_key_head_dim"),
        value_size=config.size("linear_value_head_dim"),
        taps=config.size("linear_conv_kernel_dim"),
        tiled_heads=config.flag("tiled_value_heads"),
    )
    layers = [Layer(delta, feed_forward) if linear else full for linear in _linear_layers(config)]
    spec = common.decoder(config, layers, mtp_layer=full)
    return replace(spec, zero_centred_norms=not config.flag("shifted_norms"))


def _linear_layers(config: Config) -> list[bool]:
    indices = common.layer_indices(config)
    if "layer_types" not in config:
        interval = config.size("full_attention_interval", 4)
        return [(index + 1) % interval > 0 for index in indices]
    kinds = config.layer_types(len(indices), "linear_attention", "full_attention")
    return [kind == "linear_attention" for kind in kinds]


def adjust(spec: Spec, weights: Weights) -> Spec:
    """A converter that adds the 1 to the norms also moves the convolution's axis of one to the end.
    Nothing else tells: such files may or may not keep the MTP head."""
    for index, layer in enumerate(spec.layers):
        kernel = weights.peek(f"model.layers.{index}.linear_attn.conv1d.weight")
        if kernel and isinstance(layer.mixer, DeltaNet):
            converted = kernel.shape[-1:] == (1,) and layer.mixer.taps > 1
            return replace(spec, zero_centred_norms=False) if converted else spec
    return spec


def gguf_config(metadata: Config, tensors: Mapping[str, object]) -> dict[str, Any]:
    recurrent = {name.partition(".ssm_")[0] for name in tensors}
    layers = metadata.size("block_count") - metadata.get("nextn_predict_layers", 0)
    value_heads = metadata.size("ssm.time_step_rank")
    return {
        "linear_value_head_dim": metadata.size("ssm.inner_size") // value_heads,
        "tiled_value_heads": True,  # undoing that would split the blocks of ssm_out
        "shifted_norms": True,
        "layer_types": [
            "linear_attention" if f"blk.{n}" in recurrent else "full_attention"
            for n in range(layers)
        ],
    }


gguf = partial(
    Gguf,
    end_tokens=("<|im_end|>", "<|endoftext|>"),
    pre_tokenizers={"qwen35": PreTokenizer(word_pattern(r"\p{L}\p{M}", digits=1), nfc=True)},
    keys={
        "full_attention_interval": "full_attention_interval",
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
    },
    names={
        "post_attention_norm": "post_attention_layernorm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_a": "linear_attn.A",  # -exp(A_log)
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    },
    config=gguf_config,
)
TEXT = Conventions(sampling={"temperature": 1.0, "top_k": 20, "top_p": 0.95})
FAMILIES = [
    Family("qwen3_5", "Qwen3_5", dense, gguf("qwen35"), adjust=adjust, text=TEXT),
    Family("qwen3_5_moe", "Qwen3_5Moe", moe, gguf("qwen35moe"), adjust=adjust, text=TEXT),
]
