"""A checkpoint that cannot run is refused in one line that names the cause."""

import pytest
import torch

from support.checkpoints import EMBEDDING, HEAD, INDEX, edit_json, edit_tensors, refusal

UP = "model.layers.1.mlp.up_proj.weight"
JSON_FILES = ["config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"]


@pytest.mark.parametrize("index", [True, False])
def test_a_missing_shard(sharded, index):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    shard.unlink()
    if not index:
        (sharded / INDEX).unlink()
    assert f"{shard.name} is missing" in refusal(sharded)


@pytest.mark.parametrize("kept", [0, 4, 100, -1])
def test_a_truncated_shard(sharded, kept):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:kept])
    assert f"{shard.name} is truncated" in refusal(sharded)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_an_lfs_pointer(folder, name):
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    assert f"{name} is a Git LFS pointer" in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({UP: torch.zeros(64, 112)}, "has shape [64, 112], but config.json implies [112, 64]"),
        ({UP: None}, "is missing"),
        ({HEAD: None}, "is missing"),
        ({UP: torch.zeros(112, 64, dtype=torch.int8)}, "is i8"),
        ({"model.layers.2.mlp.up_proj.weight": torch.zeros(112, 64)}, "has no place"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.zeros(96)}, "has no place"),
        ({"norm.weight": torch.zeros(64)}, "two names"),
    ],
)
def test_a_tensor_that_does_not_fit(folder, changes, cause):
    edit_tensors(folder, changes)
    message = refusal(folder)
    assert cause in message
    assert next(iter(changes)) in message


@pytest.mark.parametrize(
    "tensor",
    [torch.zeros(()), torch.zeros(320, 0), torch.zeros(320, 64).to(torch.float8_e4m3fn)],
    ids=["scalar", "empty", "f8"],
)
def test_a_tied_pair_that_does_not_fit(folder, tensor):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder, {HEAD: tensor, EMBEDDING: tensor})
    assert EMBEDDING in refusal(folder)


@pytest.mark.parametrize("quantize", ["none", "q8", "q4"])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize(("name", "shape"), [(UP, (112, 64)), ("model.norm.weight", (64,))])
def test_a_weight_that_is_not_finite(folder, quantize, value, name, shape):
    tensor = torch.ones(shape)
    tensor.view(-1)[-1] = value
    edit_tensors(folder, {name: tensor})
    message = refusal(folder, quantize=quantize)
    assert name in message
    assert "not finite" in message


@pytest.mark.parametrize("name", JSON_FILES)
@pytest.mark.parametrize("data", [b"", b'{"a": 1,\n', b"[]", b'{"\xff": 1}'])
def test_broken_json(folder, name, data):
    (folder / name).write_bytes(data)
    assert str(folder / name) in refusal(folder)


@pytest.mark.parametrize("weight_map", [None, {}, [], {UP: 1}, {UP: "../model.safetensors"}])
def test_a_broken_index(sharded, weight_map):
    edit_json(sharded / INDEX, weight_map=weight_map)
    assert INDEX in refusal(sharded)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("config.json", "hidden_size", ...),
        ("config.json", "hidden_size", "64"),
        ("config.json", "num_hidden_layers", 0),
        ("config.json", "num_hidden_layers", True),
        ("config.json", "num_attention_heads", 4.5),
        ("config.json", "vocab_size", 2**40),
        ("config.json", "rms_norm_eps", "small"),
        ("config.json", "rms_norm_eps", float("nan")),
        ("config.json", "rms_norm_eps", 1e300),
        ("config.json", "rms_norm_eps", 1e-300),
        ("config.json", "rope_parameters", "linear"),
        ("config.json", "tie_word_embeddings", "false"),
        ("config.json", "eos_token_id", "</s>"),
        ("generation_config.json", "eos_token_id", [[1]]),
        ("generation_config.json", "do_sample", "false"),
        ("generation_config.json", "temperature", "0.7"),
        ("generation_config.json", "top_k", 0.5),
        ("generation_config.json", "top_p", [0.9]),
        ("generation_config.json", "max_new_tokens", "many"),
        ("tokenizer_config.json", "eos_token", 2),
        ("tokenizer_config.json", "eos_token", "\ud800"),
        ("tokenizer_config.json", "chat_template", 7),
        ("tokenizer_config.json", "chat_template", [{"name": [], "template": ""}]),
    ],
    ids=ascii,
)
def test_a_config_value_of_the_wrong_kind(folder, name, key, value):
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / name, **{key: value})
    message = refusal(folder)
    assert key in message
    assert name in message


def test_a_folder_without_a_config(folder):
    (folder / "config.json").unlink()
    assert "has no config.json" in refusal(folder)


@pytest.mark.parametrize("name", JSON_FILES)
def test_a_link_whose_file_is_gone(folder, name):
    (folder / name).unlink()
    (folder / name).symlink_to("../blobs/gone")
    assert f"{name} is a link" in refusal(folder)


def test_weights_in_another_format(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pytorch_model.bin" in refusal(folder)


def test_two_candidates_and_no_index(folder):
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    (folder / "b.safetensors").touch()
    assert "a.safetensors, b.safetensors" in refusal(folder)
