"""Reads the parts of a config that most families spell alike."""

from collections.abc import Iterable

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config
from kapitsa._models.rope import rope_frequencies
from kapitsa._models.spec import Attention, Dense, Experts, Layer, Spec

_SIZES = range(1, 2**16)  # checked before lists of this length are made; C++ has the exact limits


def layer_indices(config: Config) -> range:
    return range(config.size("num_hidden_layers", allowed=_SIZES))


def attention(
    config: Config, head_size: int | None = None, rotary_share: float | None = None
) -> Attention:
    """`head_size` is the family's default, if it has one."""
    heads = config.size("num_attention_heads")
    size = config.size("head_dim", head_size or config.size("hidden_size") // heads, _SIZES)
    turning = int(size * (rotary_share or 1) + 1e-6)
    if turning % 2 or not 0 < turning <= size:
        raise KapitsaError(f"RoPE cannot turn {turning} values of a head of {size}")
    rope = rope_frequencies(config, turning, partial=rotary_share is not None)
    kv_heads, bias = config.size("num_key_value_heads", heads), config.flag("attention_bias")
    return Attention(heads, kv_heads, size, tuple(rope.tolist()), bias=bias, out_bias=bias)


def dense(config: Config) -> Dense:
    return Dense(config.size("intermediate_size"), config.flag("mlp_bias"))


def experts(config: Config, width_key: str, renormalize: bool) -> Experts:
    count = config.size("num_local_experts" if "num_local_experts" in config else "num_experts")
    return Experts(count, config.size("num_experts_per_tok"), config.size(width_key), renormalize)


def decoder(config: Config, layers: Iterable[Layer], mtp_layer: Layer | None = None) -> Spec:
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise KapitsaError(f"hidden_act {activation!r} is not supported: Kapitsa has silu")
    return Spec(
        hidden=config.size("hidden_size"),
        vocabulary=config.size("vocab_size"),
        context=config.size("max_position_embeddings"),
        layers=tuple(layers),
        norm_epsilon=config.positive("rms_norm_eps", 1e-6),
        tied=config.flag("tie_word_embeddings"),
        mtp_layer=mtp_layer,
    )


def first_sliding_layer(config: Config) -> int | None:
    """For a config without layer_types. It may be beyond the last layer."""
    if not config.flag("use_sliding_window"):
        return None
    return checks.integer("max_window_layers", config.get("max_window_layers", 28))
