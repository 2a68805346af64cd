"""Trained drafters that do not fit, are not implemented, or are never right."""

import pytest
import torch

from support.checkpoints import IDS, edit_json, edit_tensors, refusal
from support.llms import load, set_clock
from support.tiny import VOCABULARY, make_model, save_model
from support.trained import KINDS, save_drafter

OPTIONS = {"max_tokens": 40, "ignore_eos": True}
SPECULATORS = {"speculators_model_type": "dspark", "sample_from_anchor": True}


@pytest.mark.parametrize(
    ("changes", "causes"),
    [
        ({"hidden_size": 96}, ["hidden size of 96", "is 64"]),
        ({"target_layer_ids": [0, 5]}, ["layer 5", "2 layers"]),
        ({"num_target_layers": 36}, ["36 layers", "has 2"]),
        ({"vocab_size": 300}, ["300 tokens", "320"]),
        ({"vocab_size": 2000}, ["2000 tokens", "320"]),
        ({"vocab_size": 352, "mask_token_id": 330}, ["330", "320 tokens"]),
    ],
    ids=str,
)
def test_a_misfit_is_refused_with_both_values(tiny, tmp_path, changes, causes):
    message = refusal(tiny, draft=save_drafter(tmp_path, tiny, **changes))
    assert all(cause in message for cause in [f"{tmp_path} cannot draft", *causes]), message


@pytest.mark.parametrize("target_is_padded", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_padding_alone_is_no_misfit(tiny, tmp_path, kind, target_is_padded):
    padded = save_model(tmp_path / "padded", make_model(vocab_size=VOCABULARY + 32))
    target, other = (padded, tiny) if target_is_padded else (tiny, padded)
    llm = load(target, draft=save_drafter(tmp_path / "drafter", other, kind))
    prompt = [*IDS, VOCABULARY + 5] if target_is_padded else IDS
    reply = llm.generate(prompt, rows=16, trace=True, **OPTIONS)
    assert reply.tokens == llm.generate(prompt, speculate=False, **OPTIONS).tokens
    assert 0 < max(max(item.tree.tokens[1:]) for item in reply.rounds) < VOCABULARY


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"attention_sink_bias": True}, "attention_sink_bias"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"rope_is_neox_style": False}, "rope_is_neox_style"),
        ({"architectures": ["Qwen35DSparkModel"]}, "Qwen35DSparkModel"),
        ({"architectures": ["Gemma4DSparkModel"], "model_type": "gemma4"}, "gemma4"),
        ({"architectures": ["EagleLlamaForCausalLM"]}, "EagleLlama"),
        ({"speculators_model_type": "peagle"}, "peagle"),
        ({"dflash_config": {"projector_type": "domino"}}, "domino"),
        ({"markov_head_type": "lstm"}, "lstm"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"target_hidden_size": 128}, "target_hidden_size"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"quantization_config": {"quant_method": "modelopt"}}, "modelopt"),
        ({"rope_theta": ...}, "has no rope_theta"),
        ({"block_size": ...}, "has no block_size"),
        ({"mask_token_id": ...}, "has no mask_token_id"),
        ({"sliding_window": ...}, "has no sliding_window"),
        ({"target_layer_ids": ..., "num_target_layers": ...}, "has no target_layer_ids"),
        ({"speculators_model_type": "dspark"}, "sample_from_anchor"),
        ({"block_size": 65}, "block_size"),
        ({"target_layer_ids": []}, "target_layer_ids"),
        ({"target_layer_ids": [0, 1]}, "fc.weight"),
        ({"markov_head_type": "gated"}, "gate_proj.weight is missing"),
        ({"markov_rank": 0}, "confidence_head.proj.weight"),
        (SPECULATORS | {"draft_vocab_size": 100}, "lm_head.weight is missing"),
    ],
    ids=str,
)
def test_a_variant_or_a_missing_value_is_named(tiny, tmp_path, changes, cause):
    edit_json(save_drafter(tmp_path, tiny, "dspark") / "config.json", **changes)
    assert cause in refusal(tiny, draft=tmp_path).replace(str(tmp_path), "")


def test_a_tensor_without_a_place_is_named(tiny, tmp_path):
    name = "layers.0.self_attn.attention_sink_bias"
    edit_tensors(save_drafter(tmp_path, tiny), {name: torch.zeros(6)})
    assert name in refusal(tiny, draft=tmp_path)


def test_a_reduced_vocabulary_must_lie_within_the_whole(tiny, tmp_path):
    save_drafter(tmp_path, tiny, draft_vocab_size=100)
    edit_tensors(tmp_path, {"lm_head.weight": torch.ones(100, 64), "d2t": torch.full((100,), 221)})
    assert "d2t leads outside" in refusal(tiny, draft=tmp_path)


def test_a_drafter_is_no_target(tiny, tmp_path):
    assert "give it as draft" in refusal(save_drafter(tmp_path, tiny))


@pytest.mark.parametrize("accept", ["match", "ratio"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_drafter_whose_values_overflow_offers_nothing(tiny, tmp_path, kind, accept):
    huge = {"norm.weight": torch.full((64,), 3e38), "lm_head.weight": torch.full((320, 64), 1e9)}
    edit_tensors(save_drafter(tmp_path, tiny, kind), huge)
    llm, options = load(tiny, draft=tmp_path), OPTIONS | {"temperature": 1.0, "seed": 0}
    reply = llm.generate(IDS, rows=8, accept=accept, **options)
    assert reply.tokens == llm.generate(IDS, speculate=False, **options).tokens
    assert reply.stats.drafted == 0


@pytest.mark.parametrize("accept", ["match", "ratio"])
@pytest.mark.parametrize("kind", KINDS)
def test_near_zero_acceptance_is_reported_and_not_paid_for(tiny, tmp_path, home, kind, accept):
    """Its first choice is tested in every round that asks it, and asking takes time."""
    llm = set_clock(load(tiny, draft=save_drafter(tmp_path / "d", tiny, kind)))
    options = {"max_tokens": 1000, "ignore_eos": True, "temperature": 0.3, "seed": 0}
    stats = llm.generate(IDS, accept=accept, **options).stats
    right, tested = stats.first_choices[str(tmp_path / "d")]
    assert f"right {right} times in {tested}" in stats.warning
    assert tested < 0.1 * stats.rounds


def test_a_drafter_that_is_right_gets_no_warning(tiny):
    stats = load(tiny, draft=tiny).generate(IDS, rows=4, **OPTIONS).stats
    assert stats.first_choices[str(tiny)][1] > 8
    assert stats.warning is None
