"""The native weight types, from the table in csrc/base/dtype.h."""

from kapitsa import _core

_TYPES = _core.weight_types()

FLOATS = tuple(name for name, _, span, _ in _TYPES if span == 1)
AFFINE_FLOATS = {name: affine for name, _, _, affine in _TYPES if affine}  # of scale and bias


def affine_type(bits: float, group: float, scale_type: str) -> str | None:
    """The narrowest type that holds such codes with their scales and biases, if there is one."""
    fitting = (
        (own_bits, name)
        for name, own_bits, span, affine in _TYPES
        if own_bits >= bits and (span, affine) == (group, scale_type)
    )
    return min(fitting, default=(0, None))[1]
