"""A GGUF file that cannot be run is refused in one line that names the cause."""

import contextlib
import copy
import random
import re

import gguf
import numpy as np
import pytest

import kapitsa
from kapitsa._models.gguf import read_gguf
from support.checkpoints import refusal
from support.gguf_files import Type, contents_of
from support.tiny import HYBRID_MOE, make_model, make_tokenizer


@pytest.fixture(scope="module")
def _contents():
    return contents_of(make_model(HYBRID_MOE), tokenizer=make_tokenizer())


@pytest.fixture
def contents(_contents):
    return copy.deepcopy(_contents)


@pytest.fixture
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("bad") / "model.gguf"


@pytest.mark.parametrize("kind", ["TQ1_0", "TQ2_0"])
def test_another_type_is_refused_with_one_to_use(contents, path, kind):
    data = np.zeros((4, gguf.GGML_QUANT_SIZES[Type[kind]][1]), np.uint8)
    contents.tensors["blk.1.ssm_out.weight"] = data, Type[kind]
    assert re.search(f"blk.1.ssm_out.weight .* {kind}, .* Q4_K", refusal(contents.write(path)))


def test_another_architecture_is_refused_with_the_known_ones(contents, path):
    contents.architecture = "qwen3next"
    assert re.search("qwen3next.*qwen35moe", refusal(contents.write(path)))


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("qwen35moe.rope.scaling.type", "dynamic", "dynamic.*default"),
        ("qwen35moe.block_count", 3, "blk.3"),
        ("qwen35moe.block_count", 5, "blk.4"),
        ("qwen35moe.block_count", 10**9, "block_count"),
        ("qwen35moe.expert_count", 7, "blk.0.ffn_gate_inp.weight"),
        ("qwen35moe.ssm.state_size", 16, "blk.0.attn_qkv.weight"),
        ("qwen35moe.attention.head_count", "four", "head_count"),
        ("tokenizer.ggml.model", "bert", "bert.*safetensors"),
        ("tokenizer.ggml.pre", "chameleon", "chameleon.*qwen35"),
        ("tokenizer.ggml.merges", ["no such"], "tokenizer.*damaged"),
    ],
)
def test_metadata_that_does_not_fit_is_named(contents, path, key, value, cause):
    contents.metadata[key] = value
    assert re.search(cause, refusal(contents.write(path)))


@pytest.mark.parametrize("fault", ["missing", "short"])
def test_any_faulty_tensor_is_named_as_the_file_names_it(contents, path, fault):
    whole = contents.tensors
    for name in (name for name in whole if not name.startswith(("blk.1", "blk.3"))):
        contents.tensors = whole | {name: (whole[name][0][..., 1:].copy(), None)}
        if fault == "missing":
            del contents.tensors[name]
        if (fault, name) != ("missing", "output.weight"):  # which means that it is tied
            assert name in refusal(contents.write(path))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("blk.0.surplus.weight", (4, 64)),
        ("blk.0.ffn_norm.weight", (64,)),
        ("blk.0.ssm_beta_alpha.weight", (12, 64)),
        ("blk.0.attn_qkv_gate.weight", (12, 64)),
        ("blk.0.ssm_conv1d.weight", (0, 4)),
    ],
)
def test_a_surplus_or_impossible_tensor_is_named(contents, path, name, shape):
    contents.tensors[name] = np.ones(shape, np.float32), None
    assert name in refusal(contents.write(path))


def test_a_scale_that_is_not_finite_is_named(contents, path):
    name = "blk.1.attn_gate.weight"
    blocks = gguf.quantize(contents.tensors[name][0], Type.Q8_0)
    blocks[5, :2] = np.array([np.nan], np.float16).view(np.uint8)
    contents.tensors[name] = blocks, Type.Q8_0
    assert name in refusal(contents.write(path))


def test_a_truncated_file_names_the_first_tensor_that_is_cut(contents, path):
    data = contents.write(path).read_bytes()
    tensors = [(t.name, int(t.data_offset + t.n_bytes)) for t in gguf.GGUFReader(path).tensors]
    cuts = [(end - 1, name) for name, end in (tensors[0], tensors[20], tensors[-1])]
    for size, cause in [*cuts, (3000, "header"), (10, "header"), (0, "not a GGUF file")]:
        path.write_bytes(data[:size])
        assert cause in refusal(path)


def test_a_damaged_header_never_raises_a_foreign_error(contents, path):
    contents.metadata = {k: v for k, v in contents.metadata.items() if "tokenizer" not in k}
    header = gguf.GGUFReader(contents.write(path)).data_offset
    data, dice, accepted = path.read_bytes(), random.Random(0), 0
    with path.open("r+b", buffering=0) as file:
        for at in [*range(0, 1100, 3), *dice.sample(range(header), 200)]:
            file.seek(at)
            file.write(bytes([dice.choice([0, 1, 8, 9, 255])]))
            with contextlib.suppress(kapitsa.KapitsaError):
                read_gguf(path)
                accepted += 1
            file.seek(at)
            file.write(data[at : at + 1])
    assert 0 < accepted < 300
