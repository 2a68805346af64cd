"""Gemma 3 and Gemma 4: a norm after each branch too, and sliding layers with their own RoPE."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config
from kapitsa._formats.conventions import Conventions
from kapitsa._formats.gguf.metadata import OwnMetadata
from kapitsa._models import common
from kapitsa._models.family import Family, Gguf
from kapitsa._models.spec import (
    GELU_TANH,
    Attention,
    Dense,
    DenseAndExperts,
    Experts,
    Layer,
    Spec,
)

# Published configs leave out what transformers has by default.
_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "hidden_activation": "gelu_pytorch_tanh",
}
_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
_SMALL_CONTEXT, _SCALED_DEPTHS = 32768, (34, 48, 62)  # of Gemma 3: up to the 1B, and from the 4B


def _gemma3(config: Config) -> Spec:
    config = _text_config(config, vocab_size=262208, sliding_window=4096)
    scale = config.positive("query_pre_attn_scalar", 256) ** -0.5
    dense = Dense(config.size("intermediate_size"))
    layers = [
        Layer(replace(_attention(config, window), score_scale=scale), dense)
        for window in common.windows(config, config.size("sliding_window_pattern", 6))
    ]
    return replace(_decoder(config, layers), zero_centred_norms=not config.flag("shifted_norms"))


def _gemma4(config: Config, **defaults: int) -> Spec:
    config = _text_config(config, vocab_size=262144, **defaults)
    config = config.with_defaults({"rope_parameters": {"full_attention": _FULL_ROPE}})
    windows = [*common.windows(config, full_every=6)[:-1], 0]
    unshared = len(windows) - config.size("num_kv_shared_layers", 0, range(len(windows)))
    owners = {window: index for index, window in enumerate(windows[:unshared])}
    if owners.keys() != set(windows):
        raise KapitsaError("num_kv_shared_layers leaves a type of layer with no keys to share")

    def layer(index: int, window: int) -> Layer:
        own, shared = config.merged(_own_sizes(config, index, window)), index >= unshared
        attention = replace(
            _attention(own, window),
            score_scale=1,
            value_norm=True,
            keys_as_values=not window and own.flag("attention_k_eq_v"),
            kv_source=owners[window] if shared else None,
        )
        doubled = shared and own.flag("use_double_wide_mlp")
        dense = Dense(own.size("intermediate_size") * (1 + doubled))
        if not own.flag("enable_moe_block"):
            return Layer(attention, dense, scaled_output=True)
        count, used, width = map(
            own.size, ("num_experts", "top_k_experts", "moe_intermediate_size")
        )
        both = DenseAndExperts(dense, Experts(count, used, width, renormalize=True))
        return Layer(attention, both, scaled_output=True)

    spec = _decoder(config, (layer(*item) for item in enumerate(windows)))
    return replace(spec, per_layer_size=config.size("hidden_size_per_layer_input", 0, range(2**31)))


def _own_sizes(config: Config, index: int, window: int) -> dict[str, Any]:
    if "per_layer_config" in config:
        listed = config.section("per_layer_config")
        each = Config({key.lstrip("0") or "0": own for key, own in listed.items()}, config.source)
        return each.section(str(index))
    if window:
        return {}
    heads = config.values.get("num_global_key_value_heads")
    return {
        "head_dim": config.get("global_head_dim", 512),
        "num_key_value_heads": heads if config.flag("attention_k_eq_v") else None,
    }


def _text_config(config: Config, **defaults: int) -> Config:
    config = common.text_config(config, tied=True).with_defaults(_DEFAULTS | defaults)
    if (activation := config.get("hidden_activation")) != "gelu_pytorch_tanh":
        raise KapitsaError(f"hidden_activation {activation!r} is not supported for this family")
    if config.get("use_bidirectional_attention", False) not in (False, "vision"):
        config.refuse("use_bidirectional_attention")
    config.refuse("attn_logit_softcapping")
    return config


def _attention(config: Config, window: int) -> Attention:
    return replace(common.attention_by_type(config, window), head_norms=True)


def _decoder(config: Config, layers: Iterable[Layer]) -> Spec:
    plain = config.merged({"rope_parameters": {}, "rope_scaling": {}, "hidden_act": "silu"})
    spec = common.decoder(
        plain, (replace(layer, activation=GELU_TANH, post_norms=True) for layer in layers)
    )
    capped = config.values.get("final_logit_softcapping")
    cap = config.positive("final_logit_softcapping") if capped else None
    return replace(spec, embedding_scale=spec.hidden**0.5, logit_cap=cap)


def _layer_types(metadata: Config) -> dict[str, Any]:
    """The pattern is true for each sliding layer, or is the period of the full ones."""
    key = "attention.sliding_window_pattern"
    if not metadata.values.get("attention.sliding_window"):
        return {"sliding_window_pattern": 1}
    if isinstance(metadata.get(key, 6), int):
        return {"sliding_window_pattern": metadata.get(key, 6)}
    sliding = metadata.flags(key, metadata.size("block_count"))
    return {"layer_types": [f"{'sliding' if slides else 'full'}_attention" for slides in sliding]}


def _gemma3_gguf(metadata: Config, _: Mapping[str, object]) -> dict[str, Any]:
    """The file does not have the scalar. Only in the 27B is it not the head's size."""
    scalar = metadata.size("attention.key_length")
    if metadata.size("block_count") == 62:
        scalar = metadata.size("embedding_length") // metadata.size("attention.head_count")
    return _layer_types(metadata) | {"query_pre_attn_scalar": scalar, "shifted_norms": True}


def _mend_gemma3(metadata: Config) -> dict[str, Any]:
    """Ollama's files leave out the RoPE factor that all sizes from the 4B up have, name the bases
    otherwise, and give the 1B a cap on its logits that it does not have."""
    own = OwnMetadata(metadata, "gemma3")
    mended = _without_first_space(metadata)
    long = own.size("context_length") > _SMALL_CONTEXT or "mm.tokens_per_image" in own
    scaled = own.size("block_count") in _SCALED_DEPTHS or (long and "rope.freq_base" not in own)
    if scaled and not own.values.keys() & {"rope.scaling.type", "rope.scaling.factor"}:
        mended["gemma3.rope.scaling.factor"] = 8.0
    if "rope.local.freq_base" in own and own.values.get("final_logit_softcapping") == 30:
        mended["gemma3.final_logit_softcapping"] = 0
    return mended


def _without_first_space(metadata: Config) -> dict[str, Any]:
    key = "tokenizer.ggml.add_space_prefix"
    return {key: metadata.get(key, False)}


def _gemma4_rope(tensors: Mapping[str, object]) -> dict[str, Any]:
    """A table of divisors stops most pairs of a full layer. A file without one means the usual."""
    return {} if "rope_freqs.weight" in tensors else {"full_attention": _FULL_ROPE}


def _gemma4_gguf(metadata: Config, tensors: Mapping[str, object]) -> dict[str, Any]:
    layers = metadata.size("block_count")

    def each_layer(key: str) -> list[Any]:
        value = metadata.get(key)
        values = [value] * layers if isinstance(value, int) else checks.items(key, value)
        if len(values) != layers:
            raise KapitsaError(f"{key} in {metadata.source} does not list {layers} layers")
        return values

    sliding = metadata.flags("attention.sliding_window_pattern", layers)
    sizes = zip(
        sliding,
        each_layer("attention.head_count_kv"),
        each_layer("feed_forward_length"),
        strict=True,
    )
    return _layer_types(metadata) | {
        "rope_parameters": _gemma4_rope(tensors),
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in tensors,
        "per_layer_config": {
            str(index): {
                "head_dim": metadata.size("attention.key_length" + "_swa" * slides),
                "num_key_value_heads": heads,
                "intermediate_size": width,
                "attention_k_eq_v": f"blk.{index}.attn_v.weight" not in tensors,
            }
            for index, (slides, heads, width) in enumerate(sizes)
        },
    }


_GGUF_KEYS = {
    "attention.sliding_window": "sliding_window",
    "rope.freq_base_swa": "rope_local_base_freq",
    "rope.local.freq_base": "rope_local_base_freq",  # Ollama's
    "rope.global.freq_base": "rope_theta",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_used_count": "top_k_experts",
}
_GGUF_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_NAMES = {
    ".experts.switch_glu.": ".mlp.switch_mlp.",  # MLX
    ".experts.": ".mlp.experts.",
    ".router.proj.": ".mlp.gate.",
}
_text = partial(
    Conventions, start_token="<bos>", sampling={"temperature": 1.0, "top_k": 64, "top_p": 0.95}
)
_TEXT_3 = _text(
    ("<eos>", "<end_of_turn>"),
    ("<pad>", "<start_of_turn>", "<start_of_image>", "<end_of_image>", "<image_soft_token>"),
)
_PAIRED = ("turn", "tool", "tool_call", "tool_response", "channel", "image", "audio")
_TEXT_4 = _text(
    ("<eos>", "<turn|>", "<|tool_response>"),
    (
        *("<pad>", "<mask>", "<|think|>", '<|"|>', "<|image|>", "<|audio|>", "<|video|>"),
        *(tag for name in _PAIRED for tag in (f"<|{name}>", f"<{name}|>")),
    ),
)
_gguf = partial(Gguf, keys=_GGUF_KEYS, names=_GGUF_NAMES)
FAMILIES = [
    Family(
        "gemma3",
        "Gemma3",
        _gemma3,
        _gguf("gemma3", config=_gemma3_gguf, mend=_mend_gemma3),
        text=_TEXT_3,
    ),
    Family(
        "gemma4",
        "Gemma4",
        partial(_gemma4, sliding_window=512, hidden_size_per_layer_input=256),
        _gguf("gemma4", config=_gemma4_gguf, mend=_without_first_space),
        _NAMES,
        text=_TEXT_4,
    ),
    Family(
        "gemma4_unified", "Gemma4Unified", partial(_gemma4, sliding_window=1024), None, text=_TEXT_4
    ),
]
