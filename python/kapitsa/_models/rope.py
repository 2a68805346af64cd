"""RoPE frequencies. The decoder takes them as data, so a kind of scaling needs no C++."""

import math

import numpy as np
from numpy.typing import NDArray

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config

_DEFAULT_THETA = 10_000.0  # what configs from before the key existed were trained with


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


def rope_frequencies(config: Config, size: int, partial: bool) -> NDArray[np.float32]:
    """Radians per position for each pair, of the `size` values that turn."""
    nested, rope = _nested(config), rope_settings(config)
    if not partial and rope.positive("partial_rotary_factor", 1.0) != 1:
        raise KapitsaError("partial_rotary_factor is not supported for this family")

    # In single precision, as transformers works: the models were trained with that rounding.
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    powers = rope.positive("rope_theta", _DEFAULT_THETA) ** exponents.astype(np.float64)
    frequencies = np.reciprocal(powers.astype(np.float32))

    kind = nested.get("rope_type", nested.get("type", "default"))
    if kind == "default":
        return frequencies
    if kind == "linear":
        return np.divide(frequencies, rope.positive("factor"), dtype=np.float32)
    if kind == "divided":  # how a GGUF file gives the type llama3
        divisors = np.array(checks.reals("divisors", rope.get("divisors")), np.float32)
        if divisors.shape != frequencies.shape or not (divisors > 0).all():
            raise KapitsaError(f"tensor rope_freqs must hold {len(frequencies)} positive divisors")
        return np.divide(frequencies, divisors, dtype=np.float32)
    if kind == "llama3":
        return _llama3(frequencies, rope)
    raise KapitsaError(
        f"RoPE type {kind!r} is not supported: Kapitsa has default, linear and llama3"
    )


def _llama3(frequencies: NDArray[np.float32], rope: Config) -> NDArray[np.float32]:
    """Slows the pairs that turn few times within the original context, and blends in between."""
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if high <= low:
        raise KapitsaError(f"high_freq_factor ({high}) must exceed low_freq_factor ({low})")
    turns = rope.size("original_max_position_embeddings") * frequencies / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    blended = kept * frequencies + (1 - kept) * frequencies / rope.positive("factor")
    return np.asarray(blended, np.float32)


def yarn(frequencies: NDArray[np.float32], rope: Config) -> tuple[NDArray[np.float32], float]:
    """For drafters: the slowed frequencies, and the factor on queries and keys."""
    for key in ("mscale", "mscale_all_dim"):
        if key in rope.values:
            raise KapitsaError(f"YaRN with {key} is not supported")
    factor, pairs = rope.positive("factor"), len(frequencies)
    span = rope.size("original_max_position_embeddings") / (2 * math.pi)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(span / times) / math.log(max(rope.positive("rope_theta"), 2))

    low = pair_that_turns(rope.positive("beta_fast", 32))
    high = pair_that_turns(rope.positive("beta_slow", 1))
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)
    blended = frequencies * (1 - slowed + slowed / factor)
    usual = 0.1 * math.log(max(factor, 1)) + 1
    return np.asarray(blended, np.float32), rope.positive("attention_factor", usual)
