"""Finds a converted model by the name that `kapitsa list` or `kapitsa cache` gives it."""

import os
from pathlib import Path

from kapitsa._base.errors import KapitsaError
from kapitsa._base.home import expand, home, model_file
from kapitsa._loading.conversions import conversions
from kapitsa._loading.source import KEPT

_PREFERRED = (KEPT, "q8", "none", "q6", "q4")  # for quantize="auto"


def stored_model(name: str, quantize: str) -> Path | None:
    """None if it is not such a name, or is also a path here or the hub id that was converted."""
    folder = home() / "models"
    if not os.path.isdir(folder) or os.path.exists(expand(name)):  # noqa: PTH110, PTH112
        return None
    named = (each for each in conversions() if name in (each.label, each.long_label))
    found = [(each.precision, each.path) for each in named if each.path.exists()]
    if not found or any(path == model_file(name, precision) for precision, path in found):
        return None
    if len({path.stem.rpartition("-")[2] for _, path in found}) > 1:
        paths = ", ".join(str(path) for _, path in found)
        raise KapitsaError(f"several models are stored as {name}: give one of {paths}")
    stored = dict(found)
    # At another precision, the loader says why it will not do.
    return next((stored[each] for each in (quantize, *_PREFERRED) if each in stored), None)
