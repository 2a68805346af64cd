"""The logprobs of a given text, and the way back from ids to text."""

import numpy as np
import pytest
import torch

from kapitsa import KapitsaError
from support.llms import PROMPT, VOCABULARY, load
from support.reference import IDS, TOLERANCE, reference
from support.tiny import make_model, make_tokenizer


def test_scores_are_those_of_transformers(plain):
    logits = reference(make_model())[:-1]
    theirs = torch.log_softmax(torch.tensor(logits[:, :VOCABULARY]), -1).numpy()
    expected = theirs[np.arange(len(IDS) - 1), IDS[1:]]
    # A logprob is the difference of two values, each as exact as a logit.
    assert plain.score(IDS) == pytest.approx(
        expected, abs=2 * TOLERANCE * float(np.abs(logits).max())
    )


@pytest.mark.parametrize("alternatives", [0, 3, 40])
def test_scores_have_the_bits_of_a_reply(plain, alternatives):
    options = {"max_tokens": 150, "temperature": 2.0, "seed": 1, "ignore_eos": True}
    reply = plain.generate(PROMPT, logprobs=alternatives, **options)
    scores = list(plain._runtime.score(PROMPT + reply.tokens, alternatives))
    assert scores[len(PROMPT) - 1 :] == reply.logprobs


@pytest.mark.parametrize("prompt", ["the tree of guesses", [{"role": "user", "content": "a"}]])
def test_any_prompt_can_be_scored(plain, prompt):
    ids = plain.tokenize(prompt)
    assert plain.score(prompt) == plain.score(ids)
    assert len(plain.score(prompt)) == len(ids) - 1
    assert plain.score(ids[:1]) == []


def test_a_scored_text_may_fill_the_context(tiny):
    llm = load(tiny, max_context=len(IDS))
    assert len(llm.score(IDS)) == len(IDS) - 1
    for prompt in ([*IDS, 1], "the tree " * 10**6):
        with pytest.raises(KapitsaError, match=r"too long: 101 tokens|too long: .* or more"):
            llm.score(prompt)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [("", "empty"), ([1, VOCABULARY], "token id must be from 0 to 319"), ([-1], "token id")],
)
def test_a_bad_text_is_not_scored(plain, prompt, message):
    with pytest.raises(KapitsaError, match=message):
        plain.score(prompt)


def test_ids_come_back_as_text(plain):
    ids = plain.tokenize([{"role": "user", "content": "café ☃"}])
    assert plain.detokenize(ids) == make_tokenizer().decode(ids, skip_special_tokens=False)
    assert "café ☃" in plain.detokenize(iter(ids))
    assert plain.detokenize([]) == ""
    for bad in ([VOCABULARY], [-1], "text", [1.5]):
        with pytest.raises(KapitsaError, match="must be"):
            plain.detokenize(bad)
