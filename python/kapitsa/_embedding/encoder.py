"""An ONNX file at work: from token ids to a vector, or to a score."""

import contextlib
import hashlib
import importlib.util
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kapitsa import _core
from kapitsa._base.errors import KapitsaError, one_line
from kapitsa._base.home import digest
from kapitsa._embedding.inputs import InputReader, Tokens
from kapitsa._embedding.source import EncoderSource

Floats = NDArray[np.float32]

_TOKENS_PER_PASS = 1024  # with padding: enough to fill the cores, and soon over for those who wait
_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_POOLED = "sentence_embedding"  # the output of a file that holds all of its model's modules


def _open_session(path: Path, threads: int) -> Any:
    if not all(map(importlib.util.find_spec, ("onnxruntime", "orjson"))):
        raise KapitsaError("embedding and reranking need ONNX Runtime: install kapitsa[embed]")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.force_spinning_stop", "1")  # when a pass ends
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors have no common class
        raise KapitsaError(f"ONNX Runtime cannot load {path}: {one_line(error)}") from None


def unit(vectors: Floats) -> Floats:
    lengths = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return np.asarray(vectors / lengths, np.float32)


def passes(inputs: Sequence[Tokens]) -> Iterator[list[int]]:
    """Their indices, grouped by length so that little is padding."""
    order = sorted(range(len(inputs)), key=lambda index: -inputs[index].shape[1])
    start = 0
    while start < len(order):
        count = max(1, _TOKENS_PER_PASS // max(1, inputs[order[start]].shape[1]))
        yield order[start : start + count]
        start += count


class Encoder:
    """Any thread may use it."""

    def __init__(self, source: EncoderSource, threads: int | None = None) -> None:
        self.source, self.task, self.context = source, source.task, source.length
        self.turns: AbstractContextManager[None] = contextlib.nullcontext()
        self._files = sorted(source.onnx.parent.glob(f"{source.onnx.name}*"))  # with its weights
        self.weight_bytes = sum(file.stat().st_size for file in self._files)
        self.reader = InputReader(source)
        self._session = _open_session(source.onnx, threads or _core.usable_cores("/"))
        self._inputs = [item.name for item in self._session.get_inputs()]
        outputs = [item.name for item in self._session.get_outputs()]
        self._output = _POOLED if _POOLED in outputs else outputs[0]
        self.width = self._checked_width()

    def _checked_width(self) -> int:
        source, reranks = self.source, self.task == "rerank"
        if unknown := [name for name in self._inputs if name not in _INPUTS]:
            raise KapitsaError(f"{source.onnx} is no encoder: it has the input {unknown[0]}")
        if source.unsupported and self._output != _POOLED:
            raise KapitsaError(f"{source.onnx} needs {source.unsupported}, which Kapitsa lacks")
        if not reranks and self._output == "logits":
            raise KapitsaError(f"{source.onnx} gives logits: export it for feature-extraction")
        try:
            width = self.run(self.reader.read([("a", "b")[: 1 + reranks]], None)).shape[1]
        except Exception as error:
            raise KapitsaError(
                f"ONNX Runtime cannot run {source.onnx}: {one_line(error)}"
            ) from None
        if reranks and width != 1:
            raise KapitsaError(f"{source.onnx} is no reranker: it has {width} classes, not 1")
        return int(width)

    def run(self, inputs: Sequence[Tokens]) -> Floats:
        """One pass. A row is an input's vector, or its logit."""
        lengths = np.array([tokens.shape[1] for tokens in inputs])
        ids, segments, positions = padded = np.zeros((3, len(inputs), lengths.max()), np.int64)
        for row, tokens in enumerate(inputs):
            padded[:2, row, : tokens.shape[1]] = tokens
        positions[:] = np.arange(ids.shape[1])
        mask = (positions < lengths[:, None]).astype(np.int64)
        known = dict(zip(_INPUTS, (ids, mask, segments, positions), strict=True))
        with self.turns:
            (found,) = self._session.run([self._output], {n: known[n] for n in self._inputs})
        rows = np.asarray(found, np.float32)
        if rows.ndim == 3:
            rows = np.stack([self._pooled(row[:n]) for row, n in zip(rows, lengths, strict=True)])
        if not np.isfinite(rows).all():
            raise FloatingPointError("the model gave a number that is not finite")
        return unit(rows) if self.task == "embed" and self.source.normalize else rows

    def _pooled(self, states: Floats) -> Any:
        if self.source.pooling in ("cls", "last"):
            return states[0 if self.source.pooling == "cls" else -1]
        return states.max(axis=0) if self.source.pooling == "max" else states.mean(axis=0)

    def digest(self) -> str:
        """Of its contents, so a copy is the same model."""
        sums = []
        for path in (*self._files, self.source.tokenizer):
            with path.open("rb") as file:
                sums.append(hashlib.file_digest(file, "sha256").hexdigest())
        return digest(sums, repr(replace(self.source, onnx=Path(), tokenizer=Path())))

    def close(self) -> None:
        """A pass in progress keeps the weights until it ends."""
        self._session = None
