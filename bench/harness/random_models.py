"""GGUF files of random 4-bit or ternary weights, in the shapes of Qwen3.5 and Qwen4 models."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValue, GGUFValueType
from numpy.typing import NDArray

from support.bonsai import as_tensor, hadamard_keys
from support.gguf_files import Contents

_Q4_0 = gguf.GGMLQuantizationType.Q4_0
_HEAD, _DELTA_HEAD, _KEY_HEADS, _TAPS, _INTERVAL = 256, 128, 16, 4, 4
# Of Qwen4 alone.
_STREAMS, _RANK, _INDEX_HEADS, _INDEX_SIZE = 4, 320, 4, 256
_TABLE_LAYER, _TABLE_HEADS, _REPEATED_ROWS = 1, 16, 4096


@dataclass(frozen=True)
class Shape:
    name: str
    layers: int
    hidden: int
    heads: int
    value_heads: int
    feed_forward: int  # of each expert, if there are any
    experts: int = 0
    experts_used: int = 0
    kv_heads: int = 2
    vocabulary: int = 248_320
    ternary: bool = False  # as Bonsai: rotated Q2_0, with the delta layer's small gates in floats
    table_bytes: int = 0  # of the n-gram table, for Qwen4

    @property
    def attention_layers(self) -> list[int]:
        return list(range(_INTERVAL - 1, self.layers, _INTERVAL))

    @property
    def channels(self) -> int:
        return (2 * _KEY_HEADS + self.value_heads) * _DELTA_HEAD


DENSE = Shape("Qwen3.5-0.8B", layers=24, hidden=1024, heads=8, value_heads=16, feed_forward=3584)
# The layers of Qwen3.5-35B-A3B, but 12 of its 40, and 64 of its 256 experts.
MOE = Shape(
    "MoE", 12, hidden=2048, heads=16, value_heads=32, feed_forward=512, experts=64, experts_used=8
)
# A tenth of Qwen4-35B-A3B's layers and of its vocabulary, so that the head keeps its share.
QWEN4 = replace(MOE, name="Qwen4", layers=4, experts=256, vocabulary=24_832, table_bytes=4 * 10**9)
# Likewise an eighth of Ternary Bonsai 27B's.
BONSAI = Shape("Bonsai", 8, 5120, 24, 48, 17408, kv_heads=4, vocabulary=31_040, ternary=True)


def _delta_inputs(shape: Shape) -> dict[str, int]:
    """The rows of each projection. llama.cpp's converter joins them in pairs in a dense model."""
    heads, values = shape.value_heads, shape.value_heads * _DELTA_HEAD
    if not shape.experts and not shape.ternary:
        return {"attn_qkv_gate.weight": shape.channels + values, "ssm_beta_alpha.weight": 2 * heads}
    return {
        "attn_qkv.weight": shape.channels,
        "attn_gate.weight": values,
        "ssm_alpha.weight": heads,
        "ssm_beta.weight": heads,
    }


def _qwen4_tensors(shape: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    """What it has beyond Qwen3.5's layers."""
    hidden, wide = shape.hidden, _STREAMS * shape.hidden
    gated = [f"blk.{n}.hc_{part}" for n in range(shape.layers) for part in ("attn", "ffn")]
    for at in [*gated, "output_hc"]:
        yield f"{at}_norm.weight", (wide,)
        down, rows = ("down_inject", _RANK + _STREAMS) if at in gated else ("down", _RANK)
        yield f"{at}_{down}.weight", (rows, wide)
        yield f"{at}_up.weight", (wide, _RANK)
    for layer in shape.attention_layers:
        for part, heads in (("q", _INDEX_HEADS), ("k", 1)):
            yield f"blk.{layer}.indexer.{part}_proj.weight", (heads * _INDEX_SIZE, hidden)
            yield f"blk.{layer}.indexer.{part}_norm.weight", (_INDEX_SIZE,)
    at = f"blk.{_TABLE_LAYER}.ple"
    yield from ((f"{at}_norm_{part}.weight", (wide,)) for part in ("key", "query", "conv"))
    yield f"{at}_key.weight", (wide, hidden)
    yield f"{at}_value.weight", (hidden, hidden)
    yield f"{at}_conv1d.weight", (wide, _TAPS)


def _tensors(shape: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, width, values = shape.hidden, shape.feed_forward, shape.value_heads * _DELTA_HEAD
    yield "token_embd.weight", (shape.vocabulary, hidden)
    if shape.ternary or shape.table_bytes:
        yield "output.weight", (shape.vocabulary, hidden)
    if shape.table_bytes:
        yield from _qwen4_tensors(shape)
    else:
        yield "output_norm.weight", (hidden,)
    for layer in range(shape.layers):
        norms = () if shape.table_bytes else ("attn_norm.weight", "post_attention_norm.weight")
        sizes: dict[str, tuple[int, ...]] = dict.fromkeys(norms, (hidden,))
        if layer not in shape.attention_layers:
            sizes |= {name: (rows, hidden) for name, rows in _delta_inputs(shape).items()}
            sizes |= {
                "ssm_conv1d.weight": (shape.channels, _TAPS),
                "ssm_a": (shape.value_heads,),
                "ssm_dt.bias": (shape.value_heads,),
                "ssm_norm.weight": (_DELTA_HEAD,),
                "ssm_out.weight": (hidden, values),
            }
        else:
            sizes |= {
                "attn_q.weight": (2 * shape.heads * _HEAD, hidden),
                "attn_k.weight": (shape.kv_heads * _HEAD, hidden),
                "attn_v.weight": (shape.kv_heads * _HEAD, hidden),
                "attn_output.weight": (hidden, shape.heads * _HEAD),
                "attn_q_norm.weight": (_HEAD,),
                "attn_k_norm.weight": (_HEAD,),
            }
        stacks = {"_exps": (shape.experts,), "_shexp": ()} if shape.experts else {"": ()}
        for kind, count in stacks.items():
            sizes[f"ffn_gate{kind}.weight"] = (*count, width, hidden)
            sizes[f"ffn_up{kind}.weight"] = (*count, width, hidden)
            sizes[f"ffn_down{kind}.weight"] = (*count, hidden, width)
        if shape.experts:
            sizes["ffn_gate_inp.weight"] = (shape.experts, hidden)
            sizes["ffn_gate_inp_shexp.weight"] = (hidden,)
        yield from ((f"blk.{layer}.{name}", size) for name, size in sizes.items())


def _keys(shape: Shape) -> dict[str, Any]:
    """Without the architecture's name, which precedes them in the file."""
    experts = {
        "expert_count": shape.experts,
        "expert_used_count": shape.experts_used,
        "expert_feed_forward_length": shape.feed_forward,
        "expert_shared_feed_forward_length": shape.feed_forward,
    }
    return {
        "block_count": shape.layers,
        "context_length": 32768 if shape.table_bytes else 4096,
        "embedding_length": shape.hidden,
        "vocab_size": shape.vocabulary,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": _HEAD,
        "attention.value_length": _HEAD,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
        "rope.dimension_count": _HEAD // 4,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": _TAPS,
        "ssm.state_size": _DELTA_HEAD,
        "ssm.group_count": _KEY_HEADS,
        "ssm.time_step_rank": shape.value_heads,
        "ssm.inner_size": shape.value_heads * _DELTA_HEAD,
        "full_attention_interval": _INTERVAL,
        **(experts if shape.experts else {"feed_forward_length": shape.feed_forward}),
    }


def _qwen4_table(shape: Shape) -> NDArray[np.uint8]:
    """It is Q4_0, and repeats a few thousand random rows."""
    values = np.random.default_rng(0).normal(size=(_REPEATED_ROWS, shape.hidden // _TABLE_HEADS))
    rows = gguf.quantize(values.astype(np.float32), _Q4_0)
    return np.tile(rows, (shape.table_bytes // rows.nbytes + 1, 1))


def _qwen4_keys(shape: Shape, table_rows: int) -> dict[str, Any]:
    wide = partial(GGUFValue, type=GGUFValueType.ARRAY, sub_type=GGUFValueType.UINT64)
    size, attends = table_rows // _TABLE_HEADS, shape.attention_layers
    return {
        "hyper_connection.count": _STREAMS,
        "hyper_connection.low_rank": _RANK,
        "attention.indexer.head_count": _INDEX_HEADS,
        "attention.indexer.key_length": _INDEX_SIZE,
        "attention.indexer.top_k": 2048,
        "attention.compress_ratios": [4 * (layer in attends) for layer in range(shape.layers)],
        "embedding_length_per_layer_input": shape.hidden // _TABLE_HEADS,
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": _TABLE_HEADS // 2,
        "ple.conv_kernel": _TAPS,
        "ple.eos_token_id": 0,
        "ple.layers": [_TABLE_LAYER],
        "ple.layer_multipliers": wide([3**27, 5**19, 7**15]),
        "ple.head_offsets": wide([head * size for head in range(_TABLE_HEADS)]),
        "ple.head_vocab_sizes": wide([size - head for head in range(_TABLE_HEADS)]),
    }


def _tensor(name: str, size: tuple[int, ...], ternary: bool, random: np.random.Generator) -> Any:
    """As Contents holds it. Weights have a mean of zero and keep the size of their input, so that
    tokens stay distinct and rows spread over the experts."""
    spread = 1 if name == "token_embd.weight" else size[-1] ** -0.5
    if "_norm" in name:
        return np.ones(size, np.float32), None
    if name.endswith("ssm_a"):
        return -random.uniform(0.01, 1, size).astype(np.float32), None
    if len(size) == 1 or "conv1d" in name or "gate_inp" in name:
        return random.normal(0, spread, size).astype(np.float32), None
    if "indexer" in name or (ternary and name.endswith(("alpha.weight", "beta.weight"))):
        return random.normal(0, spread, size).astype(np.float16), None
    if ternary:
        fours = [byte for byte in range(256) if not byte & byte >> 1 & 0x55]  # with no code of 3
        own, count = np.random.default_rng(list(name.encode())), size[0] * size[1] // 64
        blocks = np.array(fours, np.uint8)[own.integers(0, 81, (count, 18), np.uint8)]
        blocks[:, :2] = np.array([spread / 0.82], np.float16).view(np.uint8)  # the digits' spread
        return as_tensor("Q2_0", blocks, size)
    blocks = random.integers(0, 256, (*size[:-1], size[-1] // 32, 18), np.uint8)
    scales = np.array([-spread / 4.6, spread / 4.6], np.float16)  # the codes spread by 4.6
    blocks[..., :2] = random.choice(scales, (*blocks.shape[:-1], 1)).view(np.uint8)
    return blocks.reshape(*size[:-1], -1), _Q4_0


def file(shape: Shape, folder: Path) -> Path:
    """It is written once."""
    if (path := folder / f"random-{shape.name}.gguf").exists():
        return path
    architecture = "qwen4exp" if shape.table_bytes else "qwen35moe" if shape.experts else "qwen35"
    keys, tensors, random = _keys(shape), {}, np.random.default_rng(0)
    if shape.table_bytes:
        tensors["per_layer_token_embd.weight"] = (table := _qwen4_table(shape)), _Q4_0
        keys |= _qwen4_keys(shape, len(table))
    tensors |= {name: _tensor(name, size, shape.ternary, random) for name, size in _tensors(shape)}
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    if shape.ternary:
        widths = {name: size[-1] for name, size in _tensors(shape) if tensors[name][1]}
        keys |= hadamard_keys([*widths], 1024, sorted({*widths.values()}), grouped=True)
    # llama.cpp takes a single integer only if it is unsigned.
    keys |= {key: GGUFValue(n, GGUFValueType.UINT32) for key, n in keys.items() if type(n) is int}
    contents = Contents(architecture, keys | {"tokenizer.ggml.model": "no_vocab"}, tensors)
    contents.write(unfinished := path.with_suffix(".partial"))
    return unfinished.replace(path)
