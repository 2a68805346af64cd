"""Fills in a native file's calibrated matrices. csrc/model/calibration/ does the arithmetic."""

import os
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from kapitsa import _core
from kapitsa._base.errors import notice
from kapitsa._formats.tensors import Bytes, Tensor
from kapitsa._loading.calibration_text import calibration_texts
from kapitsa._loading.precision import CALIBRATED, can_rotate, head_of, spare_bytes, weight_bytes
from kapitsa._models.checkpoint import Checkpoint

_ROUNDING_SHARE = 0.8  # of the time
_BAND_ENDS = (1 / 12, 1 / 2)  # as shares of the layers; the first few are the most sensitive
_TRIAL_MEMORY = 0.8  # a trial holds the model, and some of its matrices again at 6 bits
_TRIAL_START, _TRIAL_END = 4, 20  # tokens from each text
# Errors in these act on the same values as those of their partners, so one trial serves both.
_PARTNERS = {"attention.key": "attention.query", "feed_forward.up": "feed_forward.gate"}


def calibrate(
    writer: _core.NativeWriter,
    checkpoint: Checkpoint,
    types: dict[str, str],
    own_text: str,
    progress: Callable[[float], None],
) -> None:
    """All other tensors must have been written."""

    def original(name: str) -> _core.Original:
        t = checkpoint.tensors[name]
        return _core.Original(name, t.name, t.dtype, t.rows, t.shape[-1], partial(_read, t))

    names = [name for name in checkpoint.tensors if types[name] == CALIBRATED]
    originals, head = list(map(original, names)), head_of(checkpoint)
    own_head = original(head) if can_rotate(checkpoint.tensors[head]) else None
    texts = calibration_texts(checkpoint, own_text)

    threads, isa = _core.usable_cores("/"), os.environ.get("KAPITSA_ISA", "")

    def job(texts: list[list[int]], start: float, end: float) -> _core.CalibrationJob:
        def report(done: float) -> None:
            progress(start + done * (end - start))

        return _core.CalibrationJob(originals, own_head, texts, threads, isa, report)

    _core.round_to_four_bits(writer, job(texts, 0, _ROUNDING_SHARE))
    if weight_bytes(checkpoint, "q4") > _TRIAL_MEMORY * _core.usable_memory("/"):
        notice("no layer gets 6 bits, since choosing those needs the whole model in memory")
        progress(1)
        return
    samples = [text[:_TRIAL_START] + text[_TRIAL_START:][-_TRIAL_END:] for text in texts]
    candidates = _candidates(names, len(checkpoint.spec.layers))
    spare = spare_bytes(checkpoint, types)
    _core.widen_most_sensitive(writer, job(samples, _ROUNDING_SHARE, 1), candidates, spare)


def _read(tensor: Tensor, first: int, count: int) -> Bytes:
    return tensor.read(slice(first, first + count)).values


def _candidates(names: list[str], layers: int) -> list[list[int]]:
    """A trial costs a pass, so matrices are tried together: those of one kind, in a band of
    neighbouring layers."""
    found = defaultdict(list)
    for index, name in enumerate(names):
        _, layer, kind = name.split(".", 2)
        found[_PARTNERS.get(kind, kind), bisect(_BAND_ENDS, int(layer) / layers)].append(index)
    return list(found.values())
