"""A model as data: what each of its layers is. csrc/model/ runs whatever this can describe."""

from dataclasses import dataclass

from kapitsa import _core

_SETTINGS = (
    "layers hidden heads kv_heads head_size rotary_size vocabulary context feed_forward "
    "delta_key_heads delta_value_heads delta_key_size delta_value_size delta_taps tiled_heads "
    "experts experts_used expert_size shared_expert_size renormalize"
)


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    rope: tuple[float, ...]  # radians per position for each pair that turns; empty without RoPE
    score_scale: float | None = None  # by default 1 / sqrt(head_size)
    head_norms: bool = False
    gated: bool = False  # each head of q_proj is a query and then a gate
    bias: bool = False  # on the queries, keys and values
    out_bias: bool = False

    def sizes(self) -> dict[str, int]:
        sizes = {"heads": self.heads, "kv_heads": self.kv_heads, "head_size": self.head_size}
        return sizes | {"rotary_size": 2 * len(self.rope)}


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of its convolution
    tiled_heads: bool = False  # see DeltaShape in csrc/backend/views.h

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.values

    def sizes(self) -> dict[str, int]:
        names = ("key_heads", "value_heads", "key_size", "value_size", "taps")
        sizes = {f"delta_{name}": getattr(self, name) for name in names}
        return sizes | {"tiled_heads": int(self.tiled_heads)}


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

    def sizes(self) -> dict[str, int]:
        sizes = {"experts": self.count, "experts_used": self.used, "expert_size": self.width}
        return sizes | {"shared_expert_size": self.shared_width, "renormalize": +self.renormalize}


@dataclass(frozen=True)
class Layer:
    """x += residual_scale * mixer(norm(x)), and then the same with the feed-forward."""

    mixer: Attention | DeltaNet
    feed_forward: Dense | Experts
    residual_scale: float = 1

    def sizes(self) -> dict[str, int]:
        return self.mixer.sizes() | self.feed_forward.sizes()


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
        return defaults | whole | {"layers": len(self.layers)}

    def to_text(self) -> str:
        """The native file's `spec` entry."""
        defaults = self._defaults()
        own = {
            f"layers.{index}.{name}": size
            for index, layer in enumerate(self.layers)
            for name, size in layer.sizes().items()
            if size != defaults[name]
        }
        return "".join(f"{name}={size}\n" for name, size in (defaults | own).items())

    def constants(self) -> dict[str, tuple[float, ...]]:
        """The native file's vectors that come from no tensor, by name."""
        mixers = (layer.mixer for layer in self._all_layers())
        rope = next((m.rope for m in mixers if isinstance(m, Attention) and m.rope), ())
        constants = {"norm_epsilon": (self.norm_epsilon,), "rope_frequencies": rope}
        if self.embedding_scale != 1:
            constants["embedding_multiplier"] = (self.embedding_scale,)
        for index, layer in enumerate(self.layers):
            if layer.residual_scale != 1:
                constants[f"layers.{index}.residual_scale"] = (layer.residual_scale,)
            if isinstance(mixer := layer.mixer, Attention):
                if mixer.score_scale is not None:
                    constants[f"layers.{index}.attention.score_scale"] = (mixer.score_scale,)
                if mixer.rope != rope:
                    constants[f"layers.{index}.attention.rope_frequencies"] = mixer.rope
        return {name: values for name, values in constants.items() if values}
