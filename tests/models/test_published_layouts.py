"""Configs and tensors as they are published, where that is not how transformers saves them now."""

import math

import pytest
import torch

from support.checkpoints import edit_json, read_tensors, write_tensors
from support.llms import load
from support.published import pack_experts, wrap_as_multimodal
from support.reference import IDS, assert_implied, reference
from support.tiny import (
    GEMMA3,
    GEMMA4,
    GEMMA4_MOE,
    GPT_OSS,
    YARN,
    longrope,
    make_model,
    make_tokenizer,
    save_model,
)


def saved(folder, model, **changes):
    edit_json(save_model(folder, model, tokenizer=False) / "config.json", **changes)
    return folder


@pytest.mark.parametrize(
    ("family", "config", "wrapper", "prefix"),
    [
        (GEMMA3, {}, "Gemma3", "language_model.model."),
        (GEMMA4, {}, "Gemma4", "model.language_model."),
        ("gemma4_unified_text", {}, "Gemma4Unified", "model.language_model."),
        ("ministral3", {"tie_word_embeddings": True}, "Mistral3", "language_model.model."),
        ("mistral", {}, "Mistral3", "language_model.model."),
    ],
)
def test_the_text_model_of_a_multimodal_one(tmp_path, family, config, wrapper, prefix):
    model = make_model(family, **config)
    wrap_as_multimodal(saved(tmp_path, model), wrapper, prefix)
    assert_implied(load(tmp_path).logits(IDS), model)


def test_gemma3_with_flat_keys_and_without_its_defaults(tmp_path):
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
    own = {"query_pre_attn_scalar": 256, "num_hidden_layers": 7, "layer_types": None}
    model = make_model(GEMMA3, **sizes | own)
    absent = dict.fromkeys([*sizes, "query_pre_attn_scalar", "layer_types", "rope_parameters"], ...)
    scaling = {"rope_type": "linear", "factor": 8.0}
    saved(tmp_path, model, **absent, rope_scaling=scaling, tie_word_embeddings=...)
    assert_implied(load(tmp_path).logits(IDS), model)


def test_gemma4_with_global_sizes_and_the_unused_keys_of_shared_layers(tmp_path):
    model = make_model(GEMMA4, **GEMMA4_MOE)
    older = {"global_head_dim": 48, "num_global_key_value_heads": 1}
    file = saved(tmp_path, model, per_layer_config=..., **older) / "model.safetensors"
    unused = {f"model.layers.3.self_attn.{x}_proj.weight": torch.ones(48, 64) for x in "kv"}
    write_tensors(file, read_tensors(file) | unused)
    assert_implied(load(tmp_path).logits(IDS), model)


def test_gpt_oss_keeps_its_mxfp4_experts(tmp_path):
    model = make_model(GPT_OSS, intermediate_size=96)
    llm = load(pack_experts(saved(tmp_path, model), model), quantize="none")
    assert_implied(llm.logits(IDS), model, [n for n in model.state_dict() if n.endswith("_proj")])


def test_mistral_slides_unless_its_window_is_null(tmp_path):
    def kv_bytes(window):
        model = make_model("mistral", max_position_embeddings=10**5)
        runtime = load(saved(tmp_path, model, sliding_window=window))._runtime
        return runtime.model.kv_bytes(runtime.backend, 10**5)

    assert kv_bytes(...) == kv_bytes(4096) < kv_bytes(None) / 20


@pytest.mark.parametrize("length", [9, 32, 33])
def test_longrope_takes_its_table_by_the_length_of_the_text(tmp_path, length):
    model = make_model("phi3", **longrope(8))
    assert_implied(load(saved(tmp_path, model)).logits(IDS[:length]), model, ids=IDS[:length])


@pytest.mark.parametrize("length", [20, 32])
def test_a_reply_that_outgrows_the_short_table_goes_on_with_the_long_one(tmp_path, length):
    model = make_model("phi3", **longrope(8))
    folder, text = saved(tmp_path, model), IDS[:length]
    for _ in range(24):
        text.append(int(reference(model, ids=text)[-1].argmax()))
    llm = load(folder, draft=folder)
    for options in ({"speculate": False}, {"rows": 8}, {}):
        for start in (length, 40):  # the cache has the same tokens under each table
            reply = llm.generate(
                text[:start], max_tokens=len(text) - start, ignore_eos=True, **options
            )
            assert reply.tokens == text[start:]


def test_an_attn_factor_multiplies_yarns_amplitude(tmp_path):
    model = make_model("qwen3", rope_parameters=YARN | {"attention_factor": 1.0})
    undoing = {"attn_factor": 1 / (1 + 0.1 * math.log(YARN["factor"]))}
    assert_implied(load(saved(tmp_path, model, rope_parameters=YARN | undoing)).logits(IDS), model)


def test_turning_yarn_on_extends_the_context(tmp_path):
    model = make_model("qwen3", max_position_embeddings=32)
    assert load(saved(tmp_path, model, rope_scaling=YARN))._runtime.context == 32 * 64


@pytest.mark.parametrize(
    ("family", "ending", "other"),
    [
        (GEMMA3, "<end_of_turn>", "<start_of_turn>"),
        (GEMMA4, "<|tool_response>", "<tool_call|>"),
        (GPT_OSS, "<|call|>", "<|end|>"),
        ("phi3", "<|end|>", "<|user|>"),
    ],
)
def test_a_familys_end_tokens_need_no_config(tmp_path, family, ending, other):
    tokenizer = make_tokenizer(size=300)
    tokenizer.add_special_tokens({"extra_special_tokens": [ending, other]})
    llm = load(save_model(tmp_path, make_model(family), tokenizer=tokenizer))
    for token, finish in ((ending, "stop"), (other, "length")):
        forced = {tokenizer.convert_tokens_to_ids(token): 100}
        assert llm.generate([5], max_tokens=3, logit_bias=forced).finish_reason == finish


def test_a_tokenizer_may_have_a_token_beyond_the_embedding(tmp_path):
    """As the image token is in the Gemma 3 models that see no images."""
    model, tokenizer = make_model(GEMMA3), make_tokenizer()
    extra = range(len(tokenizer), model.config.vocab_size + 1)
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<image{n}>" for n in extra]})
    assert len(tokenizer) > model.config.vocab_size
    llm = load(save_model(tmp_path, model, tokenizer=tokenizer))
    assert_implied(llm.logits(IDS), model)
    assert len(llm.generate("a", max_tokens=3, min_tokens=3, temperature=1, seed=1).tokens) == 3


@pytest.mark.parametrize(("family", "wrapper"), [("lfm2", "Lfm2Vl"), ("lfm3", "Lfm3Vl")])
def test_lfm_inside_a_multimodal_checkpoint(tmp_path, family, wrapper):
    model = make_model(family)
    wrap_as_multimodal(saved(tmp_path, model), wrapper, "model.language_model.")

    assert_implied(load(tmp_path).logits(IDS), model)


def test_lfm2s_first_configs(tmp_path):
    model = make_model("lfm2")
    older = {"layer_types": ..., "full_attn_idxs": [2], "intermediate_size": 9, "block_ff_dim": 112}
    assert_implied(load(saved(tmp_path, model, **older)).logits(IDS), model)
