"""What a family says about a config: the decoder's sizes, and the options of its layers."""

from collections.abc import Collection
from dataclasses import asdict, dataclass

import numpy as np
from numpy.typing import NDArray

from kapitsa import _core
from kapitsa._errors import KapitsaError
from kapitsa._models.config import Config
from kapitsa._models.rope import rope_frequencies

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
FEED_FORWARD = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Spec:
    """See csrc/model/spec.h."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int
    vocabulary: int
    context: int
    feed_forward: int = 0
    delta_key_heads: int = 0
    delta_value_heads: int = 0
    delta_key_size: int = 0
    delta_value_size: int = 0
    delta_taps: int = 0
    tiled_heads: int = 0
    experts: int = 0
    experts_used: int = 0
    expert_size: int = 0
    shared_expert_size: int = 0
    renormalize: int = 0

    def __post_init__(self) -> None:
        _core.check_spec(self.to_text())

    def to_text(self) -> str:
        return "".join(f"{name}={value}\n" for name, value in asdict(self).items())

    @classmethod
    def from_text(cls, text: str) -> "Spec":
        pairs = (line.split("=") for line in text.splitlines())
        return cls(**{name: int(value) for name, value in pairs})


@dataclass(frozen=True)
class Layout:
    spec: Spec
    constants: dict[str, NDArray[np.float32]]  # native vectors that follow from the config
    tied: bool  # the head is the embedding
    biased: Collection[str] = ()  # the projections that have a bias
    head_norms: bool = False
    gated_attention: bool = False  # each head of q_proj is a query and then a gate
    zero_centred_norms: bool = False  # a gain is 1 + its weight
    delta_layers: Collection[int] = ()
    expert_layers: Collection[int] = ()


def basic_layout(
    config: Config, head_size: int | None = None, rotary_share: float | None = None, **sizes: int
) -> Layout:
    """What all families spell alike. `head_size` is the family's default, if it has one."""
    _refuse_variants(config)
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_size = config.size("head_dim", head_size or hidden // heads)
    spec = Spec(
        layers=config.size("num_hidden_layers"),
        hidden=hidden,
        heads=heads,
        kv_heads=config.size("num_key_value_heads", heads),
        head_size=head_size,
        rotary_size=int(head_size * (rotary_share or 1) + 1e-6),
        vocabulary=config.size("vocab_size"),
        context=config.size("max_position_embeddings"),
        **sizes,
    )
    constants = {
        "norm_epsilon": np.array([config.positive("rms_norm_eps", 1e-6)], np.float32),
        "rope_frequencies": rope_frequencies(config, spec.rotary_size, rotary_share is not None),
    }
    return Layout(spec, constants, tied=config.flag("tie_word_embeddings"))


def _refuse_variants(config: Config) -> None:
    """Any of these would load and then give the wrong text."""
    stored = config.section("quantization") or config.section("quantization_config")
    if (method := stored.get("quant_method") or stored.get("mode", "affine")) != "affine":
        raise KapitsaError(
            f"checkpoints quantised with {method} are not supported: use the original with "
            "quantize set to q4 or q8, a GGUF file, or an affine MLX checkpoint"
        )
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise KapitsaError(f"hidden_act {activation!r} is not supported: Kapitsa has silu")
