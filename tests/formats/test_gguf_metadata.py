"""Metadata that changes the maths is never passed over, and Ollama's spellings are understood."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support.checkpoints import logits, refusal
from support.gguf_files import contents_of
from support.tiny import HYBRID, make_model


@pytest.fixture
def contents():
    return contents_of(make_model())


@pytest.mark.parametrize(
    ("key", "value", "neutral"),
    [
        ("prism.hadamard.block_size", 128, None),
        ("general.type", "adapter", "model"),
        ("tokenizer.ggml.normalizer.lowercase", True, False),
        ("llama.attention.causal", False, True),
        ("llama.attention.max_alibi_bias", 8.0, 0.0),
        ("llama.attn_logit_softcapping", 50.0, 0.0),
        ("llama.logit_scale", 4.0, 1.0),
        ("llama.swiglu_clamp_exp", [0.0, 7.0], [0.0, 0.0]),
        ("llama.num_loops", 2, 1),
    ],
)
def test_a_setting_is_refused_by_name_unless_it_does_nothing(
    contents, tmp_path, key, value, neutral
):
    expected = logits(contents.write(tmp_path / "plain.gguf"))
    contents.metadata[key] = value
    assert key in refusal(contents.write(tmp_path / "changed.gguf"))
    if neutral is not None:
        contents.metadata[key] = neutral
        assert_array_equal(logits(contents.write(tmp_path / "neutral.gguf")), expected)


@pytest.mark.parametrize("key", ["new_trick", "rope.scaling.new_trick"])
def test_only_an_unknown_key_of_the_architecture_gets_a_notice(contents, tmp_path, caplog, key):
    contents.metadata |= {"llama.vocab_size": 320, "someone.note": "x", f"llama.{key}": 3}
    logits(contents.write(tmp_path / "model.gguf"))
    assert caplog.messages == [f"kapitsa: ignoring unknown metadata in model.gguf: llama.{key}"]


def test_a_folder_of_rotated_weights_is_refused(folder):
    (folder / "hadamard_packing.json").write_text("{}")
    assert "hadamard_packing.json" in refusal(folder)


def test_a_hybrid_as_ollama_stores_it(tmp_path, caplog):
    model = make_model(HYBRID)
    contents = contents_of(model)
    expected = logits(contents.write(tmp_path / "model.gguf"))
    heads = model.config.num_key_value_heads
    contents.set(
        "attention.head_count_kv", [heads * ("full" in t) for t in model.config.layer_types]
    )
    contents.set("vision.block_count", 1)
    contents.set("ssm.v_head_reordered", True)
    contents.tensors = {n.replace("ssm_dt.bias", "ssm_dt"): t for n, t in contents.tensors.items()}
    contents.tensors["v.blk.0.attn_q.weight"] = np.ones((8, 8), "f"), None
    assert_array_equal(logits(contents.write(tmp_path / "sha256-0a1b")), expected)
    assert caplog.messages == []
    contents.set("ssm.v_head_reordered", False)
    assert "v_head_reordered" in refusal(contents.write(tmp_path / "sha256-2c3d"))


@pytest.mark.parametrize(
    ("usual", "plain", "value"),
    [
        ("yarn_beta_fast", "beta_fast", 2.0),
        ("yarn_beta_slow", "beta_slow", 8.0),
        ("yarn_log_multiplier", "mscale_all_dim", 1.0),
    ],
)
def test_yarn_settings_under_the_names_of_config_json(contents, tmp_path, usual, plain, value):
    def logits_with(key):
        contents.set(f"rope.scaling.{key}", value)
        path = contents.write(tmp_path / f"{key}.gguf")
        del contents.metadata[f"llama.rope.scaling.{key}"]
        return logits(path)

    contents.set("rope.scaling.type", "yarn")
    contents.set("rope.scaling.factor", 16.0)
    contents.set("rope.scaling.original_context_length", 256)
    expected = logits_with(usual)
    assert (logits(contents.write(tmp_path / "unset.gguf")) != expected).any()
    assert_array_equal(logits_with(plain), expected)
