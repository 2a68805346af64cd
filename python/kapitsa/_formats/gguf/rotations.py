"""The metadata under prism.hadamard, which says which of a GGUF file's matrices are rotated."""

import re
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config
from kapitsa._formats.rotation import check_width, rotation_of, with_rotation
from kapitsa._formats.tensors import Rotation, Tensor

_PREFIX = "prism.hadamard."
_FIXED = {"transform": "normalized-sylvester-walsh-hadamard", "axis": "input-last-dimension"}
_LISTS = {
    "weight_names": re.compile(r"(output|blk\.\d+\..+)\.weight"),
    "inverse_weight_names": re.compile(r"token_embd\.weight"),
}
_OTHERS = ("version", "block_size", "sign_mode", "sign_widths", "sign_values")
_KNOWN = {_PREFIX + key for key in (*_FIXED, *_LISTS, *_OTHERS, "tied_output", "gdn_v_grouped")}


class Rotated(NamedTuple):
    metadata: Config  # without the keys that were read
    tensors: dict[str, Tensor]
    grouped: frozenset[str]  # the delta layers' outputs that keep safetensors' order of value heads


def read_rotations(metadata: Config, stored: dict[str, Tensor]) -> Rotated:
    if f"{_PREFIX}version" not in metadata:
        return Rotated(metadata, stored, frozenset())
    version = metadata.size(f"{_PREFIX}version", allowed=range(1, 3))
    if f"{_PREFIX}block_size" not in metadata:
        raise KapitsaError(f"{metadata.source} has {_PREFIX}version, but no {_PREFIX}block_size")
    for key, value in _FIXED.items():
        checks.choice(f"{_PREFIX}{key} in {metadata.source}", metadata.get(_PREFIX + key), (value,))
    names = _rotated_names(metadata, stored)
    tied = "token_embd.weight" in names and "output.weight" not in stored
    if (metadata.flag(f"{_PREFIX}tied_output"), version == 2) != (tied, tied):
        raise KapitsaError(
            f"{metadata.source} must have {_PREFIX}tied_output and {_PREFIX}version 2 if, and only "
            "if, its rotated embedding serves as its head"
        )

    rotation, tensors = _rotations(metadata), dict(stored)
    for name in names:
        tensors[name] = with_rotation(stored[name], rotation(stored[name].shape[-1]))
        check_width(tensors[name])
    grouped = metadata.flag(f"{_PREFIX}gdn_v_grouped")
    rest = {key: value for key, value in metadata.values.items() if key not in _KNOWN}
    outputs = frozenset(name for name in names if grouped and ".ssm_out." in name)
    return Rotated(Config(rest, metadata.source), tensors, outputs)


def _rotated_names(metadata: Config, stored: dict[str, Tensor]) -> list[str]:
    """Looking up a row and then undoing its rotation is the transpose of a rotated product, so an
    embedding needs nothing of its own."""
    names = []
    for key, allowed in _LISTS.items():
        optional = key.startswith("inverse") and _PREFIX + key not in metadata
        for name in [] if optional else metadata.texts(_PREFIX + key):
            if name not in stored or not allowed.fullmatch(name):
                raise KapitsaError(
                    f"{_PREFIX}{key} in {metadata.source} lists {name[:80]!r}, which is missing or "
                    "cannot be rotated in that way"
                )
            names.append(name)
    return list(dict.fromkeys(names))


def _rotations(metadata: Config) -> Callable[[int], Rotation]:
    """For each width of input."""
    source, block = metadata.source, metadata.size(f"{_PREFIX}block_size")
    key = f"{_PREFIX}sign_mode"
    mode = checks.choice(f"{key} in {source}", metadata.get(key), ("identity", "explicit"))
    signs = _signs(metadata) if mode == "explicit" else None

    @cache
    def rotation(width: int) -> Rotation:
        if signs is not None and width not in signs:
            raise KapitsaError(f"{_PREFIX}sign_widths in {source} lacks {width}")
        own = np.ones(width) if signs is None else np.array(signs[width])
        return rotation_of(
            f"under prism.hadamard, a matrix of {width} columns in {source}", own, block
        )

    return rotation


def _signs(metadata: Config) -> dict[int, list[int]]:
    widths, values = (
        checks.integers(f"{key} in {metadata.source}", metadata.get(key))
        for key in (f"{_PREFIX}sign_widths", f"{_PREFIX}sign_values")
    )
    if min(widths, default=0) < 1 or len(set(widths)) < len(widths) or sum(widths) != len(values):
        raise KapitsaError(
            f"{_PREFIX}sign_widths in {metadata.source} must be distinct widths that add up to "
            f"the {len(values)} of {_PREFIX}sign_values"
        )
    ends = zip(widths, accumulate(widths), strict=True)
    return {width: values[end - width : end] for width, end in ends}
