"""Finds where two runs part, and tells a near-tie from a fault."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]

# Backends round differently, and a rounding that tips an 8-bit activation is magnified. That adds
# about as much noise as rounding the activations does in the first place, which is well under this.
BACKEND_KL = 0.02


@dataclass(frozen=True)
class Finding:
    verdict: Literal["same", "close", "near-tie", "FAULT", "measured", "skipped"]
    detail: str


def log_softmax(logits: Logits) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def mean_kl(reference: Logits, other: Logits) -> float:
    rows = (map(log_softmax, pair) for pair in zip(reference, other, strict=True))
    return float(np.mean([(np.exp(p) * (p - q)).sum() for p, q in rows]))


def _margin(row: Logits) -> str:
    second, first = np.sort(row)[-2:]
    return f"top-two margin {first - second:.3g}"


def compare_tokens(plain: Sequence[int], other: Sequence[int], logits: Logits) -> Finding:
    """On one backend even a near-tie must fall the same way. `logits` gave the plain tokens."""
    for at, (expected, actual) in enumerate(zip(plain, other, strict=False)):
        if expected != actual:
            return Finding(
                "FAULT", f"token {at} is {actual}, not {expected}; {_margin(logits[at])}"
            )
    if len(plain) != len(other):
        return Finding("FAULT", f"{len(other)} tokens, not {len(plain)}")
    return Finding("same", f"{len(plain)} tokens")


def compare_logits(plain: Logits, other: Logits, exact: bool) -> Finding:
    """Row n holds the logits for token n of the reply."""
    differing = np.flatnonzero((plain.view(np.uint32) != other.view(np.uint32)).any(-1))
    if differing.size == 0:
        return Finding("same", f"{len(plain)} rows of logits, bit for bit")

    gaps = np.abs(plain - other).max(-1)
    first, kl = differing[0], mean_kl(plain, other)
    detail = (
        f"logits first differ at token {first}, by {gaps[first]:.3g} ({_margin(plain[first])}); "
        f"mean KL {kl:.2g}"
    )
    flipped = np.flatnonzero(plain.argmax(-1) != other.argmax(-1))
    if flipped.size:
        at = flipped[0]
        detail += (
            f"; token {at} would be {other[at].argmax()}, not {plain[at].argmax()} "
            f"({_margin(plain[at])}, logits differ by {gaps[at]:.3g})"
        )
    if exact or not kl <= BACKEND_KL:
        return Finding("FAULT", detail)
    return Finding("near-tie" if flipped.size else "close", detail)
