"""Any header is read as the gguf package wrote it, and damage to it is a KapitsaError."""

import contextlib
import struct

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kapitsa import KapitsaError
from kapitsa._formats.gguf.container import read_container
from kapitsa._models.gguf import read_gguf
from support.gguf_files import contents_of
from support.tiny import HYBRID_MOE, make_model, make_tokenizer

Kind = gguf.GGUFValueType
SCALARS = {
    **{Kind[f"UINT{bits}"]: st.integers(0, 2**bits - 1) for bits in (8, 16, 32, 64)},
    **{
        Kind[f"INT{bits}"]: st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        for bits in (8, 16, 32, 64)
    },
    **{Kind[f"FLOAT{bits}"]: st.floats(width=bits, allow_nan=False) for bits in (32, 64)},
    Kind.BOOL: st.booleans(),
    Kind.STRING: st.text(),
}
VALUES = st.one_of(
    *(st.tuples(values, st.just(kind), st.none()) for kind, values in SCALARS.items()),
    *(
        st.tuples(st.lists(values, min_size=1), st.just(Kind.ARRAY), st.just(kind))
        for kind, values in SCALARS.items()
    ),
)
NAMES = st.text(min_size=1, max_size=12)
SHAPES = st.lists(st.integers(1, 4), min_size=1, max_size=4).map(tuple)
EXTREMES = [0, 1, 2, 8, 9, 33, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
PATCHES = st.one_of(
    st.binary(min_size=1, max_size=8),
    st.sampled_from(EXTREMES).map(lambda number: struct.pack("<Q", number)),
    st.sampled_from(EXTREMES).map(lambda number: struct.pack("<I", number % 2**32)),
    st.floats(width=32).map(lambda number: struct.pack("<f", number)),
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("headers") / "model.gguf"


@given(st.dictionaries(NAMES, VALUES), st.dictionaries(NAMES, SHAPES))
def test_a_header_is_read_as_it_was_written(path, values, shapes):
    writer = gguf.GGUFWriter(path, "llama")
    for name, (value, kind, item) in values.items():
        writer.add_key_value(name, value, kind, item)
    for name, shape in shapes.items():
        writer.add_tensor(name, np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    metadata, tensors = read_container(path)
    assert {name: metadata.values[name] for name in values} == {n: v[0] for n, v in values.items()}
    assert {name: tensor.shape for name, tensor in tensors.items()} == shapes


@pytest.fixture(scope="module")
def sound(path):
    """A model's bytes, and where its header's fields begin."""
    contents_of(make_model(HYBRID_MOE), tokenizer=make_tokenizer()).write(path)
    reader, places = gguf.GGUFReader(path), []
    for field in [*reader.fields.values(), *(tensor.field for tensor in reader.tensors[:20])]:
        places += np.cumsum([field.offset, *(part.nbytes for part in field.parts[:8])]).tolist()
    return path.read_bytes(), places


@given(st.data())
def test_a_damaged_header_raises_no_foreign_error(path, sound, data):
    whole, places = bytearray(sound[0]), sound[1]
    damage = st.tuples(st.sampled_from(places) | st.integers(0, max(places)), PATCHES)
    for at, patch in data.draw(st.lists(damage, min_size=1, max_size=3)):
        whole[at : at + len(patch)] = patch
    path.write_bytes(whole[: data.draw(st.none() | st.integers(0, len(whole)))])
    with contextlib.suppress(KapitsaError):
        assert read_gguf(path)
