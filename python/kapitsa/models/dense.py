"""The layout that Llama introduced and other families vary."""

from collections.abc import Collection

import numpy as np

from kapitsa._errors import KapitsaError
from kapitsa.models.config import Config
from kapitsa.models.mapping import Expected, ModelMapping, Spec
from kapitsa.models.rope import rope_frequencies

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
FEED_FORWARD = ("gate_proj", "up_proj", "down_proj")


def map_dense(
    config: Config, biased: Collection[str], head_norms: bool = False, head_size: int | None = None
) -> ModelMapping:
    """`biased` names the projections with a bias. `head_size` is the family's default, if any."""
    _refuse_variants(config)
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_size = config.size("head_dim", head_size or hidden // heads)
    spec = Spec(
        layers=config.size("num_hidden_layers"),
        hidden=hidden,
        heads=heads,
        kv_heads=config.size("num_key_value_heads", heads),
        head_size=head_size,
        rotary_size=head_size,
        feed_forward=config.size("intermediate_size"),
        vocabulary=config.size("vocab_size"),
        context=config.size("max_position_embeddings"),
    )
    tensors = {"embedding": Expected("model.embed_tokens.weight", (spec.vocabulary, hidden))}
    layer = _layer_tensors(spec, biased, head_norms)
    for index in range(spec.layers):
        for native, (name, shape) in layer.items():
            tensors[f"layers.{index}.{native}"] = Expected(f"model.layers.{index}.{name}", shape)
    tensors["final_norm"] = Expected("model.norm.weight", (hidden,))
    tensors["head"] = Expected("lm_head.weight", (spec.vocabulary, hidden))
    constants = {
        "norm_epsilon": np.array([config.positive("rms_norm_eps", 1e-6)], np.float32),
        "rope_frequencies": rope_frequencies(config, head_size),
    }
    return ModelMapping(spec, tensors, constants, tied=config.flag("tie_word_embeddings"))


def _layer_tensors(spec: Spec, biased: Collection[str], head_norms: bool) -> dict[str, Expected]:
    hidden, inner = spec.hidden, spec.feed_forward
    queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    modules: dict[str, tuple[str, tuple[int, ...]]] = {
        "mixer_norm": ("input_layernorm", (hidden,)),
        "attention.query": ("self_attn.q_proj", (queries, hidden)),
        "attention.key": ("self_attn.k_proj", (keys, hidden)),
        "attention.value": ("self_attn.v_proj", (keys, hidden)),
        "attention.out": ("self_attn.o_proj", (hidden, queries)),
        "feed_forward_norm": ("post_attention_layernorm", (hidden,)),
        "feed_forward.gate": ("mlp.gate_proj", (inner, hidden)),
        "feed_forward.up": ("mlp.up_proj", (inner, hidden)),
        "feed_forward.down": ("mlp.down_proj", (hidden, inner)),
    }
    if head_norms:
        modules["attention.query_norm"] = ("self_attn.q_norm", (spec.head_size,))
        modules["attention.key_norm"] = ("self_attn.k_norm", (spec.head_size,))
    tensors = {}
    for native, (module, shape) in modules.items():
        tensors[native] = Expected(f"{module}.weight", shape)
        if module.rpartition(".")[2] in biased:
            tensors[f"{native}.bias"] = Expected(f"{module}.bias", shape[:1])
    return tensors


def _refuse_variants(config: Config) -> None:
    """Any of these would load and then give the wrong text."""
    if stored := config.section("quantization_config") or config.section("quantization"):
        raise KapitsaError(
            f"checkpoints that are already quantised ({stored.get('quant_method', 'MLX')}) are not "
            "supported: use the original, with quantize set to q4 or q8"
        )
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise KapitsaError(f"hidden_act {activation!r} is not supported: Kapitsa has silu")
