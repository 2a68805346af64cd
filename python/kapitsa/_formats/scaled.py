"""Safetensors whose matrices have their scales in a second tensor: MXFP4, FP8 and integers."""

import math
import re
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config
from kapitsa._formats.packed_integers import check_scheme, with_integers_unpacked
from kapitsa._formats.tensors import Block, Bytes, InFile, Tensor, nibbles

_FP8, _COMPRESSED = "f8_e4m3", "compressed-tensors"
_SCALED_METHODS = ("affine", "mxfp4", "fp8", "fbgemm_fp8", f"{_COMPRESSED} (float-quantized)")
_INTEGER_METHODS = (
    "gptq",
    "awq",
    *(f"{_COMPRESSED} ({x}-quantized)" for x in ("pack", "int", "naive")),
)
# Other engines round activations, keys and values to FP8 with these. Kapitsa does not.
_ACTIVATION_SCALE = re.compile(r"[._](input|activation|q|k|v|kv|prob)_scale(_ub)?$")


def _scheme(config: Config) -> Config:
    inner = Config(config.section("text_config"))
    sections = [
        c.section(k) for c in (config, inner) for k in ("quantization", "quantization_config")
    ]
    return Config(next(filter(None, sections), {}), "the quantisation in config.json")


def _method(scheme: Config) -> str:
    method = str(scheme.values.get("quant_method") or scheme.get("mode", "affine"))
    return f"{method} ({scheme.get('format', 'dense')})" if method == _COMPRESSED else method


def check_quantization(config: Config) -> None:
    """Refuses a way of storing weights that this folder has no reader for."""
    scheme = _scheme(config)
    if (method := _method(scheme)) not in (*_SCALED_METHODS, *_INTEGER_METHODS):
        raise KapitsaError(
            f"checkpoints quantised with {method} are not supported: use the original with "
            "quantize set to q4 or q8, a GGUF file, or an affine MLX checkpoint"
        )
    if method in _INTEGER_METHODS:
        check_scheme(method, scheme)
    if scheme.values.get("transform_config"):  # rotations, which the activations would need too
        raise KapitsaError(f"transform_config in {scheme.source} is not supported")


def with_scales_applied(stored: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Each pair as one tensor, under the matrix's name. FP8 becomes f32; the others keep codes."""
    if integers := (method := _method(_scheme(config))) in _INTEGER_METHODS:
        stored = with_integers_unpacked(stored, method, _scheme(config))
    left = dict(stored)
    for name, tensor in stored.items():
        stem = name.removesuffix("_blocks")
        if stem != name and f"{stem}_scales" in left:
            left[stem] = _mxfp4(stem, left.pop(name), left.pop(f"{stem}_scales"))
        elif tensor.dtype == _FP8:
            scales = left.pop(f"{name}_scale_inv", None) or left.pop(f"{name}_scale", None)
            if shared := re.fullmatch(r"(.+)\.shard_\d+\.weight", name):  # of one table
                left.pop(f"{shared[1]}.weight_scale", None)
                scales = scales or stored.get(f"{shared[1]}.weight_scale")
            if scales is None and _scheme(config).values:
                raise KapitsaError(f"tensor {name} in {tensor.file} is FP8, but has no scale")
            left[name] = _fp8(tensor, scales, _tile(config)) if scales else tensor
    if integers or any(tensor.dtype == _FP8 for tensor in stored.values()):
        return {name: tensor for name, tensor in left.items() if not _ACTIVATION_SCALE.search(name)}
    return left


def _mxfp4(name: str, blocks: Tensor, scales: Tensor) -> Tensor:
    """`blocks` has 16 bytes of codes for each of the exponents in `scales`."""
    fitting = (blocks.dtype, scales.dtype, blocks.shape) == ("u8", "u8", (*scales.shape, 16))
    if not fitting or len(scales.shape) < 2:
        raise _mismatch(blocks, scales)
    groups = scales.shape[-1]

    def reader(rows: slice) -> Block:
        packed = blocks.read(slice(rows.start * groups, rows.stop * groups)).values
        return Block(nibbles(packed).reshape(-1, 32 * groups), scales.read(rows).values)

    return Tensor(name, blocks.file, "mxfp4", (*scales.shape[:-1], 32 * groups), reader, 4)


def _tile(config: Config) -> list[int]:
    """The rows and columns that share a scale, if the config says."""
    scheme = _scheme(config)
    sizes = scheme.values.get("weight_block_size")
    for group in scheme.section("config_groups").values():  # compressed-tensors
        weights = Config(group).section("weights") if isinstance(group, dict) else {}
        sizes = sizes or weights.get("block_structure")
    name = f"the block size of {scheme.source}"
    return [checks.integer(name, size, range(1, 2**31)) for size in checks.items(name, sizes or [])]


def _e4m3_values() -> NDArray[np.float32]:
    """For each byte. There is no infinity."""
    exponent, fraction = np.divmod(np.arange(128), 8)
    sizes = np.where(exponent == 0, fraction / 2**9, (8 + fraction) * 2.0 ** (exponent - 10))
    sizes[127] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


def _fp8(codes: Tensor, scales: Tensor, tile: list[int]) -> Tensor:
    """A scale multiplies a whole matrix, a row or a tile, even if it is called an inverse."""
    if len(codes.shape) < 2 or 0 in codes.shape or 0 in scales.shape:
        raise _mismatch(codes, scales)
    *stacked, height, width = codes.shape
    down, across, *extra = (*scales.shape[len(stacked) :], 1, 1)
    if scales.shape[: len(stacked)] != tuple(stacked) or len(extra) > 2:
        raise _mismatch(codes, scales)
    if len(tile) != 2 or (down, across) != (-(-height // tile[0]), -(-width // tile[1])):
        if height % down or width % across:
            raise _mismatch(codes, scales)
        tile = [height // down, width // across]
    values = _e4m3_values()

    def decode(data: Bytes, factors: NDArray[np.float32]) -> Block:
        with np.errstate(all="ignore"):  # conversion refuses what is not finite, by name
            return Block.plain((values[data] * factors).view(np.uint8))

    def reader(rows: slice) -> Block:
        matrix, row = np.divmod(np.arange(rows.start, rows.stop), height)
        factors = scales.floats().reshape(-1, down, across)[matrix, row // tile[0]]
        return decode(codes.read(rows).values, factors.take(np.arange(width) // tile[1], axis=1))

    if math.prod(scales.shape) > 1 or not isinstance(codes.reader, InFile):
        return replace(codes, dtype="f32", reader=reader)
    factor = scales.floats().ravel()
    located = replace(codes.reader, decode=partial(decode, factors=factor), factor=float(factor[0]))
    return replace(codes, dtype="f32", reader=located)


def _mismatch(codes: Tensor, scales: Tensor) -> KapitsaError:
    return KapitsaError(
        f"tensor {scales.name} ({scales.dtype} {list(scales.shape)}) cannot be the scales of "
        f"{codes.name} ({codes.dtype} {list(codes.shape)}) in {codes.file}"
    )
