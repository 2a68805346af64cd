"""Reads the entries of a native file that are for Python. C++ checks all the others.

A checksum shows that an entry is as it was written, and not that Kapitsa wrote it.
"""

import contextlib
import os
import zlib
from functools import partial
from pathlib import Path

from kapitsa import _core
from kapitsa._base.errors import DamagedError, KapitsaError, one_line
from kapitsa._chat.prompt.tokenizer import Tokenizer
from kapitsa._formats.settings import Settings

_MAGIC = b"KAPITSA\0"
_MOST_EXPANSION = 64  # a real tokenizer.json shrinks to about a quarter


def open_native(path: Path) -> tuple[_core.NativeFile, Settings]:
    file = _core.NativeFile(os.fsencode(path))
    if (settings := Settings.from_json(file.read("settings"))) is None:
        raise DamagedError(f"{path} is damaged: its settings cannot be read")
    return file, settings


def read_tokenizer(file: _core.NativeFile, settings: Settings) -> Tokenizer:
    packed = file.read("tokenizer") if file.has("tokenizer") else None
    stored = partial(
        _core.read_vocabulary, file.read("vocabulary") if file.has("vocabulary") else b""
    )
    try:
        definition = None if packed is None else _inflate(packed).decode()
        return Tokenizer(definition, settings.chat_template, settings.special_tokens, stored)
    except KapitsaError:
        raise
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise KapitsaError(f"the model file's tokenizer is damaged: {one_line(error)}") from None


def _inflate(packed: bytes) -> bytes:
    stream = zlib.decompressobj()
    data = stream.decompress(packed, _MOST_EXPANSION * len(packed) + (1 << 20))
    if not stream.eof:
        raise ValueError("it is cut short, or unpacks to more than its size justifies")
    return data


def is_native(path: Path) -> bool:
    """Whether it is a plain file that starts as Kapitsa starts one, whole or not."""
    with contextlib.suppress(OSError):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as stream:
                return stream.read(len(_MAGIC)) == _MAGIC
    return False
