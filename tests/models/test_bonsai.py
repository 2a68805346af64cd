"""Ternary Bonsai gives the logits of Qwen3.5 with its weights rotated back."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from kapitsa import _core
from kapitsa._cli.main import main
from kapitsa._formats.gguf.container import read_container
from kapitsa._loading.precision import weight_bytes
from kapitsa._models.checkpoint import read_folder
from kapitsa._models.gguf import read_gguf
from support.bonsai import (
    EARLY,
    KINDS,
    PREFIX,
    as_tensor,
    bonsai_gguf,
    make_bonsai,
    random_ternary,
    save_mlx_bonsai,
)
from support.checkpoints import edit_json, edit_tensors, logits, refusal, write_tensors
from support.gguf_files import Contents
from support.gguf_layout import JOINED
from support.llms import PROMPT, load, outcome, path_lengths
from support.native_weights import weights_of
from support.reference import IDS, assert_implied
from support.tiny import HYBRID_MOE

MODULE = "language_model.model.layers.0.mlp.up_proj"


@pytest.mark.parametrize("kind", [*KINDS, EARLY])
def test_blocks_hold_exactly_their_weights(tmp_path, kind):
    random, shapes = np.random.default_rng(1), {"large": (3, 5, 512), "small": (1, 128)}
    made = {name: random_ternary(random, kind, shape) for name, shape in shapes.items()}
    tensors = {name: as_tensor(kind, data, weights.shape) for name, (data, weights) in made.items()}
    stored = read_container(Contents("llama", {}, tensors).write(tmp_path / "w.gguf"))[1]
    for name, (_, weights) in made.items():
        assert_array_equal(weights_of(stored[name]), weights)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({}, {}),
        ({"tie_word_embeddings": True}, {"kinds": [EARLY], "block": 64, "signed": False}),
        ({}, {"kinds": [*KINDS, "F16"], "grouped": False}),
        ({}, {"kinds": KINDS, "joined": ["attn_qkv_gate"]}),
        ({}, {"kinds": ["F32"]}),
        ({}, {"block": 0}),
        (
            {
                "hidden_size": 1024,
                "intermediate_size": 1024,
                "num_hidden_layers": 2,
                "layer_types": ["linear_attention", "full_attention"],
                "num_attention_heads": 32,
                "linear_num_value_heads": 16,
            },
            {"block": 1024},
        ),
        (
            {
                "family": HYBRID_MOE,
                "moe_intermediate_size": 128,
                "shared_expert_intermediate_size": 128,
            },
            {"joined": JOINED[-1:]},
        ),
    ],
    ids=["usual", "tied", "mixed", "joined", "floats", "unrotated", "long-blocks", "experts"],
)
def test_from_gguf(tmp_path, sizes, options):
    model = make_bonsai(**sizes)
    contents, quantized = bonsai_gguf(model, **options)
    assert_implied(load(contents.write(tmp_path / "model.gguf")).logits(IDS), model, quantized)


@pytest.mark.parametrize(
    ("dtype", "native", "tied"),
    [(torch.float16, "q2g128", False), (torch.bfloat16, "a2g128bf16", True)],
)
def test_from_mlx(tmp_path, dtype, native, tied):
    model = make_bonsai(tie_word_embeddings=tied)
    quantized = save_mlx_bonsai(tmp_path, model, dtype)
    assert {t.dtype for t in read_folder(tmp_path).tensors.values()} == {"f32", native}
    assert_implied(load(tmp_path).logits(IDS), model, quantized)


def test_an_adapter_reads_the_plain_input(tmp_path):
    model, adapter = make_bonsai(), tmp_path / "adapter"
    quantized = save_mlx_bonsai(tmp_path / "base", model)
    torch.manual_seed(0)
    tensors = {}
    for name in quantized[1:4]:
        weight = model.get_parameter(name).detach()
        down, up = (0.1 * torch.randn(size) for size in [(weight.shape[1], 4), (4, len(weight))])
        weight += 2 * (down @ up).T
        module = "language_model." + name.removesuffix(".weight")
        tensors |= {f"{module}.lora_a": down, f"{module}.lora_b": up}
    adapter.mkdir()
    write_tensors(adapter / "adapters.safetensors", tensors)
    edit_json(adapter / "adapter_config.json", lora_parameters={"scale": 2})
    assert_implied(load(tmp_path / "base", adapter=adapter).logits(IDS), model, quantized)


@pytest.fixture(scope="module")
def usual():
    return bonsai_gguf(make_bonsai())[0]


@pytest.fixture(scope="module")
def file(usual, tmp_path_factory):
    return usual.write(tmp_path_factory.mktemp("bonsai") / "model.gguf")


def test_trees_and_threads_change_no_reply(file):
    options = {"max_tokens": 40, "temperature": 0, "logprobs": 1, "ignore_eos": True}
    plain = load(file).generate(PROMPT, **options)
    reply = load(file, file, threads=2).generate(PROMPT, rows=11, trace=True, **options)
    assert outcome(reply) == outcome(plain)
    assert max(path_lengths(reply)) > 2


def test_a_native_file_stands_alone_and_is_as_small(file, tmp_path):
    main(["convert", str(file), str(out := tmp_path / "model.kap")])
    assert_array_equal(logits(out), logits(file))
    size = _core.NativeFile(bytes(out)).weight_bytes
    assert size == weight_bytes(read_gguf(file), "none")
    assert size < 1.1 * file.stat().st_size


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("version", 3, "version"),
        ("version", 2, "tied_output"),
        ("version", None, "prism.hadamard."),
        ("tied_output", True, "tied_output"),
        ("block_size", 32, "blocks of 32"),
        ("block_size", 256, "384 columns"),
        ("transform", "fourier", "transform"),
        ("axis", "output", "axis"),
        ("sign_mode", "seeded", "sign_mode"),
        ("sign_widths", [256, 384], "sign_widths"),
        ("sign_widths", [256, 896], "lacks"),
        ("sign_values", [2] * 1152, "1 or -1"),
        ("weight_names", ["blk.9.ffn_up.weight"], "blk.9.ffn_up.weight"),
        ("weight_names", ["token_embd.weight"], "token_embd.weight"),
        ("weight_names", ["blk.0.attn_norm.weight"], "blk.0.attn_norm.weight"),
        ("inverse_weight_names", ["output.weight"], "output.weight"),
        ("permutation", 1, "prism.hadamard.permutation"),
    ],
)
def test_metadata_that_is_wrong_or_unknown_is_named(usual, tmp_path, key, value, cause):
    metadata = {k: v for k, v in (usual.metadata | {PREFIX + key: value}).items() if v is not None}
    assert cause in refusal(Contents("qwen35", metadata, usual.tensors).write(tmp_path / "m.gguf"))


@pytest.mark.parametrize(
    ("modules", "signs", "cause"),
    [
        ([{"path": MODULE, "block": 128}], None, "signs"),
        ([{"path": MODULE, "block": 128}], torch.ones(128), "128 columns"),
        ([{"path": MODULE, "block": 128}], torch.zeros(256), "1 or -1"),
        ([{"path": MODULE, "block": 128}] * 2, torch.ones(256), "twice"),
        ([{"path": MODULE, "block": 128, "embedding": True}], torch.ones(256), "embedding"),
        ([], torch.ones(256), "has no place"),
        ([MODULE], None, "an object"),
        (..., None, "modules"),
    ],
)
def test_an_mlx_config_that_does_not_fit_is_named(tmp_path, modules, signs, cause):
    save_mlx_bonsai(tmp_path, make_bonsai(num_hidden_layers=1, layer_types=["full_attention"]))
    edit_json(tmp_path / "config.json", modules=modules)
    edit_tensors(tmp_path, {f"{MODULE}.signs": signs})
    assert cause in refusal(tmp_path)
