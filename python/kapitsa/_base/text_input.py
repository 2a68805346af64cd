"""Bytes from a file, a pipe or an argument, as text."""

import contextlib
import io
import json
from collections.abc import Iterator
from typing import Any

from kapitsa._base.errors import KapitsaError


@contextlib.contextmanager
def _opened(
    source: Any, label: str, whole: bool, newline: str | None = None
) -> Iterator[io.TextIOWrapper]:
    """UTF-8, UTF-16 or UTF-32, with any line ends. The source stays open."""
    buffered = io.BufferedReader(source) if isinstance(source, io.BytesIO) else source
    stream = io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)[:4]), newline=newline)
    try:
        yield stream
    except UnicodeDecodeError as error:
        where = f"see byte {error.start}, or " if whole else ""  # else it counts within a block
        encoding = "-".join(error.encoding.upper().split("-")[:2])
        raise KapitsaError(f"{label} is not {encoding} text: {where}save it as UTF-8") from None
    finally:
        stream.detach()


def _checked(text: str, label: str) -> str:
    if "\0" in text:
        raise KapitsaError(
            f"{label} is not UTF-8 text: it holds a zero byte, and may be UTF-16 without a byte "
            "order mark"
        )
    return text.lstrip("\ufeff")


def decode(data: bytes, label: str, newline: str | None = None) -> str:
    """Without a byte order mark. `newline` is as for `open`: by default, line ends become LF."""
    with _opened(io.BytesIO(data), label, whole=True, newline=newline) as stream:
        return _checked(stream.read(), label)


def decode_lines(source: Any, label: str) -> Iterator[str]:
    """The same for a binary stream, giving each line as soon as it has come."""
    with _opened(source, label, whole=False) as stream:
        for line in stream:
            yield _checked(line, label).removesuffix("\n")
