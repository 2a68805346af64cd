"""Chooses how keys and values are kept, and remembers what "auto" has measured."""

import contextlib
import os
import re

from kapitsa import _core
from kapitsa._base.home import kv_note

KV_TYPES = ("auto", "f16", "q8")


def choose_kv(builder: _core.EngineBuilder, kv: str, weights_digest: str) -> None:
    """The measurement is repeatable, so a lost note costs only time."""
    if kv != "auto":
        builder.choose_kv(kv)
        return
    note = kv_note(weights_digest, _kernels(builder))
    known = (name for name in KV_TYPES[1:] if os.path.exists(f"{note}.{name}"))  # noqa: PTH110
    builder.choose_kv(next(known, "auto"))
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.with_suffix(f".{builder.kv}").touch(exist_ok=False)


def arithmetic_of(builder: _core.EngineBuilder) -> str:
    """What a row's bits depend on, beside the build, the weights and the tokens."""
    return f"{_kernels(builder)} with {builder.kv} keys and values"


def _kernels(builder: _core.EngineBuilder) -> str:
    return re.sub(r"-\d+t$", "", builder.backend.name)  # threads change no result
