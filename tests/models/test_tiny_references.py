"""Tiny random models of each family against transformers."""

import json

import numpy as np
import pytest
import torch
import transformers

from support.checkpoints import edit_json, load
from support.tiny import make_model, save_model

IDS = np.random.default_rng(0).integers(0, 300, 100).tolist()

# Only the KV cache is narrower than f32, and the reference rounds its own to f16 too. What is left
# is the rare entry that falls on the other side of a rounding boundary, and moves by one step. Even
# if all did, values would change by 2**-10 of their size at most.
TOLERANCE = 2**-10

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
}


class HalfCache(transformers.DynamicCache):
    def update(self, keys, values, *arguments, **options):
        return super().update(keys.half().float(), values.half().float(), *arguments, **options)


@torch.no_grad()
def reference(model):
    return model(torch.tensor([IDS]), cache=HalfCache()).logits[0].numpy()


def errors(ours, theirs):
    """Relative, for each position."""
    return np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)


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


def rounded(values, bits):
    """To the nearest step, with one scale for each 32 values of a row."""
    groups = values.split(32, dim=-1)
    steps = [group.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1) for group in groups]
    return torch.cat([(g / s).round() * s for g, s in zip(groups, steps, strict=True)], -1)


@pytest.mark.parametrize("name", ["llama", "llama-awkward", "qwen2", "qwen3"])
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
