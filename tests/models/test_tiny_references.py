"""Tiny random models of each family against transformers."""

import json

import numpy as np
import pytest
import torch

from support.checkpoints import edit_json, read_tensors, write_tensors
from support.llms import load
from support.reference import IDS, TOLERANCE, errors, is_matrix, median_margin, reference, rounded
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
    LFM2,
    LFM2_MOE,
    LFM3,
    MOE,
    SMOLLM3,
    YARN,
    longrope,
    make_model,
    save_model,
)

AWKWARD = {
    "vocab_size": 301,
    "hidden_size": 54,
    "intermediate_size": 77,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 10,
}
MODELS = {
    "llama": ("llama", {}),
    "llama-attention-bias": ("llama", {"attention_bias": True}),
    "llama-mlp-bias": ("llama", {"mlp_bias": True}),
    "llama-mha": ("llama", {"num_key_value_heads": 4}),
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama-epsilon": ("llama", {"rms_norm_eps": 0.1}),
    "llama-awkward": ("llama", AWKWARD | {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", {}),
    "qwen2-awkward": ("qwen2", AWKWARD | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {}),
    "qwen3-bias": ("qwen3", {"attention_bias": True, "head_dim": 128}),
    "qwen3-awkward": ("qwen3", AWKWARD),
    "moe": (MOE, {}),
    "moe-renormalised": (MOE, {"norm_topk_prob": True, "num_experts_per_tok": 3}),
    "moe-every-expert": (MOE, AWKWARD | {"num_experts_per_tok": 6, "moe_intermediate_size": 13}),
    "moe-dense-layers": (
        MOE,
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "hybrid": (HYBRID, {}),
    "hybrid-tied-bias": (HYBRID, {"tie_word_embeddings": True, "attention_bias": True}),
    "hybrid-epsilon": (HYBRID, {"rms_norm_eps": 0.1}),
    "hybrid-equal-heads": (HYBRID, {"linear_num_value_heads": 2, "linear_conv_kernel_dim": 2}),
    "hybrid-awkward": (
        HYBRID,
        AWKWARD | {"head_dim": 34, "linear_key_head_dim": 7, "linear_value_head_dim": 19},
    ),
    "hybrid-moe": (HYBRID_MOE, {}),
    "smollm3": (SMOLLM3, {}),
    "smollm3-listed": (SMOLLM3, {"no_rope_layers": [0, 1, 0, 0, 1], "tie_word_embeddings": False}),
    "smollm3-no-rope-at-all": (SMOLLM3, {"no_rope_layer_interval": 1, "mlp_bias": True}),
    "granite": (GRANITE, {}),
    "granite-biased-tied": (
        GRANITE,
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "granite-moe": (GRANITE_MOE, {}),
    "granite-moe-shared": ("granitemoeshared", {}),
    "gemma3": (GEMMA3, {}),
    "gemma3-biased-untied": (
        GEMMA3,
        {"attention_bias": True, "tie_word_embeddings": False, "final_logit_softcapping": None},
    ),
    "gemma3-yarn": (GEMMA3, {"rope_scaling": YARN, "sliding_window": 67}),
    "gemma4": (GEMMA4, {}),
    "gemma4-moe": (
        GEMMA4,
        GEMMA4_MOE | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0},
    ),
    "gemma4-everything": (GEMMA4, GEMMA4_MOE | {"global_head_dim": 512}),
    "gemma4-unified": ("gemma4_unified_text", {"attention_k_eq_v": True}),
    "gpt-oss": (GPT_OSS, {}),
    "gpt-oss-awkward": (GPT_OSS, AWKWARD | {"swiglu_alpha": 1.1, "sliding_window": 1}),
    "mistral": ("mistral", {}),
    "mistral-without-window": ("mistral", {"sliding_window": None}),
    "ministral": ("ministral", {}),
    "ministral3": ("ministral3", {}),
    "phi3": ("phi3", {"sliding_window": 17}),
    "granite4": (GRANITE_4, {}),
    "granite4-experts-no-rope": (
        GRANITE_4,
        {"num_local_experts": 6, "num_experts_per_tok": 2, "position_embedding_type": None},
    ),
    "lfm2": (LFM2, {}),
    "lfm2-biased": (
        LFM2,
        {
            "conv_bias": True,
            "conv_L_cache": 2,
            "block_auto_adjust_ff_dim": False,
            "tie_word_embeddings": False,
        },
    ),
    "lfm2-experts": (LFM2_MOE, {"routed_scaling_factor": 1.7}),
    "lfm2-experts-plain": (LFM2_MOE, {"use_expert_bias": False, "norm_topk_prob": False}),
    "lfm3": (LFM3, {}),
    "lfm3-plain": (LFM3, {"use_sandwich_norm": False, "use_attention_gate": False}),
    "phi3-longrope": ("phi3", longrope(8)),
    "phi3-longrope-unstretched": ("phi3", longrope(8, original=2048, kind="su")),
    "phi4-mini": ("phi3", longrope(6) | {"partial_rotary_factor": 0.75}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": YARN | {"mscale": 1.5, "mscale_all_dim": 0.5}}),
    "qwen3-yarn-amplitude": ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.2}}),
    "hybrid-yarn": (HYBRID, {"rope_parameters": YARN | {"partial_rotary_factor": 0.25}}),
}
SCALINGS = {
    "default": {},
    "linear": {"factor": 4.0},
    # Of the 12 frequencies, some are kept, some blended and some slowed.
    "llama3": {
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
    "yarn": {"factor": 32.0, "original_max_position_embeddings": 64},
}


@pytest.mark.parametrize("name", MODELS)
def test_logits_match(tmp_path, name):
    family, config = MODELS[name]
    model = make_model(family, **config)
    ours = load(save_model(tmp_path, model, tokenizer=False)).logits(IDS)
    assert errors(ours, reference(model)).max() < TOLERANCE


@pytest.mark.parametrize("kind", SCALINGS)
@pytest.mark.parametrize("form", ["nested", "rope_type", "type"])
def test_rope_settings_are_read_in_every_form(tmp_path, kind, form):
    theta = {"rope_theta": 500.0}
    model = make_model(rope_parameters={"rope_type": kind} | theta | SCALINGS[kind])
    config = save_model(tmp_path, model, tokenizer=False) / "config.json"
    assert "rope_parameters" in json.loads(config.read_text())
    if form != "nested":
        edit_json(config, rope_parameters=..., rope_scaling={form: kind} | SCALINGS[kind], **theta)
    assert errors(load(tmp_path).logits(IDS), reference(model)).max() < TOLERANCE

    edit_json(config, rope_parameters=..., rope_scaling=None, **theta)
    if kind == "default":
        edit_json(config, rope_theta=...)
    assert errors(load(tmp_path).logits(IDS), reference(model)).max() > 10 * TOLERANCE


@pytest.mark.parametrize(("family", "head_size"), [("llama", 16), ("qwen2", 16), ("qwen3", 128)])
def test_keys_that_older_configs_lack_take_their_defaults(tmp_path, family, head_size):
    model = make_model(family, head_dim=head_size, num_key_value_heads=4)
    absent = ["head_dim", "rope_parameters", "layer_types", "rms_norm_eps", "architectures"]
    config = save_model(tmp_path, model, tokenizer=False) / "config.json"
    edit_json(config, num_key_value_heads=None, **dict.fromkeys(absent, ...))
    assert errors(load(tmp_path).logits(IDS), reference(model)).max() < TOLERANCE


@pytest.mark.parametrize("interval", [2, ...])
def test_smollm3_without_its_list_of_layers_takes_the_defaults(tmp_path, interval):
    model = make_model(SMOLLM3, no_rope_layer_interval=4 if interval is ... else interval)
    absent = dict.fromkeys(["no_rope_layers", "rope_parameters", "tie_word_embeddings"], ...)
    config = save_model(tmp_path, model, tokenizer=False) / "config.json"
    edit_json(config, no_rope_layer_interval=interval, **absent)
    assert errors(load(tmp_path).logits(IDS), reference(model)).max() < TOLERANCE


def test_granites_experts_are_read_under_the_librarys_own_names_too(tmp_path):
    model = make_model(GRANITE_MOE)
    file = save_model(tmp_path, model, tokenizer=False) / "model.safetensors"
    assert "model.layers.0.block_sparse_moe.input_linear.weight" in read_tensors(file)
    write_tensors(file, model.state_dict())
    assert errors(load(tmp_path).logits(IDS), reference(model)).max() < TOLERANCE


@pytest.mark.parametrize("name", ["llama", "llama-awkward", "qwen2", "qwen3", "smollm3", "granite"])
@pytest.mark.parametrize("bits", [8, 4])
def test_quantising_costs_no_more_than_plain_rounding(tmp_path, name, bits):
    """The bound is transformers' own error with weights and activations rounded as coarsely.

    That is another draw of like noise. Taken as one sample for each position, the ratio of two such
    means has a deviation of sqrt(2 / positions), and three of those are allowed.
    """
    family, config = MODELS[name]
    model = make_model(family, **config)
    exact = reference(model)
    ours = load(save_model(tmp_path, model, tokenizer=False), quantize=f"q{bits}").logits(IDS)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            module.weight.data = rounded(module.weight.data, bits)
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], 8))
    bound = errors(reference(model), exact).mean() * (1 + 3 * (2 / len(IDS)) ** 0.5)
    assert TOLERANCE < errors(ours, exact).mean() < bound


@pytest.mark.parametrize("family", [MOE, HYBRID, HYBRID_MOE, GRANITE_MOE, GEMMA4])
@pytest.mark.parametrize("bits", [8, 4])
def test_quantising_experts_and_delta_layers_costs_no_more_either(tmp_path, family, bits):
    model = make_model(family)
    exact = reference(model)
    ours = load(save_model(tmp_path, model, tokenizer=False), quantize=f"q{bits}").logits(IDS)
    names = [name for name, values in model.named_parameters() if is_matrix(name, values)]
    for name in names:
        model.get_parameter(name).data = rounded(model.get_parameter(name).data, bits)
    bound = np.median(errors(reference(model, names), exact)) * median_margin(len(IDS))
    assert TOLERANCE < np.median(errors(ours, exact)) < bound
