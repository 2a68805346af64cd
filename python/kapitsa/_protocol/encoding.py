"""Writing JSON and server-sent events."""

import json
from collections.abc import Iterable, Iterator

_compact = json.JSONEncoder(separators=(",", ":")).encode


def encode(value: object) -> Iterator[str]:
    """JSON, in which any iterable is a list. Its items are made and encoded one by one, because
    `json.dumps` holds the GIL, and for a reply's logprobs that would be for seconds."""
    if isinstance(value, dict):
        yield "{"
        for at, (key, item) in enumerate(value.items()):
            yield f"{',' if at else ''}{json.dumps(key)}:"
            yield from encode(item)
        yield "}"
    elif isinstance(value, Iterable) and not isinstance(value, str):
        yield "["
        for at, item in enumerate(value):
            yield "," if at else ""
            yield from encode(item) if isinstance(value, list) else [_compact(item)]
        yield "]"
    else:
        yield json.dumps(value)


def data_event(data: object) -> str:
    try:
        return f"data: {_compact(data)}\n\n"
    except TypeError:  # it has an iterable of logprobs
        return f"data: {''.join(encode(data))}\n\n"


def named_event(kind: str, /, **fields: object) -> str:
    return f"event: {kind}\n{data_event({'type': kind, **fields})}"
