"""Gemma 4's assistant gives the scores of transformers."""

import pytest

from support.assistant import CLUSTERS, make_assistant
from support.authors import AssistantReference
from support.checkpoints import refusal
from support.draft_scores import GREEDY, LONG, assert_drafts_as_reference, assert_scores_match
from support.llms import load
from support.tiny import GEMMA4, GEMMA4_MOE, make_model, save_model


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
        pytest.param(
            GEMMA4,
            GEMMA4_MOE | {"num_kv_shared_layers": 0},
            SHARED_KEYS,
            {},
            marks=pytest.mark.extended,
        ),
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
