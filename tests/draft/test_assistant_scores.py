"""Gemma 4's assistant gives the scores of transformers."""

import pytest
import torch
import transformers

from parts.authors import AssistantReference
from support.checkpoints import refusal
from support.draft_scores import GREEDY, LONG, assert_drafts_as_reference, assert_scores_match
from support.llms import VOCABULARY, load
from support.tiny import GEMMA4, GEMMA4_MOE, make_model, save_model
from support.trained import random_tensor

CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 16, "centroid_intermediate_top_k": 5}


@torch.no_grad()
def make_assistant(target, text_changes=None, **changes):
    text = {
        "model_type": target.config.model_type,
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 24,
        "global_head_dim": 48,
        "sliding_window": target.config.sliding_window,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
    } | (text_changes or {})
    kind = target.config.model_type.replace("_text", "_assistant")
    settings = {"text_config": text, "backbone_hidden_size": 64} | changes
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    random = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith("token_ordering"):
            tensor.copy_(torch.randperm(VOCABULARY, generator=random))
        else:
            tensor.copy_(random_tensor(name, tensor.shape, random) + name.endswith("scalar"))
            if name.endswith("q_norm.weight"):
                tensor *= 0.2  # scores are not scaled, and a sharp softmax magnifies rounding
    return model


def prepare(tmp_path, target, *text_changes, **changes):
    assistant = make_assistant(target, *text_changes, **changes)
    draft = save_model(tmp_path / "assistant", assistant, tokenizer=False)
    return save_model(tmp_path / "target", target), draft, AssistantReference(assistant, target)


def test_its_scores_over_rounds_and_depths(tmp_path):
    target = make_model(GEMMA4)
    assert_drafts_as_reference(*prepare(tmp_path, target), target)


SHARED_KEYS = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}


@pytest.mark.parametrize(
    ("family", "target_changes", "text_changes", "changes"),
    [
        (GEMMA4, {}, {}, CLUSTERS),
        (GEMMA4, GEMMA4_MOE | {"num_kv_shared_layers": 0}, SHARED_KEYS, {}),
        ("gemma4_unified_text", {}, {}, {"tie_word_embeddings": False}),
    ],
    ids=["clusters", "experts", "unified"],
)
def test_a_variant_after_a_cache_hit(tmp_path, family, target_changes, text_changes, changes):
    target = make_model(family, **target_changes)
    folder, draft, reference = prepare(tmp_path, target, text_changes, **changes)
    llm = load(folder, draft, cache_mb=16)
    llm.generate(LONG[:-5], max_tokens=1, speculate=False)
    reply = llm.generate(LONG, rows=5, chain=True, max_tokens=5, **GREEDY)
    assert reply.stats.cached_tokens > 0
    assert max(assert_scores_match(reference, target, LONG, reply)) == 4


@pytest.mark.parametrize(
    ("text_changes", "changes", "message"),
    [
        ({}, {"backbone_hidden_size": 96}, "for a hidden size of 96, but the target's is 64"),
        ({"head_dim": 16}, {}, "2 key heads of 16 in sliding layers, but the target has 2 of 24"),
    ],
)
def test_a_misfit_names_both_values(tmp_path, text_changes, changes, message):
    folder, draft, _ = prepare(tmp_path, make_model(GEMMA4), text_changes, **changes)
    assert message in refusal(folder, draft=draft)


def test_a_target_without_sliding_layers_is_refused(tiny, tmp_path):
    _, draft, _ = prepare(tmp_path, make_model(GEMMA4))
    assert "a sliding attention layer, but the target has none" in refusal(tiny, draft=draft)
    assert "is a drafter" in refusal(draft)
