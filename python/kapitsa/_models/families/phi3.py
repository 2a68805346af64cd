"""Phi-3 and Phi-4: Llama with fused projections, and often with LongRoPE."""

from dataclasses import replace

from kapitsa._formats.config import Config
from kapitsa._formats.conventions import Conventions
from kapitsa._models import common
from kapitsa._models.family import Family, Gguf
from kapitsa._models.rope import rope_kind, rope_settings
from kapitsa._models.spec import Dense, Layer, Spec


def _spec(config: Config) -> Spec:
    config = config.with_defaults({"rms_norm_eps": 1e-5})
    if rope_kind(config) in ("su", "yarn"):  # its earlier names, in this family
        scaling = config.section("rope_scaling") or config.section("rope_parameters")
        config = config.merged({"rope_scaling": scaling | {"rope_type": "longrope"}})
    share = rope_settings(config).positive("partial_rotary_factor", 1)
    attention = replace(common.attention(config, rotary_share=share), bias=False, out_bias=False)
    dense = Dense(config.size("intermediate_size"))
    layers = [Layer(replace(attention, window=size), dense) for size in common.windows(config)]
    return common.decoder(config, layers)


_TEXT = Conventions(
    ("<|end|>", "<|im_end|>", "<|endoftext|>"),
    ("<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|/tool|>"),
    sampling={"temperature": 0.8, "top_k": 50, "top_p": 0.95},
)
_GGUF = Gguf(
    "phi3",
    # The window applies as in transformers, although llama.cpp ignores it.
    keys={"attention.sliding_window": "sliding_window"},
    names={"ffn_up": "mlp.gate_up_proj"},
)
FAMILIES = [Family("phi3", "Phi3", _spec, _GGUF, text=_TEXT)]
