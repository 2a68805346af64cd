"""gpt-oss: sinks, sliding and full layers in turn, and experts with biases and a clamped gate."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kapitsa._formats.config import Config
from kapitsa._formats.conventions import Conventions
from kapitsa._models import common
from kapitsa._models.family import Family, Gguf
from kapitsa._models.spec import Activation, Layer, Spec

_DEFAULTS = {
    "attention_bias": True,
    "head_dim": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000,
    "sliding_window": 128,
    "truncate": False,
}


def _spec(config: Config) -> Spec:
    config = config.with_defaults(_DEFAULTS)
    attention = replace(common.attention(config), sinks=True)
    experts = common.experts(config, "intermediate_size", renormalize=True)
    experts = replace(experts, bias=True, interleaved=True)
    # GGUF files do not state these, so the defaults are the published model's.
    slope, limit = config.positive("swiglu_alpha", 1.702), config.positive("swiglu_limit", 7)
    activation = Activation(slope, limit=limit, shift=1)
    return common.decoder(
        config,
        [
            Layer(replace(attention, window=size), experts, activation=activation)
            for size in common.windows(config, full_every=2)
        ],
    )


def _gguf_config(metadata: Config, _: Mapping[str, object]) -> dict[str, Any]:
    return {"intermediate_size": metadata.size("expert_feed_forward_length")}


_TEXT = Conventions(
    ("<|return|>", "<|call|>", "<|endoftext|>"),  # <|end|> closes a message, not a reply
    ("<|startoftext|>", "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    sampling={"temperature": 1.0},
)
_GGUF = Gguf(
    "gpt-oss",
    keys={"attention.sliding_window": "sliding_window"},
    names={
        "post_attention_norm": "post_attention_layernorm",
        "attn_sinks.weight": "self_attn.sinks",
    },
    config=_gguf_config,
)
_NAMES = {
    "mlp.router": "mlp.gate",
    **{
        f"mlp.experts.{x}_proj.": f"mlp.switch_mlp.{x}_proj." for x in ("gate", "up", "down")
    },  # MLX
}
FAMILIES = [Family("gpt_oss", "GptOss", _spec, _GGUF, _NAMES, text=_TEXT)]
