"""Reads the parts of a config that most families spell alike."""

from collections.abc import Iterable
from dataclasses import replace

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config
from kapitsa._models.rope import context_length, original_context, read_rope
from kapitsa._models.spec import Attention, Dense, Experts, Layer, Spec

_SIZES = range(1, 2**16)  # checked before lists of this length are made; C++ has the exact limits


def text_config(config: Config, tied: bool = False) -> Config:
    """A multimodal checkpoint may tie its embeddings at either level. `tied` is the default."""
    text = config.merged(config.section("text_config"))
    tied = config.flag("tie_word_embeddings", tied) or text.flag("tie_word_embeddings")
    return text.merged({"tie_word_embeddings": tied})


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
    rope = read_rope(config, turning, partial=rotary_share is not None)
    kv_heads, bias = config.size("num_key_value_heads", heads), config.flag("attention_bias")
    return Attention(
        heads,
        kv_heads,
        size,
        tuple(rope.frequencies.tolist()),
        bias=bias,
        out_bias=bias,
        rope_amplitude=rope.amplitude,
        short_rope=tuple(rope.short.tolist()),
    )


def attention_by_type(config: Config, window: int) -> Attention:
    """Where sliding and full layers each have their own RoPE. Newer configs have settings for each
    type of layer, and older ones flat keys."""
    by_type = Config(config.section("rope_parameters"), config.source)
    if window:
        flat = {"rope_theta": config.get("rope_local_base_freq", 1e4)}
    else:
        flat = {"rope_theta": config.get("rope_theta", 1e6)} | config.section("rope_scaling")
    rope = flat | by_type.section("sliding_attention" if window else "full_attention")
    own = config.merged({"rope_parameters": rope, "rope_scaling": {}})
    return replace(attention(own), window=window)


def windows(config: Config, full_every: int = 0) -> list[int]:
    """Each layer's window, or 0. Without layer_types, all slide but every `full_every`-th."""
    indices = layer_indices(config)
    sliding = [not full_every or (index + 1) % full_every > 0 for index in indices]
    if "layer_types" in config:
        kinds = config.layer_types(len(indices), "sliding_attention", "full_attention")
        sliding = [kind == "sliding_attention" for kind in kinds]
    window = config.size("sliding_window", 0, range(2**31))
    return [window * slides for slides in sliding]


def dense(config: Config) -> Dense:
    return Dense(config.size("intermediate_size"), config.flag("mlp_bias"))


def experts(config: Config, width_key: str, renormalize: bool) -> Experts:
    count = config.size("num_local_experts" if "num_local_experts" in config else "num_experts")
    return Experts(count, config.size("num_experts_per_tok"), config.size(width_key), renormalize)


def decoder(config: Config, layers: Iterable[Layer], mtp_layer: Layer | None = None) -> Spec:
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise KapitsaError(f"hidden_act {activation!r} is not supported: Kapitsa has silu")
    layers, context = tuple(layers), context_length(config)
    mixers = [layer.mixer for layer in layers if isinstance(layer.mixer, Attention)]
    extended = any(mixer.short_rope or mixer.query_growth for mixer in mixers)
    return Spec(
        hidden=config.size("hidden_size"),
        vocabulary=config.size("vocab_size"),
        context=context,
        layers=tuple(_without_idle_window(layer, context) for layer in layers),
        norm_epsilon=config.positive("rms_norm_eps", 1e-6),
        tied=config.flag("tie_word_embeddings"),
        mtp_layer=mtp_layer,
        original_context=original_context(config) if extended else 0,
    )


def _without_idle_window(layer: Layer, context: int) -> Layer:
    """One that spans the context hides nothing, and a full layer's cache is easier to reuse."""
    if isinstance(layer.mixer, Attention) and layer.mixer.window >= context:
        return replace(layer, mixer=replace(layer.mixer, window=0))
    return layer


def first_sliding_layer(config: Config) -> int | None:
    """For a config without layer_types. It may be beyond the last layer."""
    if not config.flag("use_sliding_window"):
        return None
    return checks.integer("max_window_layers", config.get("max_window_layers", 28))
