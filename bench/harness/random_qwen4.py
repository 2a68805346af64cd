"""What a file of random weights has for Qwen4, beyond Qwen3.5's layers."""

from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np

_STREAMS, _RANK, _INDEX_HEADS, _INDEX_SIZE, _HEADS, _TAPS = 4, 320, 4, 256, 16, 4
_TABLE_LAYER, _REPEATED_ROWS = 1, 4096


class _Repeated(np.ndarray[Any, Any]):
    """Copies of one matrix, which NumPy would write a byte at a time."""

    def tofile(self, file: Any, *_: Any, **__: Any) -> None:
        for _copy in self:
            file.write(self[0].tobytes())


def tensors(layers: int, hidden: int, sparse: list[int]) -> Iterator[tuple[str, tuple[int, ...]]]:
    wide = _STREAMS * hidden
    gated = [f"blk.{layer}.hc_{part}" for layer in range(layers) for part in ("attn", "ffn")]
    for at in [*gated, "output_hc"]:
        yield f"{at}_norm.weight", (wide,)
        down, rows = ("down_inject", _RANK + _STREAMS) if at in gated else ("down", _RANK)
        yield f"{at}_{down}.weight", (rows, wide)
        yield f"{at}_up.weight", (wide, _RANK)
    for layer in sparse:
        for part, heads in (("q", _INDEX_HEADS), ("k", 1)):
            yield f"blk.{layer}.indexer.{part}_proj.weight", (heads * _INDEX_SIZE, hidden)
            yield f"blk.{layer}.indexer.{part}_norm.weight", (_INDEX_SIZE,)
    at = f"blk.{_TABLE_LAYER}.ple"
    yield from ((f"{at}_norm_{part}.weight", (wide,)) for part in ("key", "query", "conv"))
    yield f"{at}_key.weight", (wide, hidden)
    yield f"{at}_value.weight", (hidden, hidden)
    yield f"{at}_conv1d.weight", (wide, _TAPS)


def add_table_and_metadata(
    writer: gguf.GGUFWriter, layers: int, hidden: int, sparse: list[int], table_bytes: int
) -> None:
    """The table is Q4_0, and repeats a few thousand random rows."""
    width = hidden // _HEADS
    values = np.random.default_rng(0).normal(size=(_REPEATED_ROWS, width)).astype(np.float32)
    rows = gguf.quantize(values, gguf.GGMLQuantizationType.Q4_0)
    copies = table_bytes // rows.nbytes + 1
    table = np.broadcast_to(rows, (copies, *rows.shape)).view(_Repeated)
    shape, size = (copies * len(rows), rows.shape[1]), copies * len(rows) // _HEADS
    writer.add_tensor("per_layer_token_embd.weight", table, shape, gguf.GGMLQuantizationType.Q4_0)
    for key, value in {
        "hyper_connection.count": _STREAMS,
        "hyper_connection.low_rank": _RANK,
        "attention.indexer.head_count": _INDEX_HEADS,
        "attention.indexer.key_length": _INDEX_SIZE,
        "attention.indexer.top_k": 2048,
        "embedding_length_per_layer_input": width,
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": _HEADS // 2,
        "ple.conv_kernel": _TAPS,
        "ple.eos_token_id": 0,
    }.items():
        writer.add_uint32(f"{writer.arch}.{key}", value)
    ratios = [4 * (layer in sparse) for layer in range(layers)]
    writer.add_array(f"{writer.arch}.attention.compress_ratios", ratios)
    writer.add_array(f"{writer.arch}.ple.layers", [_TABLE_LAYER])
    for key, numbers in {
        "layer_multipliers": [3**27, 5**19, 7**15],
        "head_offsets": [head * size for head in range(_HEADS)],
        "head_vocab_sizes": [size - head for head in range(_HEADS)],
    }.items():
        kinds = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64
        writer.add_key_value(f"{writer.arch}.ple.{key}", numbers, *kinds)
