"""Qwen2, Qwen2.5 and Qwen3, dense or with experts."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config
from kapitsa._formats.conventions import Conventions
from kapitsa._formats.gguf.vocabulary import PreTokenizer, word_pattern
from kapitsa._models import common
from kapitsa._models.family import Family, Gguf
from kapitsa._models.spec import Attention, Dense, Layer, Spec


def _qwen2(config: Config) -> Spec:
    return _dense(config, replace(common.attention(config), bias=True, out_bias=False))


def _qwen3(config: Config) -> Spec:
    return _dense(config, replace(common.attention(config, head_size=128), head_norms=True))


def _dense(config: Config, attention: Attention) -> Spec:
    _refuse_sliding_window(config)
    layer = Layer(attention, Dense(config.size("intermediate_size")))
    return common.decoder(config, [layer for _ in common.layer_indices(config)])


def _qwen3_moe(config: Config) -> Spec:
    if config.flag("use_sliding_window"):  # here it applies to every layer
        raise KapitsaError("use_sliding_window is not supported: only full attention is")
    _refuse_sliding_window(config)
    attention = replace(common.attention(config), head_norms=True)
    experts = common.experts(config, "moe_intermediate_size", config.flag("norm_topk_prob"))
    dense = checks.integers("mlp_only_layers", config.get("mlp_only_layers", []))
    step = config.size("decoder_sparse_step", 1)

    def layer(index: int) -> Layer:
        sparse = index not in dense and (index + 1) % step == 0
        return Layer(attention, experts if sparse else Dense(config.size("intermediate_size")))

    return common.decoder(config, map(layer, common.layer_indices(config)))


def _refuse_sliding_window(config: Config) -> None:
    """Published configs name a window and leave it off, or start it beyond their last layer."""
    layers = config.size("num_hidden_layers")
    if "layer_types" in config:
        config.layer_types(layers, "full_attention")
    elif (first := common.first_sliding_layer(config)) is not None and first < layers:
        raise KapitsaError(
            "layers of type sliding_attention are not supported: only full_attention"
        )


def _gguf_config(metadata: Config, _: Mapping[str, object]) -> dict[str, Any]:
    """Most files do not say whether routing weights are renormalised. llama.cpp always does."""
    return {"norm_topk_prob": all(metadata.flag(key, True) for key in _RENORMALIZE_KEYS)}


_RENORMALIZE_KEYS = ("expert_weights_norm", "norm_top_k_prob")
_gguf = partial(
    Gguf,
    end_tokens=("<|im_end|>", "<|endoftext|>"),
    pre_tokenizers=dict.fromkeys(
        ("qwen2", "deepseek-r1-qwen"), PreTokenizer(word_pattern(digits=1), nfc=True)
    ),
    config=_gguf_config,
)
_TEXT = Conventions(sampling={"temperature": 0.6, "top_k": 20, "top_p": 0.95})
FAMILIES = [
    Family("qwen2", "Qwen2", _qwen2, _gguf("qwen2"), text=_TEXT),
    Family("qwen3", "Qwen3", _qwen3, _gguf("qwen3"), text=_TEXT),
    Family("qwen3_moe", "Qwen3Moe", _qwen3_moe, _gguf("qwen3moe"), text=_TEXT),
]
