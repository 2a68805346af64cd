"""A GGUF file gives the logits that its weights imply."""

import gguf
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kapitsa._formats.gguf.container import read_container
from support.checkpoints import logits, refusal
from support.gguf_files import BLOCK_SIZES, QUANTIZED, Contents, Type, contents_of, random_blocks
from support.gguf_layout import JOINED, adopt
from support.llms import load
from support.native_weights import weights_of
from support.reference import IDS, assert_implied
from support.tiny import GRANITE, GRANITE_MOE, HYBRID, HYBRID_MOE, MOE, SMOLLM3, make_model

FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    MOE: {"norm_topk_prob": True},
    HYBRID: {},
    HYBRID_MOE: {},
    SMOLLM3: {},
    GRANITE: {},
    GRANITE_MOE: {},
    "granitemoeshared": {},
    "lfm2": {"block_auto_adjust_ff_dim": False, "conv_L_cache": 4},
}


def check(tmp_path, model, contents):
    path = contents.write(tmp_path / "model.gguf")
    assert_implied(load(path).logits(IDS), model, adopt(model, path))


@pytest.mark.parametrize("kind", QUANTIZED)
def test_blocks_hold_exactly_the_weights_that_the_gguf_package_finds(tmp_path, kind):
    data = random_blocks(np.random.default_rng(1), kind, (3, 5, 512))
    path = Contents("llama", {}, {"w": (data, Type[kind])}).write(tmp_path / "w.gguf")
    assert_array_equal(weights_of(read_container(path)[1]["w"]), gguf.dequantize(data, Type[kind]))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("joined", [(), JOINED], ids=["apart", "joined"])
def test_each_family_from_floats(tmp_path, family, joined):
    model = make_model(family, **FAMILIES[family])
    check(tmp_path, model, contents_of(model, ("F32", "F16", "BF16"), joined))


@pytest.mark.parametrize("kind", QUANTIZED)
def test_each_quantised_type(tmp_path, kind):
    model = make_model("llama", **BLOCK_SIZES | {"intermediate_size": 512})
    check(tmp_path, model, contents_of(model, [kind]))


@pytest.mark.parametrize("family", [MOE, HYBRID, HYBRID_MOE, SMOLLM3, GRANITE_MOE])
@pytest.mark.parametrize("joined", [(), JOINED], ids=["apart", "joined"])
def test_a_mixture_of_types(tmp_path, family, joined):
    model = make_model(family, **BLOCK_SIZES | FAMILIES[family])
    check(tmp_path, model, contents_of(model, (*QUANTIZED, "F16"), joined))


def test_smollm3s_layers_with_rope_may_be_listed(tmp_path):
    model = make_model(SMOLLM3, no_rope_layers=[0, 1, 1, 1, 0])
    contents = contents_of(model)
    contents.set("attention.rope_pattern", model.config.no_rope_layers)
    check(tmp_path, model, contents)


def test_granite_may_turn_rope_off_and_leave_out_its_score_scale(tmp_path):
    model = make_model(GRANITE, attention_multiplier=16**-0.5)
    contents = contents_of(model)
    contents.set("rope.scaling.finetuned", False)
    del contents.metadata["granite.attention.scale"]
    model.model.rotary_emb.inv_freq.zero_()
    check(tmp_path, model, contents)


def test_norms_are_not_shifted_twice_in_a_hybrid_without_delta_layers(tmp_path):
    model = make_model(HYBRID, layer_types=["full_attention"] * 4)
    check(tmp_path, model, contents_of(model))


@pytest.mark.parametrize(
    "keys",
    [
        {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0},
        {"rope.scaling.factor": 4.0},
        {"rope.scale_linear": 4.0},
    ],
)
def test_linear_rope_scaling_in_each_spelling(tmp_path, keys):
    model = make_model(rope_parameters={"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0})
    contents = contents_of(model)
    for key, value in keys.items():
        contents.set(key, value)
    check(tmp_path, model, contents)


def test_llama_3_scaling_arrives_as_divisors(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "original_max_position_embeddings": 64}
    model = make_model(
        rope_parameters=rope | {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    )
    divisors = 500.0 ** -(np.arange(12) / 12) / model.model.rotary_emb.inv_freq.numpy()
    contents = contents_of(model)
    contents.tensors["rope_freqs.weight"] = divisors.astype(np.float32), None
    check(tmp_path, model, contents)


def test_divisors_apply_together_with_a_factor(tmp_path):
    model = make_model(rope_parameters={"rope_type": "linear", "rope_theta": 500.0, "factor": 6.0})
    contents = contents_of(model)
    contents.set("rope.scaling.factor", 2.0)
    contents.tensors["rope_freqs.weight"] = np.full(12, 3, np.float32), None
    check(tmp_path, model, contents)


@pytest.mark.parametrize("key", ["expert_weights_norm", "norm_top_k_prob"])
def test_routing_weights_are_not_renormalised_if_the_file_says_so(tmp_path, key):
    model = make_model(MOE, norm_topk_prob=False)
    contents = contents_of(model)
    contents.set(key, False)
    check(tmp_path, model, contents)


def test_splitting_and_an_mtp_block_change_nothing(tmp_path):
    contents = contents_of(make_model(HYBRID))
    expected = logits(contents.write(tmp_path / "whole.gguf"))
    contents.write(tmp_path / "split.gguf", split_max_tensors=20)
    parts = sorted(tmp_path.glob("split-*"))
    assert len(parts) == 3
    assert_array_equal(logits(parts[1]), expected)
    parts[2].unlink()
    assert parts[2].name in refusal(parts[0])

    contents.set("block_count", 5)
    contents.set("nextn_predict_layers", 1)
    last = {n.replace(".2.", ".4."): t for n, t in contents.tensors.items() if ".2." in n}
    contents.tensors |= last | {"blk.4.nextn.eh_proj.weight": (np.ones((64, 128), "f"), None)}
    for norm in ("enorm", "hnorm", "shared_head_norm"):
        contents.tensors[f"blk.4.nextn.{norm}.weight"] = np.ones(64, "f"), None
    assert_array_equal(logits(contents.write(tmp_path / "mtp.gguf")), expected)


def test_quantised_codes_are_never_rounded_again(tmp_path):
    path = contents_of(make_model(**BLOCK_SIZES), ["Q4_0"]).write(tmp_path / "model.gguf")
    assert "4 bits already" in refusal(path, quantize="q8")
    for quantize in ("auto", "q4"):
        assert_array_equal(logits(path, quantize=quantize), logits(path))
    assert "4 bits already" in refusal(path, quantize="q8")
