"""Files from llama.cpp's own converter and quantiser give the logits that their weights imply."""

import sys

import gguf
import pytest
import torch

from kapitsa._loading import hub
from support.assistant import make_assistant
from support.building import run
from support.checkpoints import edit_json, refusal
from support.draft_scores import drafted
from support.gguf_layout import adopt
from support.integer_files import save_integers
from support.llms import load
from support.published import pack_experts, wrap_as_multimodal
from support.qwen4 import MtpHead
from support.reference import IDS, TOLERANCE, assert_implied
from support.tiny import (
    GEMMA3,
    GEMMA4,
    GEMMA4_MOE,
    GPT_OSS,
    GRANITE,
    GRANITE_4,
    GRANITE_MOE,
    HYBRID,
    HYBRID_MOE,
    MOE,
    QWEN4_EXP,
    SMOL,
    SMOLLM3,
    YARN,
    longrope,
    make_model,
    make_multimodal,
    save_model,
)
from support.trained import add_mtp_head, save_drafter

# The converter knows pre-tokenizers by a hash of their output, and so not a tiny one.
CONVERT = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
from conversion import gemma, phi
gemma.Gemma4Model.set_vocab = phi.Phi3MiniModel.set_vocab = gemma.TextModel._set_vocab_gpt2
runpy.run_path(sys.argv.pop(1) + "/convert_hf_to_gguf.py", run_name="__main__")
"""
# Qwen's tokenizer classes add a token, and the rest of the vocabulary is padding.
SIZES = {
    "vocab_size": 352,
    "hidden_size": 256,
    "intermediate_size": 256,
    "head_dim": 64,
    "moe_intermediate_size": 256,
}
HYBRID_SIZES = SIZES | {
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "head_dim": 32,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "shared_expert_intermediate_size": 64,
}


def quantize(llama_cpp, source, kind, *flags):
    path = source.with_name(f"{kind}.gguf")
    run(llama_cpp / "build" / "bin" / "llama-quantize", *flags, source, path, kind, "2")
    return path


def types_in(path):
    return {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize(
    ("family", "flags", "kinds"),
    [
        ("llama", ["--fuse-qkv"], {"Q4_0": "Q4_0", "Q4_1": "Q4_1"}),
        ("qwen2", [], {"Q5_0": "Q5_0", "Q5_1": "Q5_1"}),
        (MOE, [], {"Q4_K_M": "Q4_K", "Q8_0": "Q8_0"}),
        (HYBRID, [], {"Q4_K_M": "Q4_K", "Q5_K_M": "Q5_K", "Q6_K": "Q6_K"}),
        (HYBRID_MOE, [], {"Q4_K_M": "Q4_K"}),
        (HYBRID_MOE, ["--fuse-gate-up-exps", "--fuse-qkv"], {"Q5_K_M": "Q5_K"}),
        (SMOLLM3, [], {"Q4_K_M": "Q4_K"}),
        ("llama", [], {"IQ4_XS": "IQ4_XS", "IQ4_NL": "IQ4_NL", "IQ3_S": "IQ3_S"}),
        (MOE, [], {"Q3_K_M": "Q3_K", "Q2_K": "Q2_K", "MXFP4_MOE": "MXFP4"}),
        (GRANITE, [], {"Q4_0": "Q4_0"}),
        (GRANITE_MOE, [], {"Q4_K_M": "Q4_K"}),
        ("granitemoeshared", [], {"Q8_0": "Q8_0"}),
    ],
)
def test_tiny_models(llama_cpp, tmp_path, family, flags, kinds):
    """`kinds` has each recipe, and a type that it must bring."""
    folder, floats = tmp_path / "model", tmp_path / "f32.gguf"
    if family in (HYBRID, HYBRID_MOE):
        published = make_multimodal(family, mtp_num_hidden_layers=1, **HYBRID_SIZES)
        add_mtp_head(save_model(folder, published))
        model = make_model(family, **HYBRID_SIZES)
        model.model, model.lm_head = published.model.language_model, published.lm_head
    else:
        model = make_model(family, norm_topk_prob=True, **SIZES)
        save_model(folder, model)
    options = ["--outtype", "f32", "--outfile", floats, *flags]
    run(sys.executable, "-c", CONVERT, llama_cpp, folder, *options)
    assert_implied(load(floats).logits(IDS), model)
    for recipe, kind in kinds.items():
        path = quantize(llama_cpp, floats, recipe)
        assert kind in types_in(path)
        assert_implied(load(path).logits(IDS), model, adopt(model, path))


def converted(llama_cpp, folder, *flags):
    path = folder / "f32.gguf"
    options = ["--outtype", "f32", "--outfile", path, *flags]
    run(sys.executable, "-c", CONVERT, llama_cpp, folder, *options)
    return path


# A file has no score scale or pattern of layers for Gemma 3, no limit for gpt-oss, and no window
# for Mistral, so these take the published values.
@pytest.mark.parametrize(
    ("family", "config", "wrapper"),
    [
        (
            GEMMA3,
            {"query_pre_attn_scalar": 64, "num_hidden_layers": 7, "layer_types": None},
            "Gemma3",
        ),
        (GEMMA4, {"vocab_size_per_layer_input": 352}, "Gemma4"),
        (GEMMA4, GEMMA4_MOE | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}, None),
        ("gemma4_unified_text", {"attention_k_eq_v": True}, "Gemma4Unified"),
        (GPT_OSS, {"swiglu_limit": 7.0}, None),
        ("mistral", {"sliding_window": None}, None),
        ("ministral3", {}, "Mistral3"),
        ("lfm2", {}, None),
        ("phi3", {"sliding_window": 17}, None),
        ("phi3", longrope(24) | {"partial_rotary_factor": 0.75}, None),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.2}}, None),
    ],
)
def test_families_with_windows_or_stretched_rope(llama_cpp, tmp_path, family, config, wrapper):
    model = make_model(family, **SIZES | config | {"vocab_size": 322})  # Gemma's padding is cut off
    save_model(tmp_path, model)
    if wrapper:
        wrap_as_multimodal(tmp_path, wrapper, "model.language_model.")
    floats = converted(llama_cpp, tmp_path)
    assert_implied(load(floats).logits(IDS), model)
    if family != GPT_OSS:
        path = quantize(llama_cpp, floats, "Q4_K_M")
        assert_implied(load(path).logits(IDS), model, adopt(model, path))


QWEN4_SIZES = HYBRID_SIZES | {"indexer_n_heads": 8, "indexer_head_dim": 32}  # too many heads to tie


def test_qwen4(llama_cpp, tmp_path):
    model = make_model(QWEN4_EXP, **QWEN4_SIZES)
    floats = converted(llama_cpp, save_model(tmp_path, model), "--no-mtp")
    # transformers now renames the sparse layers' type, and the converter then writes only zeros.
    assert "compress_ratios" in refusal(floats)
    ratios = gguf.GGUFReader(floats, "r+").fields["qwen4exp.attention.compress_ratios"]
    ratios.parts[-1][0] = model.config.indexer_compress_ratio
    assert_implied(load(floats).logits(IDS), model)
    for kind in ("f16", "bf16", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "mxfp4"):
        only_table = ["--tensor-type", f"per_layer_token_embd={kind}", "--tensor-type", ".*=f32"]
        path = quantize(llama_cpp, floats, "Q8_0", *only_table)
        assert types_in(path) == {"F32", kind.upper()}
        adopt(model, path)
        assert_implied(load(path).logits(IDS), model)
    for recipe in ("Q4_K_M", "Q4_0"):
        path = quantize(llama_cpp, floats, recipe)
        assert_implied(load(path).logits(IDS), model, adopt(model, path))


def test_qwen4s_mtp_head_in_its_model_and_beside_it(llama_cpp, tmp_path):
    model = make_model(QWEN4_EXP, **QWEN4_SIZES)
    folder = MtpHead(model, **QWEN4_SIZES).add_to(save_model(tmp_path / "Tiny-1B", model))
    edit_json(folder / "config.json", layer_types=QWEN4_SIZES["layer_types"])
    whole = convert(llama_cpp, folder, tmp_path / "whole.gguf")
    head = convert(llama_cpp, folder, tmp_path / "head.gguf", "--mtp")
    assert drafted(whole, head) == drafted(whole, "mtp")
    (tokens, ours), (right, theirs) = (drafted(each, "mtp")[1] for each in (whole, folder))
    assert (tokens, ours) == (right, pytest.approx(theirs, rel=4 * TOLERANCE))


@pytest.mark.parametrize("family", ["lfm2_moe", "lfm3"])
def test_short_convolutions_with_experts(llama_cpp, tmp_path, family):
    model = make_model(family, **SIZES | {"vocab_size": 322})
    assert_implied(load(converted(llama_cpp, save_model(tmp_path, model))).logits(IDS), model)


def test_granite_4_without_mamba(llama_cpp, tmp_path):
    model = make_model(GRANITE_4, **SIZES | {"mamba_d_head": 128})
    save_model(tmp_path, model)
    edit_json(tmp_path / "config.json", layer_types=["attention"] * 2)  # as it is published
    assert_implied(load(converted(llama_cpp, tmp_path)).logits(IDS), model)


@pytest.mark.parametrize(
    ("method", "bits", "shuffled"),
    [("gptq", 4, True), ("gptq_v2", 8, False), ("pack-quantized", 4, False)],
)
def test_it_reads_integer_checkpoints_as_the_tests_write_them(
    llama_cpp, tmp_path, method, bits, shuffled
):
    model = make_model(**SIZES)
    save_integers(tmp_path, model, method, bits, 32, False, torch.float32, shuffled)
    assert_implied(load(converted(llama_cpp, tmp_path)).logits(IDS), model)


def test_gpt_oss_with_mxfp4_experts(llama_cpp, tmp_path):
    model = make_model(GPT_OSS, swiglu_limit=7.0, **SIZES)
    path = converted(llama_cpp, pack_experts(save_model(tmp_path, model), model))
    assert "MXFP4" in types_in(path)
    experts = [name for name in model.state_dict() if name.endswith("_proj")]
    assert_implied(load(path).logits(IDS), model, experts)


def test_smollm2_at_q4_k_m(llama_cpp, tmp_path, smol, check_smol):
    script, floats = llama_cpp / "convert_hf_to_gguf.py", tmp_path / "bf16.gguf"
    run(sys.executable, script, hub.fetch(SMOL), "--outtype", "bf16", "--outfile", floats)
    path = quantize(llama_cpp, floats, "Q4_K_M")
    llm = load(path)
    ids = check_smol(llm)
    assert_implied(llm.logits(ids), smol, adopt(smol, path), ids)


def convert(llama_cpp, folder, out, *flags):
    options = ["--outtype", "f32", "--outfile", out, *flags]
    run(sys.executable, "-c", CONVERT, llama_cpp, folder, *options)
    return out


@pytest.mark.parametrize("kind", ["dflash", "dflash2", "dspark"])
def test_a_block_drafter_drafts_as_its_checkpoint_does(llama_cpp, tmp_path, kind):
    target = save_model(
        tmp_path / "target", make_model("qwen3", num_hidden_layers=4, vocab_size=352)
    )
    folder = save_drafter(tmp_path / "drafter", target, kind)
    path = convert(llama_cpp, folder, tmp_path / "drafter.gguf", "--target-model-dir", target)
    assert drafted(target, path) == drafted(target, folder)


@pytest.mark.parametrize("family", [HYBRID, HYBRID_MOE])
def test_an_mtp_head_beside_its_model(llama_cpp, tmp_path, family):
    published = make_multimodal(family, mtp_num_hidden_layers=1, **HYBRID_SIZES)
    folder = add_mtp_head(save_model(tmp_path / "Tiny-1B", published))
    whole = convert(llama_cpp, folder, tmp_path / "whole.gguf")
    (both := tmp_path / "both").mkdir()
    [model] = convert(llama_cpp, folder, both, "--no-mtp").iterdir()
    convert(llama_cpp, folder, both, "--mtp")
    assert drafted(model, "mtp") == drafted(whole, "mtp")


def test_gemma_4s_assistant_beside_its_model(llama_cpp, tmp_path):
    model = make_model(GEMMA4, vocab_size=322, vocab_size_per_layer_input=322)
    target = save_model(tmp_path / "target", model)
    folder = save_model(tmp_path / "assistant", make_assistant(model, {"vocab_size": 322}))
    path = convert(llama_cpp, target, tmp_path / "gemma-4-tiny-F32.gguf")
    convert(llama_cpp, folder, tmp_path / "mtp-gemma-4-tiny-assistant.gguf")
    assert drafted(path, "mtp") == drafted(path, folder)
