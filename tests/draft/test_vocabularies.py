"""Draft models whose tables differ from the target's only in size."""

import pytest
import torch

from support.checkpoints import EMBEDDING, HEAD, IDS, edit_json, edit_tensors, read_tensors, refusal
from support.llms import load
from support.tiny import VOCABULARY, make_model, save_model

OPTIONS = {"max_tokens": 48, "ignore_eos": True}


@pytest.fixture
def padded(folder):
    """The tiny model with 32 more ids than tokens. They are sometimes its first choice."""
    tensors = read_tensors(folder / "model.safetensors")
    names = (HEAD, EMBEDDING)
    edit_tensors(folder, {n: torch.cat([tensors[n], -1.2 * tensors[n][:32]]) for n in names})
    edit_json(folder / "config.json", vocab_size=VOCABULARY + 32)
    return folder


@pytest.mark.parametrize("target_is_padded", [True, False])
def test_a_difference_of_padding_alone_is_accepted_and_never_chosen(tiny, padded, target_is_padded):
    target, draft = (padded, tiny) if target_is_padded else (tiny, padded)
    llm = load(target, draft=draft)
    reply = llm.generate(IDS, rows=8, **OPTIONS)
    assert reply.tokens == llm.generate(IDS, speculate=False, **OPTIONS).tokens
    assert reply.stats.accepted > 0
    assert max(reply.tokens) < VOCABULARY
    best = llm.logits(IDS + reply.tokens)[len(IDS) - 1 : -1].argmax(axis=1)
    assert (best.max() >= VOCABULARY) == target_is_padded


def test_without_a_tokenizer_the_sizes_must_agree(tiny, tmp_path):
    other = save_model(tmp_path, make_model(vocab_size=352), tokenizer=False)
    assert "352 tokens against the target's 320" in refusal(tiny, draft=other)
