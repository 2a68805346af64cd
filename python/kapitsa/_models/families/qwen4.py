"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5's layers on several residual streams, with sparse
attention and an n-gram table."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config
from kapitsa._formats.weights import Weights
from kapitsa._models import common
from kapitsa._models.families import qwen3_5
from kapitsa._models.family import Family
from kapitsa._models.spec import Attention, DeltaNet, Indexer, Layer, NgramTable, Spec

_LINEAR = "linear_attention"
_SPARSE = ("indexed_attention", "qwen_sparse_attention")  # besides full_attention


def _dense(config: Config) -> Spec:
    text = _text_config(config)
    return _on_streams(text, qwen3_5.dense(text))


def _moe(config: Config) -> Spec:
    text = _text_config(config)
    return _on_streams(text, qwen3_5.moe(text, text.flag("norm_topk_prob", True)))


def _text_config(config: Config) -> Config:
    text = common.text_config(config)
    text = text.merged({"text_config": {}})
    if "layer_types" not in text:
        return text
    count = len(common.layer_indices(text))
    kinds = text.layer_types(count, _LINEAR, "full_attention", *_SPARSE)
    return text.merged({"layer_types": [k if k == _LINEAR else "full_attention" for k in kinds]})


def _on_streams(config: Config, spec: Spec) -> Spec:
    gate = checks.choice(
        "output_gate_type", config.get("output_gate_type", "silu"), ("silu", "sigmoid")
    )
    indexer = _indexer(config)
    with_table = checks.integers("ple_layer_ids", config.get("ple_layer_ids", []))  # from 1
    if not all(1 <= number <= len(spec.layers) for number in with_table):
        raise KapitsaError(f"ple_layer_ids must be from 1 to {len(spec.layers)}, not {with_table}")

    def adapted(number: int, layer: Layer) -> Layer:
        mixer = layer.mixer
        if isinstance(mixer, DeltaNet):
            mixer = replace(mixer, sigmoid_gate=gate == "sigmoid")
        elif isinstance(mixer, Attention):
            mixer = replace(mixer, indexer=indexer)
        earlier = len({each for each in with_table if each < number})
        table = _table(config, earlier, spec.vocabulary) if number in with_table else None
        return replace(layer, mixer=mixer, ngrams=table)

    return replace(
        spec,
        layers=tuple(adapted(*item) for item in enumerate(spec.layers, 1)),
        mtp_layer=spec.mtp_layer and adapted(0, spec.mtp_layer),
        streams=config.size("hc_count", 4),
        stream_rank=config.size("hc_lowrank", 320),
    )


def _indexer(config: Config) -> Indexer:
    config.size("indexer_kv_heads", 1, range(1, 2))
    budget, group_size = config.size("indexer_budget"), config.size("indexer_compress_ratio")
    if budget % group_size:
        raise KapitsaError(f"indexer_budget, {budget}, is no multiple of {group_size}")
    heads, size = config.size("indexer_n_heads"), config.size("indexer_head_dim")
    return Indexer(heads, size, group_size, budget // group_size)


def _table(config: Config, number: int, vocabulary: int) -> NgramTable:
    size, heads = config.size("ngram_size", 3, range(2, 9)), config.size("heads_per_ngram", 8)
    width = config.size("ple_embed_dim", config.size("hidden_size")) // ((size - 1) * heads)
    ends = config.get("eos_token_id")
    end = checks.integer("eos_token_id", ends[0] if isinstance(ends, list) and ends else ends)
    taps = config.size("ple_conv_kernel_size", 4)
    return replace(
        NgramTable(size, heads, width, taps, end, config.get("ple_constants", ())),
        seed=checks.integer("seed", config.get("seed", 1234)),
        number=number,
        least_rows=config.size("ngram_vocab_size_base", 20_000_000, range(2, 2**31)),
        vocabulary=vocabulary,
    )


def _adjust(spec: Spec, weights: Weights) -> Spec:
    """MLX has two layouts. The one that adds the 1 to the norms also joins Inject's rows to Down's.
    Both move the convolutions' axes, so those do not tell as they do in Qwen3.5."""
    joined = not weights.peek("model.layers.0.attn_hyper_connection.block_inject_weight.weight")
    return replace(spec, zero_centred_norms=False) if joined else spec


def _gguf_config(metadata: Config, tensors: Mapping[str, object]) -> dict[str, Any]:
    def numbers(key: str) -> tuple[int, ...]:
        items = checks.items(key, metadata.get(key))
        return tuple(checks.integer(f"each of {key}", item, range(2**63)) for item in items)

    if len(ratios := set(numbers("attention.compress_ratios")) - {0}) != 1:
        raise KapitsaError(
            f"attention.compress_ratios in {metadata.source} must give all sparse layers "
            "one ratio above 0: use another conversion, or the original"
        )
    config = qwen3_5.gguf_config(metadata, tensors) | {
        "indexer_compress_ratio": ratios.pop(),
        "output_gate_type": "sigmoid",  # the file does not say, and llama.cpp always takes this
    }
    if "ple.layers" not in metadata:
        return config
    if len(layers := numbers("ple.layers")) != 1:
        raise KapitsaError(f"ple.layers in {metadata.source} must name one layer")
    lists = ("layer_multipliers", "head_vocab_sizes", "head_offsets")
    constants = tuple(numbers(f"ple.{key}") for key in lists)
    return config | {
        "ple_layer_ids": [layers[0] + 1],
        "ple_constants": constants,
        "ple_embed_dim": metadata.size("embedding_length_per_layer_input") * len(constants[1]),
    }


_GATES = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
    "down_inject": "input_mix_weight_down",
}
_GATED = {
    "hc_attn": "attn_hyper_connection",
    "hc_ffn": "mlp_hyper_connection",
    "output_hc": "model.hyper_connection_mixer",
}
_QWEN3_5 = qwen3_5.gguf("qwen4exp")
_GGUF = replace(
    _QWEN3_5,
    keys={
        **_QWEN3_5.keys,
        "hyper_connection.count": "hc_count",
        "hyper_connection.low_rank": "hc_lowrank",
        "attention.indexer.head_count": "indexer_n_heads",
        "attention.indexer.key_length": "indexer_head_dim",
        "attention.indexer.top_k": "indexer_budget",
        "ple.ngram_size": "ngram_size",
        "ple.heads_per_ngram": "heads_per_ngram",
        "ple.conv_kernel": "ple_conv_kernel_size",
        "ple.eos_token_id": "eos_token_id",
    },
    names={
        **_QWEN3_5.names,
        **{f"{a}_{b}": f"{x}.{y}" for a, x in _GATED.items() for b, y in _GATES.items()},
        **{f"indexer.{x}_norm.weight": f"self_attn.indexer.{x}_layernorm.weight" for x in "qk"},
        "indexer": "self_attn.indexer",
        **{f"ple_{x}": f"ple.{x}_proj" for x in ("key", "value")},
        **{f"ple_{x}": f"ple.{x}" for x in ("norm_key", "norm_query", "norm_conv", "conv1d")},
        "per_layer_token_embd": "model.ngram_embedding",
    },
    config=_gguf_config,
)
FAMILIES = [
    Family("qwen4", "Qwen4", _dense, None, adjust=_adjust, text=qwen3_5.TEXT),
    Family("qwen4_moe", "Qwen4Moe", _moe, None, adjust=_adjust, text=qwen3_5.TEXT),
    Family("qwen4_exp", "Qwen4Exp", _moe, _GGUF, adjust=_adjust, text=qwen3_5.TEXT),
]
