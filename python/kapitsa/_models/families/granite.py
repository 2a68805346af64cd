"""Granite, dense or with experts: Llama with four multipliers."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from kapitsa._formats.config import Config
from kapitsa._formats.conventions import Conventions
from kapitsa._formats.gguf.vocabulary import PreTokenizer, word_pattern
from kapitsa._models import common
from kapitsa._models.family import Family, Gguf
from kapitsa._models.spec import Dense, Experts, Layer, Spec


def _dense(config: Config) -> Spec:
    return _granite(config, common.dense(config))


def _moe(config: Config) -> Spec:
    experts = common.experts(config, "intermediate_size", renormalize=True)
    shared = config.size("shared_intermediate_size", 0, range(2**31))
    return _granite(config, replace(experts, shared_width=shared))


def _without_mamba(config: Config) -> Spec:
    """Granite 4. Without experts, what would be the shared one is the feed-forward."""
    config.layer_types(len(common.layer_indices(config)), "attention", "full_attention")
    has_rope = config.values.get("position_embedding_type") == "rope"
    config = config.merged({"has_rope": has_rope}).with_defaults({"shared_intermediate_size": 1024})
    if config.get("num_local_experts", 8):
        return _moe(config)
    return _granite(config, Dense(config.size("shared_intermediate_size")))


def _granite(config: Config, feed_forward: Dense | Experts) -> Spec:
    scale = config.positive("attention_multiplier", 1)  # in place of 1 / sqrt(head size)
    attention = replace(common.attention(config), score_scale=scale)
    if not config.flag("has_rope", True):
        attention = replace(attention, rope=())
    layer = Layer(attention, feed_forward, config.positive("residual_multiplier", 1))
    return replace(
        common.decoder(config, [layer for _ in common.layer_indices(config)]),
        embedding_scale=config.positive("embedding_multiplier", 1),
        logit_scale=1 / config.positive("logits_scaling", 1),
    )


def _gguf_config(metadata: Config, _: Mapping[str, object]) -> dict[str, Any]:
    head = metadata.size("embedding_length") // metadata.size("attention.head_count")
    usual_scale = metadata.size("attention.key_length", head) ** -0.5
    config = {"attention_multiplier": metadata.positive("attention.scale", usual_scale)}
    shared = metadata.values.get("expert_shared_feed_forward_length")
    dense = shared and not metadata.values.get("expert_count")
    return config | ({"intermediate_size": shared} if dense else {})


_gguf = partial(
    Gguf,
    end_tokens=("<|end_of_text|>",),
    interleaved_rope=True,
    # llama.cpp splits off each digit under the first name, and Granite 3.1's tokenizer does not.
    pre_tokenizers={"refact": PreTokenizer(), "dbrx": PreTokenizer(word_pattern())},
    keys={
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
        "expert_shared_feed_forward_length": "shared_intermediate_size",
        "rope.scaling.finetuned": "has_rope",  # which is how Granite 4.0 turns RoPE off
    },
    config=_gguf_config,
)
_NAMES = {
    "block_sparse_moe.router.layer": "mlp.gate",
    "block_sparse_moe.router": "mlp.gate",
    "block_sparse_moe.input_linear.weight": "mlp.experts.gate_up_proj",
    "block_sparse_moe.output_linear.weight": "mlp.experts.down_proj",
    "shared_mlp.input_linear": "mlp.shared_expert.gate_up_proj",
    "shared_mlp.output_linear": "mlp.shared_expert.down_proj",
    "block_sparse_moe.experts": "mlp.experts",
    "block_sparse_moe.switch_mlp": "mlp.switch_mlp",
}
_TEXT = Conventions(control_tokens=("<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>"))
FAMILIES = [
    Family("granite", "Granite", _dense, _gguf("granite"), text=_TEXT),
    Family("granitemoe", "GraniteMoe", _moe, _gguf("granitemoe"), _NAMES, text=_TEXT),
    Family("granitemoeshared", "GraniteMoeShared", _moe, None, _NAMES, text=_TEXT),
    Family("granitemoehybrid", "GraniteMoeHybrid", _without_mamba, None, _NAMES, text=_TEXT),
]
