"""GGUF files of random 4-bit or ternary weights, in the shapes of Qwen3.5 and Qwen4 models."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import gguf
import numpy as np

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


def _add_metadata(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_block_count(shape.layers)
    writer.add_context_length(32768 if shape.table_bytes else 4096)
    writer.add_embedding_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(_HEAD)
    writer.add_value_length(_HEAD)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e7)
    writer.add_rope_dimension_count(_HEAD // 4)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(_TAPS)
    writer.add_ssm_state_size(_DELTA_HEAD)
    writer.add_ssm_group_count(_KEY_HEADS)
    writer.add_ssm_time_step_rank(shape.value_heads)
    writer.add_ssm_inner_size(shape.value_heads * _DELTA_HEAD)
    writer.add_uint32(f"{writer.arch}.full_attention_interval", _INTERVAL)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.experts_used)
        writer.add_expert_feed_forward_length(shape.feed_forward)
        writer.add_expert_shared_feed_forward_length(shape.feed_forward)
    else:
        writer.add_feed_forward_length(shape.feed_forward)
    writer.add_vocab_size(shape.vocabulary)


class _Repeated(np.ndarray[Any, Any]):
    """Copies of one matrix, which NumPy would write a byte at a time."""

    def tofile(self, file: Any, *_: Any, **__: Any) -> None:
        for _copy in self:
            file.write(self[0].tobytes())


def _add_qwen4_table_and_metadata(writer: gguf.GGUFWriter, shape: Shape) -> None:
    """The table is Q4_0, and repeats a few thousand random rows."""
    width = shape.hidden // _TABLE_HEADS
    values = np.random.default_rng(0).normal(size=(_REPEATED_ROWS, width)).astype(np.float32)
    rows = gguf.quantize(values, gguf.GGMLQuantizationType.Q4_0)
    copies = shape.table_bytes // rows.nbytes + 1
    table = np.broadcast_to(rows, (copies, *rows.shape)).view(_Repeated)
    whole, size = (copies * len(rows), rows.shape[1]), copies * len(rows) // _TABLE_HEADS
    writer.add_tensor("per_layer_token_embd.weight", table, whole, gguf.GGMLQuantizationType.Q4_0)
    for key, value in {
        "hyper_connection.count": _STREAMS,
        "hyper_connection.low_rank": _RANK,
        "attention.indexer.head_count": _INDEX_HEADS,
        "attention.indexer.key_length": _INDEX_SIZE,
        "attention.indexer.top_k": 2048,
        "embedding_length_per_layer_input": width,
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": _TABLE_HEADS // 2,
        "ple.conv_kernel": _TAPS,
        "ple.eos_token_id": 0,
    }.items():
        writer.add_uint32(f"{writer.arch}.{key}", value)
    ratios = [4 * (layer in shape.attention_layers) for layer in range(shape.layers)]
    writer.add_array(f"{writer.arch}.attention.compress_ratios", ratios)
    writer.add_array(f"{writer.arch}.ple.layers", [_TABLE_LAYER])
    for key, numbers in {
        "layer_multipliers": [3**27, 5**19, 7**15],
        "head_offsets": [head * size for head in range(_TABLE_HEADS)],
        "head_vocab_sizes": [size - head for head in range(_TABLE_HEADS)],
    }.items():
        kinds = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64
        writer.add_key_value(f"{writer.arch}.ple.{key}", numbers, *kinds)


def _add_ternary(writer: gguf.GGUFWriter, name: str, size: tuple[int, ...], scale: float) -> None:
    fours = [byte for byte in range(256) if not byte & byte >> 1 & 0x55]  # with no code of 3
    count = size[0] * size[1] // 64
    picks = np.random.default_rng(list(name.encode())).integers(0, 81, (count, 18), np.uint8)
    blocks = np.array(fours, np.uint8)[picks]
    blocks[:, :2] = np.array([scale / 0.82], np.float16).view(np.uint8)  # digits spread by 0.82
    # The gguf package lacks the type, but takes any number and shape for an array of int8.
    writer.add_tensor(name, blocks.view(np.int8), size, cast(gguf.GGMLQuantizationType, 42))


def _add_rotations(writer: gguf.GGUFWriter, widths: dict[str, int]) -> None:
    distinct = sorted({*widths.values()})
    for key, value in {
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": distinct,
        "sign_values": np.random.default_rng(0).choice([-1, 1], sum(distinct)).tolist(),
        "weight_names": [name for name in widths if name != "token_embd.weight"],
        "inverse_weight_names": ["token_embd.weight"],
        "gdn_v_grouped": True,
    }.items():
        writer.add_key_value(f"prism.hadamard.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.add_uint32("prism.hadamard.version", 1)
    writer.add_uint32("prism.hadamard.block_size", 1024)


def file(shape: Shape, folder: Path) -> Path:
    """It is written once. Weights have a mean of zero and keep the size of their input, so that
    tokens stay distinct and rows spread over the experts."""
    if (path := folder / f"random-{shape.name}.gguf").exists():
        return path
    random = np.random.default_rng(0)
    partial = path.with_suffix(".partial")
    architecture = "qwen4exp" if shape.table_bytes else "qwen35moe" if shape.experts else "qwen35"
    writer = gguf.GGUFWriter(partial, architecture)
    if shape.table_bytes:
        _add_qwen4_table_and_metadata(writer, shape)
    _add_metadata(writer, shape)
    writer.add_tokenizer_model("no_vocab")
    rotated = {}
    for name, size in _tensors(shape):
        spread = size[-1] ** -0.5
        if "_norm" in name:
            writer.add_tensor(name, np.ones(size, np.float32))
        elif name.endswith("ssm_a"):
            writer.add_tensor(name, -random.uniform(0.01, 1, size).astype(np.float32))
        elif len(size) == 1 or "conv1d" in name or "gate_inp" in name:
            writer.add_tensor(name, random.normal(0, spread, size).astype(np.float32))
        elif "indexer" in name or (
            shape.ternary and name.endswith(("alpha.weight", "beta.weight"))
        ):
            writer.add_tensor(name, random.normal(0, spread, size).astype(np.float16))
        elif shape.ternary:
            _add_ternary(writer, name, size, 1 if name == "token_embd.weight" else spread)
            rotated[name] = size[-1]
        else:
            blocks = random.integers(0, 256, (*size[:-1], size[-1] // 32, 18), np.uint8)
            scale = (1 if name == "token_embd.weight" else spread) / 4.6  # codes spread by 4.6
            scales = random.choice(np.array([-scale, scale], np.float16), (*blocks.shape[:-1], 1))
            blocks[..., :2] = scales.view(np.uint8)
            data = blocks.reshape(*size[:-1], -1)
            writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    if rotated:
        _add_rotations(writer, rotated)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return partial.replace(path)
