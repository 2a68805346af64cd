"""Writes an n-gram table's list of shards, for csrc/model/disk_table.cpp."""

import os
import struct
from collections.abc import Callable

from kapitsa import _core
from kapitsa._formats.tensors import InFile, Tensor
from kapitsa._models.ngram_table import Shard

_ENTRY_BYTES = 1 << 25  # of a copy, each of which is in memory whole


def write_table(
    writer: _core.NativeWriter,
    name: str,
    shards: list[Shard],
    copy: bool,
    progress: Callable[[float], None],
) -> None:
    """Without `copy` it points into the checkpoint, except for rows that an adapter has changed."""
    listed: list[bytes] = []
    for done, shard in enumerate(shards):
        height = shard.planes[0].rows
        places = [plane.reader for plane in shard.planes if isinstance(plane.reader, InFile)]
        if len(places) == len(shard.planes) and not copy:
            listed.append(_header(shard, height) + b"".join(map(_in_checkpoint, places)))
            continue
        step = max(1, _ENTRY_BYTES // len(_stored(shard.planes[0], slice(0, 1))))
        for first in range(0, height, step):
            rows = slice(first, min(first + step, height))
            record = _header(shard, rows.stop - first)
            for index, plane in enumerate(shard.planes):
                entry, data = f"{name}.{len(listed)}.{index}", _stored(plane, rows)
                writer.add_bytes(entry, data)
                record += _text(entry) + struct.pack("<q", len(data) // (rows.stop - first))
            listed.append(record)
            progress((done + rows.stop / height) / len(shards))
    writer.add_bytes(name, b"".join(listed))


def _stored(plane: Tensor, rows: slice) -> bytes:
    reader = plane.reader
    return (reader.stored(rows) if isinstance(reader, InFile) else reader(rows).values).tobytes()


def _header(shard: Shard, rows: int) -> bytes:
    types = [p.reader.type if isinstance(p.reader, InFile) else p.dtype for p in shard.planes]
    reader = shard.planes[0].reader
    factor = shard.factor * (reader.factor if isinstance(reader, InFile) else 1)
    return _text(",".join(types)) + struct.pack("<fqi", factor, rows, len(shard.planes))


def _in_checkpoint(place: InFile) -> bytes:
    status = place.file.stat()
    stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    numbers = struct.pack("<5qQ", place.row_bytes, place.offset, *stamp)
    return _text(str(place.file.absolute())) + numbers


def _text(text: str) -> bytes:
    data = os.fsencode(text)
    return struct.pack("<I", len(data)) + data
