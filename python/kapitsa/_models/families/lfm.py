"""LFM2 and LFM3: gated short convolutions, with attention every few layers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from kapitsa._base import checks
from kapitsa._formats.config import Config
from kapitsa._formats.conventions import Conventions
from kapitsa._formats.gguf.vocabulary import PreTokenizer, word_pattern
from kapitsa._models import common
from kapitsa._models.family import Family, Gguf
from kapitsa._models.spec import Attention, Dense, Experts, Layer, ShortConvolution, Spec

_FULL, _SLIDING = "full_attention", "sliding_attention"
_FULL_ROPE = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5}


def _text_config(config: Config) -> Config:
    config = common.text_config(config, tied=True)
    own = {
        "tie_word_embeddings": config.values.get("tie_embedding"),
        "intermediate_size": config.values.get("block_ff_dim"),
        "rms_norm_eps": config.values.get("norm_eps"),
    }
    defaults = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_position_embeddings": 128_000}
    return config.merged(own).with_defaults(defaults)


def _convolution(config: Config, taps: int) -> ShortConvolution:
    return ShortConvolution(
        config.size("conv_L_cache", taps, range(2, 9)), config.flag("conv_bias")
    )


def _lfm2(config: Config, feed_forward: Callable[[Config, int], Dense | Experts]) -> Spec:
    config = _text_config(config)
    indices = common.layer_indices(config)
    if "layer_types" in config:
        attends = [kind == _FULL for kind in config.layer_types(len(indices), "conv", _FULL)]
    else:
        listed = set(checks.integers("full_attn_idxs", config.get("full_attn_idxs", [*indices])))
        attends = [index in listed for index in indices]
    mixers = _convolution(config, 3), replace(common.attention(config), head_norms=True)
    layers = (Layer(mixers[full], feed_forward(config, n)) for n, full in enumerate(attends))
    return common.decoder(config, layers)


def _dense(config: Config, _: int) -> Dense:
    width = config.size("intermediate_size")
    if config.flag("block_auto_adjust_ff_dim", True):
        step = config.size("block_multiple_of", 256)
        width = int(2 * width // 3 * config.positive("block_ffn_dim_multiplier", 1))
        width = -(-width // step) * step
    return Dense(width)


def _dense_or_experts(config: Config, index: int) -> Dense | Experts:
    if index < config.size("num_dense_layers", 2, range(2**16)):
        return Dense(config.size("intermediate_size"))
    experts = common.experts(config, "moe_intermediate_size", config.flag("norm_topk_prob", True))
    scale, biased = (
        config.positive("routed_scaling_factor", 1),
        config.flag("use_expert_bias", True),
    )
    return replace(experts, by_sigmoid=True, choice_bias=biased, scale=scale)


def _lfm3(config: Config) -> Spec:
    config = _text_config(config).with_defaults(
        {"head_dim": 128, "rope_parameters": {_FULL: _FULL_ROPE}}
    )
    kinds = config.layer_types(len(common.layer_indices(config)), "conv", _FULL, _SLIDING)

    def mixer(kind: str) -> Attention | ShortConvolution:
        if kind == "conv":
            return _convolution(config, 7)
        window = config.size("sliding_window", 256) if kind == _SLIDING else 0
        attention = common.attention_by_type(config, window)
        return replace(
            attention, head_norms=True, head_gates=config.flag("use_attention_gate", True)
        )

    dense, sandwich = (
        Dense(config.size("intermediate_size")),
        config.flag("use_sandwich_norm", True),
    )
    layers = [Layer(mixer(kind), dense, post_norms=sandwich) for kind in kinds]
    return common.decoder(config.merged({"rope_parameters": {}, "rope_scaling": {}}), layers)


def _gguf_config(metadata: Config, tensors: Mapping[str, object]) -> dict[str, Any]:
    def has(ending: str) -> bool:
        return any(name.endswith(ending) for name in tensors)

    metadata.size("expert_gating_func", 2, range(2, 3))  # only the sigmoid
    layers, key = metadata.size("block_count"), "attention.sliding_window_pattern"
    windowed = metadata.values.get("attention.sliding_window")
    sliding = metadata.flags(key, layers) if key in metadata else [bool(windowed)] * layers
    return {
        "layer_types": [
            "conv" if f"blk.{n}.shortconv.conv.weight" in tensors else _SLIDING if slides else _FULL
            for n, slides in enumerate(sliding)
        ],
        "rope_parameters": {},
        "block_auto_adjust_ff_dim": False,
        "conv_bias": has("shortconv.conv.bias"),
        "use_attention_gate": has("attn_gate.weight"),
        "use_sandwich_norm": has("post_ffw_norm.weight"),
        "use_expert_bias": has("exp_probs_b.bias"),
        "norm_topk_prob": metadata.flag("expert_weights_norm", True),
        "routed_scaling_factor": metadata.values.get("expert_weights_scale") or 1,
        "num_dense_layers": metadata.get("leading_dense_block_count", 0),
    }


_gguf = partial(
    Gguf,
    pre_tokenizers={"lfm2": PreTokenizer(word_pattern(), whole_words=True, start_token=True)},
    keys={
        "shortconv.l_cache": "conv_L_cache",
        "attention.sliding_window": "sliding_window",
        "rope.freq_base_swa": "rope_local_base_freq",
    },
    names={
        "token_embd_norm": "model.norm",
        "shortconv": "conv",
        "attn_gate": "self_attn.gate_proj",
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
        "exp_probs_b.bias": "mlp.expert_bias",
    },
    config=_gguf_config,
)
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_NAMES = {
    ".embedding_norm.": ".norm.",
    ".operator_norm.": ".input_layernorm.",
    ".post_operator_norm.": ".post_attention_layernorm.",
    ".ffn_norm.": ".pre_feedforward_layernorm.",
    ".post_ffn_norm.": ".post_feedforward_layernorm.",
    ".self_attn.out_proj.": ".self_attn.o_proj.",
    ".self_attn.g_proj.": ".self_attn.gate_proj.",
    **{f".{x}_layernorm.": f".{x}_norm." for x in "qk"},
    **{f".feed_forward.{own}.": f".mlp.{usual}." for own, usual in _PROJECTIONS.items()},
    ".feed_forward.": ".mlp.",
    **{f".{own}.": f".{usual}." for own, usual in _PROJECTIONS.items()},  # of single experts
}
_TOOL_TAGS = [f"<|tool_{x}_{y}|>" for x in ("list", "call", "response") for y in ("start", "end")]
_TEXT = Conventions(("<|im_end|>",), ("<|startoftext|>", "<|pad|>", *_TOOL_TAGS))
_family = partial(Family, names=_NAMES, text=_TEXT)
FAMILIES = [
    _family("lfm2", "Lfm2", partial(_lfm2, feed_forward=_dense), _gguf("lfm2")),
    _family("lfm2_vl", "Lfm2Vl", partial(_lfm2, feed_forward=_dense), None),
    _family(
        "lfm2_moe", "Lfm2Moe", partial(_lfm2, feed_forward=_dense_or_experts), _gguf("lfm2moe")
    ),
    _family("lfm3", "Lfm3", _lfm3, _gguf("lfm3")),
    _family("lfm3_vl", "Lfm3Vl", _lfm3, None),
]
