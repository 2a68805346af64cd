"""Metadata that changes the maths is never passed over, and Ollama's spellings are understood."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kapitsa._formats.config import Config
from kapitsa._models.families.mistral import lost_window
from kapitsa._models.gguf import read_gguf
from support.checkpoints import logits, refusal
from support.gguf_files import contents_of
from support.llms import load
from support.reference import IDS, assert_implied
from support.tiny import GEMMA3, HYBRID, make_model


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


@pytest.mark.parametrize(("key", "value"), [("new_trick", 3), ("rope.scaling.new_trick", False)])
def test_an_unknown_key_is_refused_at_every_load_unless_it_is_ignored(
    contents, tmp_path, monkeypatch, key, value
):
    contents.metadata |= {"llama.vocab_size": 320, "someone.note": "x", "llama.unset_size": 0}
    expected = logits(contents.write(tmp_path / "plain.gguf"))
    contents.set(key, value)
    path = contents.write(tmp_path / "model.gguf")
    for _ in ("before", "after it was converted"):
        monkeypatch.setenv("KAPITSA_IGNORE_GGUF_KEYS", "")
        assert refusal(path).endswith(f"set KAPITSA_IGNORE_GGUF_KEYS=llama.{key}")
        monkeypatch.setenv("KAPITSA_IGNORE_GGUF_KEYS", f"llama.other, llama.{key}")
        assert_array_equal(logits(path), expected)


@pytest.mark.parametrize(
    ("name", "base", "window"),
    [("mistralai_mistral-7b-instruct-v0.1", 1e4, 4096), ("Mistral-7B-v0.1", 1e6, 0), ("x", 1e4, 0)],
)
def test_the_first_mistral_gets_its_window_back(tmp_path, name, base, window):
    contents = contents_of(make_model(max_position_embeddings=32768, rope_theta=base))
    contents.metadata["general.name"] = name
    spec = read_gguf(contents.write(tmp_path / "model.gguf")).spec
    assert {layer.mixer.window for layer in spec.layers} == {window}


def test_its_fine_tunes_are_known_by_their_sizes():
    sizes = {"block_count": 32, "context_length": 32768, "embedding_length": 4096}
    sizes |= {"feed_forward_length": 14336, "attention.head_count_kv": 8}
    zephyr = Config({f"llama.{key}": size for key, size in sizes.items()})
    assert lost_window(zephyr) == {"llama.attention.sliding_window": 4096}
    assert lost_window(zephyr.merged({"llama.context_length": 8192})) == {}


def test_a_window_that_a_llama_file_states_is_applied(tmp_path):
    model = make_model("mistral")
    contents = contents_of(model)
    contents.set("attention.sliding_window", model.config.sliding_window)
    assert_implied(load(contents.write(tmp_path / "model.gguf")).logits(IDS), model)


@pytest.mark.parametrize(("context", "factor"), [(131072, 8.0), (32768, 1.0)])
def test_gemma_3_as_ollama_stores_it(tmp_path, context, factor):
    sizes = {"max_position_embeddings": context, "final_logit_softcapping": None}
    scaling = {"rope_type": "linear", "factor": factor}
    model = make_model(GEMMA3, query_pre_attn_scalar=24, rope_scaling=scaling, **sizes)
    contents = contents_of(model)
    contents.metadata = {k: v for k, v in contents.metadata.items() if ".rope." not in k}
    contents.set("rope.local.freq_base", 1e4)
    contents.set("rope.global.freq_base", 1e6)
    contents.set("final_logit_softcapping", 30.0)
    assert_implied(load(contents.write(tmp_path / "model.gguf")).logits(IDS), model)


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
