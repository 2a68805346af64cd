"""A model as data: what each of its layers is. csrc/model/ runs whatever this can describe."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from kapitsa import _core

_SETTINGS = (
    "layers hidden heads kv_heads head_size rotary_size vocabulary context feed_forward "
    "delta_key_heads delta_value_heads delta_key_size delta_value_size delta_taps tiled_heads "
    "experts experts_used expert_size shared_expert_size renormalize"
)


class Activation(NamedTuple):
    """See Activation in csrc/backend/views.h."""

    slope: float = 1
    cubic: float = 0
    limit: float = 0
    shift: float = 0


SILU = Activation()
GELU_TANH = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


class Indexer(NamedTuple):
    """See Indexing in csrc/backend/backend.h."""

    heads: int
    size: int
    group_size: int
    groups: int


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    rope: tuple[float, ...]  # radians per position for each pair that turns; empty without RoPE
    score_scale: float | None = None  # by default 1 / sqrt(head_size)
    head_norms: bool = False
    gated: bool = False  # each head of q_proj is a query and then a gate
    head_gates: bool = False  # gate_proj has one for each head
    bias: bool = False  # on the queries, keys and values
    out_bias: bool = False
    rope_amplitude: float = 1  # on the cosines and sines
    short_rope: tuple[float, ...] = ()  # for `rope`, while a text is within the original context
    query_growth: float = 0  # see RopeTable in csrc/model/model.h
    window: int = 0  # of a sliding layer
    sinks: bool = False
    value_norm: bool = False  # of each head, without a gain
    keys_as_values: bool = False  # it has no projection of its own for them
    kv_source: int | None = None  # the earlier layer whose keys and values it reads
    indexer: Indexer | None = None  # of a sparse layer

    def sizes(self) -> dict[str, int]:
        sizes = {"heads": self.heads, "kv_heads": self.kv_heads, "head_size": self.head_size}
        if self.indexer:
            sizes |= {f"index_{name}": size for name, size in self.indexer._asdict().items()}
        source = 0 if self.kv_source is None else self.kv_source + 1
        return sizes | {
            "rotary_size": 2 * len(self.rope),
            "window": self.window,
            "kv_source": source,
        }

    def rope_constants(self) -> dict[str, tuple[float, ...]]:
        amplitude = () if self.rope_amplitude == 1 or not self.rope else (self.rope_amplitude,)
        return {"rope_frequencies": self.rope, "rope_amplitude": amplitude}


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of its convolution
    tiled_heads: bool = False  # see DeltaShape in csrc/backend/views.h
    sigmoid_gate: bool = False  # on the output, in place of SiLU

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.values

    def sizes(self) -> dict[str, int]:
        names = ("key_heads", "value_heads", "key_size", "value_size", "taps")
        sizes = {f"delta_{name}": getattr(self, name) for name in names}
        return sizes | {"tiled_heads": +self.tiled_heads, "delta_sigmoid_gate": +self.sigmoid_gate}


@dataclass(frozen=True)
class ShortConvolution:
    """See Backend::short_convolution in csrc/backend/backend.h."""

    taps: int
    bias: bool = False  # on the convolution and on both projections

    def sizes(self) -> dict[str, int]:
        return {"convolution_taps": self.taps}


Mixer = Attention | DeltaNet | ShortConvolution


@dataclass(frozen=True)
class Dense:
    width: int
    bias: bool = False

    def sizes(self) -> dict[str, int]:
        return {"feed_forward": self.width}


@dataclass(frozen=True)
class Experts:
    count: int
    used: int
    width: int
    renormalize: bool  # the softmax is over the chosen experts only
    shared_width: int = 0  # of an expert that every token uses
    shared_gate: bool = False
    bias: bool = False  # on the router and on all three projections
    interleaved: bool = False  # fused gates and ups alternate, and floats are stored transposed
    by_sigmoid: bool = False  # and not by a softmax
    choice_bias: bool = False  # on the sigmoids, for choosing only
    scale: float = 1  # on the weights of such experts

    def sizes(self) -> dict[str, int]:
        sizes = {"experts": self.count, "experts_used": self.used, "expert_size": self.width}
        return sizes | {"shared_expert_size": self.shared_width, "renormalize": +self.renormalize}


@dataclass(frozen=True)
class DenseAndExperts:
    """Side by side, each between norms of its own; see csrc/model/model.h."""

    dense: Dense
    experts: Experts

    def sizes(self) -> dict[str, int]:
        return self.dense.sizes() | self.experts.sizes()


@dataclass(frozen=True)
class NgramTable:
    """See csrc/model/ngram_layer.cpp, and LayerSpec for the sizes."""

    size: int
    heads: int
    width: int
    taps: int
    end: int
    constants: tuple[tuple[int, ...], ...] = ()  # of its hashes, if no tensors hold them
    # These four give those constants, if the checkpoint has left them out altogether.
    seed: int = 0
    number: int = 0  # among the model's tables
    least_rows: int = 2  # of a head
    vocabulary: int = 1

    @property
    def all_heads(self) -> int:
        return (self.size - 1) * self.heads

    def sizes(self) -> dict[str, int]:
        return {f"ngram_{x}": getattr(self, x) for x in ("size", "heads", "width", "taps", "end")}


@dataclass(frozen=True)
class Layer:
    """x += residual_scale * mixer(norm(x)), and then the same with the feed-forward."""

    mixer: Mixer
    feed_forward: Dense | Experts | DenseAndExperts
    residual_scale: float = 1
    activation: Activation = SILU
    post_norms: bool = False  # each branch has a norm after it too
    scaled_output: bool = False  # last of all, x is multiplied by a learned number
    ngrams: NgramTable | None = None  # first of all, this adds to x

    def sizes(self) -> dict[str, int]:
        table = self.ngrams.sizes() if self.ngrams else {}
        return self.mixer.sizes() | self.feed_forward.sizes() | table


@dataclass(frozen=True)
class Spec:
    hidden: int
    vocabulary: int
    context: int
    layers: tuple[Layer, ...]
    norm_epsilon: float
    tied: bool  # the head is the embedding
    zero_centred_norms: bool = False  # a gain is 1 + its weight
    embedding_scale: float = 1
    logit_scale: float = 1
    mtp_layer: Layer | None = None  # of its MTP head, if the checkpoint has kept one
    original_context: int = 0  # for short_rope and query_growth
    per_layer_size: int = 0  # of each layer's own embedding of a token
    logit_cap: float | None = None  # c, in c * tanh(logit / c)
    streams: int = 0  # of the residual, if there are several; see csrc/model/streams.h
    stream_rank: int = 0

    def __post_init__(self) -> None:
        _core.check_spec(self.to_text())

    def _all_layers(self) -> tuple[Layer, ...]:
        """The MTP head's goes first, because C++ gives it the defaults."""
        return (self.mtp_layer, *self.layers) if self.mtp_layer else self.layers

    def _defaults(self) -> dict[str, int]:
        """Each size as the first layer that has it."""
        defaults = dict.fromkeys(_SETTINGS.split(), 0)
        for layer in reversed(self._all_layers()):
            defaults |= {name: size for name, size in layer.sizes().items() if size}
        whole = {"hidden": self.hidden, "vocabulary": self.vocabulary, "context": self.context}
        optional = {
            "original_context": self.original_context,
            "per_layer_size": self.per_layer_size,
            "streams": self.streams,
            "stream_rank": self.stream_rank,
        }
        whole |= {name: size for name, size in optional.items() if size}
        return defaults | whole | {"layers": len(self.layers)}

    def to_text(self) -> str:
        """The native file's `spec` entry."""
        defaults = self._defaults()
        own = {
            f"layers.{index}.{name}": size
            for index, layer in enumerate(self.layers)
            for name, size in layer.sizes().items()
            if size != defaults.get(name, 0)
        }
        return "".join(f"{name}={size}\n" for name, size in (defaults | own).items())

    def constants(self) -> dict[str, tuple[float, ...]]:
        """The native file's vectors that come from no tensor, by name."""
        mixers = (layer.mixer for layer in self._all_layers())
        first = next((m for m in mixers if isinstance(m, Attention) and m.rope), None)
        rope = first.rope_constants() if first else {}
        constants = {"norm_epsilon": (self.norm_epsilon,), **rope}
        if first:
            constants["short_rope_frequencies"] = first.short_rope
        if self.embedding_scale != 1:
            constants["embedding_multiplier"] = (self.embedding_scale,)
        if self.logit_cap is not None:
            constants["logit_cap"] = (self.logit_cap,)
        for index, layer in enumerate(self.layers):
            own = _layer_constants(layer, rope)
            constants |= {f"layers.{index}.{name}": values for name, values in own.items()}
        return {name: values for name, values in constants.items() if values}


def _layer_constants(
    layer: Layer, usual_rope: dict[str, tuple[float, ...]]
) -> dict[str, tuple[float, ...]]:
    constants: dict[str, tuple[float, ...]] = {}
    if layer.residual_scale != 1:
        constants["residual_scale"] = (layer.residual_scale,)
    if layer.activation != SILU:
        constants["activation"] = layer.activation
    if isinstance(mixer := layer.mixer, Attention):
        if mixer.score_scale is not None:
            constants["attention.score_scale"] = (mixer.score_scale,)
        if mixer.query_growth:
            constants["attention.query_growth"] = (mixer.query_growth,)
        if (rope := mixer.rope_constants()) != usual_rope:
            constants |= {f"attention.{name}": values for name, values in rope.items()}
    return constants
