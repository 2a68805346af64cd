"""RoPE frequencies. The decoder takes them as data, so a kind of scaling needs no C++."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kapitsa import _core
from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config

_DEFAULT_THETA = 10_000.0  # what configs from before the key existed were trained with
_NEVER_TURNS = 1e29  # as a divisor; the files have 1e30


class Rope(NamedTuple):
    """See Attention in spec.py."""

    frequencies: NDArray[np.float32]
    amplitude: float = 1
    short: NDArray[np.float32] = np.empty(0, np.float32)


def _nested(config: Config) -> Config:
    return Config(
        config.section("rope_scaling") or config.section("rope_parameters"), config.source
    )


def rope_settings(config: Config) -> Config:
    """From either the flat or the nested form of config."""
    for key, value in _nested(config).values.items():
        if isinstance(value, dict):
            raise KapitsaError(f"RoPE settings for each type of layer ({key}) are not supported")
    return config.merged(config.section("rope_parameters")).merged(_nested(config).values)


def rope_kind(config: Config) -> object:
    nested = _nested(config)
    return nested.get("rope_type", nested.get("type", "default"))


def original_context(config: Config) -> int:
    """What the model was trained on before its context was extended."""
    rope = rope_settings(config)
    key = "original_max_position_embeddings"
    return rope.size(key if key in rope else "max_position_embeddings")


def context_length(config: Config) -> int:
    """Model cards have people turn YaRN on without raising max_position_embeddings."""
    stated = config.size("max_position_embeddings")
    if rope_kind(config) != "yarn":
        return stated
    extended = rope_settings(config).positive("factor") * original_context(config)
    return max(stated, int(min(extended, _core.LONGEST_CONTEXT)))


def read_rope(config: Config, size: int, partial: bool) -> Rope:
    """For the `size` values of a head that turn."""
    kind, rope = rope_kind(config), rope_settings(config)
    share = rope.positive("partial_rotary_factor", 1.0)
    if share != 1 and not partial and kind != "proportional":
        raise KapitsaError("partial_rotary_factor is not supported for this family")

    # In single precision, as transformers works: the models were trained with that rounding.
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    powers = rope.positive("rope_theta", _DEFAULT_THETA) ** exponents.astype(np.float64)
    frequencies = np.reciprocal(powers.astype(np.float32))
    if "rope_freqs" in rope:  # how a GGUF file gives the types llama3 and proportional
        frequencies = _divided(frequencies, rope, "rope_freqs")

    match kind:
        case "default":
            return Rope(frequencies)
        case "linear":
            return Rope(np.divide(frequencies, rope.positive("factor"), dtype=np.float32))
        case "llama3":
            return Rope(_llama3(frequencies, rope))
        case "proportional":  # the pairs are the whole head's, and only the first of them turn
            frequencies[int(share * size // 2) :] = 0
            return Rope(np.divide(frequencies, rope.positive("factor", 1), dtype=np.float32))
        case "yarn":
            return Rope(_yarn(frequencies, rope), _yarn_amplitude(rope))
        case "longrope":
            return _longrope(frequencies, rope)
    raise KapitsaError(
        f"RoPE type {kind!r} is not supported: Kapitsa has default, linear, llama3, proportional, "
        "yarn and longrope"
    )


def _divided(frequencies: NDArray[np.float32], rope: Config, key: str) -> NDArray[np.float32]:
    divisors = np.array(checks.reals(key, rope.get(key)), np.float32)
    if divisors.shape != frequencies.shape or not (divisors > 0).all():
        raise KapitsaError(f"{key} must hold {len(frequencies)} positive divisors")
    divided = np.divide(frequencies, divisors, dtype=np.float32)
    divided[divisors >= _NEVER_TURNS] = 0
    return divided


def _longrope(frequencies: NDArray[np.float32], rope: Config) -> Rope:
    short, long = (_divided(frequencies, rope, f"{key}_factor") for key in ("short", "long"))
    original, context = original_context(rope), rope.size("max_position_embeddings")
    stretch = max(rope.positive("factor", context / original), 1)
    usual = math.sqrt(1 + math.log(stretch) / math.log(max(original, 2)))
    amplitude = rope.positive("attention_factor", usual)
    return Rope(long, amplitude, short) if context > original else Rope(short, amplitude)


def _llama3(frequencies: NDArray[np.float32], rope: Config) -> NDArray[np.float32]:
    """Slows the pairs that turn few times within the original context, and blends in between."""
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if high <= low:
        raise KapitsaError(f"high_freq_factor ({high}) must exceed low_freq_factor ({low})")
    turns = rope.size("original_max_position_embeddings") * frequencies / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    blended = kept * frequencies + (1 - kept) * frequencies / rope.positive("factor")
    return np.asarray(blended, np.float32)


def _yarn(frequencies: NDArray[np.float32], rope: Config) -> NDArray[np.float32]:
    if rope.positive("extrapolation_factor", 1) != 1:
        rope.refuse("extrapolation_factor")
    factor, pairs = rope.positive("factor"), len(frequencies)
    span = original_context(rope) / (2 * math.pi)

    def pair_that_turns(times: float) -> float:
        theta = rope.positive("rope_theta", _DEFAULT_THETA)
        return pairs * math.log(span / times) / math.log(max(theta, 2))

    low = pair_that_turns(rope.positive("beta_fast", 32))
    high = pair_that_turns(rope.positive("beta_slow", 1))
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)
    blended = frequencies * (1 - slowed + slowed / factor)
    return np.asarray(blended, np.float32)


def _yarn_amplitude(rope: Config) -> float:
    def amplitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope.positive("factor"), 1))

    usual = amplitude(1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        usual = amplitude(rope.positive("mscale")) / amplitude(rope.positive("mscale_all_dim"))
    # transformers ignores attn_factor, by which some publishers mean a factor on the usual value.
    return rope.positive("attention_factor", usual * rope.positive("attn_factor", 1))
