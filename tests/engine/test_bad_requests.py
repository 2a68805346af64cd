"""A bad request gets one line that names the cause, and the next request works."""

import math

import numpy as np
import pytest

import kapitsa
from support.checkpoints import refusal_of
from support.llms import PROMPT, engine_of, load

BAD_OPTIONS = {
    "max_tokens": [0, -1, 1.5, "3", True, 2**40, 10**5000],
    "temperature": [-0.1, math.nan, math.inf, "hot", True, 10**5000],
    "top_k": [-1, 2.0],
    "top_p": [0, 1.01, math.nan],
    "min_p": [-0.1, 1.1],
    "seed": [-1, 2**64, 0.5, 10**5000],
    "repetition_penalty": [0, -1, math.inf],
    "presence_penalty": [math.nan, 1e9],
    "frequency_penalty": [-math.inf, []],
    "stop": ["", ["a", ""], [3], 3, b"a", "\ud800"],
    "logprobs": [-1, 101, True],
    "ignore_eos": [1, "yes"],
    "speculate": [0],
    "rows": [0, 65, 2.5],
    "trace": ["no"],
    "cache_salt": ["", 5, b"a", "\ud800", "a" * 4097],
    "cache_prompt": [0, "false"],
    "logit_bias": [[5], {320: 1}, {-1: 1}, {"a": 1}, {5: 101}, {5: math.nan}, {5: "1"}, {2**40: 1}],
    "min_tokens": [-1, 1.5, True],
    "stop_token_ids": [5, [320], [-1], ["5"]],
}


@pytest.mark.parametrize("name", BAD_OPTIONS)
def test_a_bad_option_is_named_before_any_work(llm, name):
    for value in BAD_OPTIONS[name]:
        message = refusal_of(llm.generate, PROMPT, **{name: value})
        assert name in message
        assert refusal_of(llm.stream, PROMPT, **{name: value}) == message
        assert refusal_of(llm.generate_batch, [PROMPT], **{name: value}) == message
        assert refusal_of(llm.generate_batch, [], **{name: value}) == message


def test_an_unknown_option_gets_a_hint(plain):
    assert "did you mean temperature" in refusal_of(plain.generate, PROMPT, temprature=1)
    assert "max_tokens" in refusal_of(plain.generate, PROMPT, xyz=None)


def test_rows_are_not_ignored_when_nothing_can_fill_them(llm, plain):
    assert "no drafter" in refusal_of(plain.generate, PROMPT, rows=4)
    assert "turned off" in refusal_of(llm.generate, PROMPT, rows=4, speculate=False)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        ([5, 320], "320"),
        ([-1], "-1"),
        ([2**31], "out of range"),
        ([1.0], "whole number"),
        (["hello"], "whole number"),
        ([[1, 2]], "whole number"),
        (np.array(3), "prompt"),
        (None, "prompt"),
        (b"bytes", "prompt"),
        (bytearray(b"bytes"), "prompt"),
        ({5, 6}, "prompt"),
        ({"role": "user", "content": "hi"}, "prompt"),
        ("a\ud800", "Unicode"),
        ([5] * 2048, "too long"),
    ],
)
def test_a_bad_prompt_is_refused(plain, prompt, cause):
    assert cause in refusal_of(plain.generate, prompt)
    message = refusal_of(plain.generate_batch, [PROMPT, prompt])
    assert message.startswith("prompts[1]")
    assert cause in message


def test_a_batch_must_be_a_list_of_prompts(plain):
    for prompts in ("one prompt", {"no", "order"}, None):
        assert "prompts must be a list" in refusal_of(plain.generate_batch, prompts)


@pytest.mark.parametrize(
    ("ids", "tree", "cause"),
    [
        ([], None, "empty"),
        ([320], None, "320"),
        ([-2], kapitsa.Tree([1], [-1]), "-2"),
        ("text", None, "ids"),
        ([1], kapitsa.Tree([1, 999], [-1, 0]), "999"),
        ([1], ([1], [-1]), "kapitsa.Tree"),
        ([1] * 2049, None, "too long"),
        ([1] * 2047, kapitsa.Tree([1, 2], [-1, 0]), "too long"),
    ],
)
def test_bad_input_to_logits_is_refused(plain, ids, tree, cause):
    assert cause in refusal_of(plain.logits, ids, tree)


def test_an_oversized_request_does_not_spoil_the_next(tiny, plain):
    llm = load(tiny, "context", max_context=64)
    message = refusal_of(llm.generate, [5] * 100)
    assert "100" in message
    assert "64" in message
    assert llm.generate(PROMPT, max_tokens=9).tokens == plain.generate(PROMPT, max_tokens=9).tokens
    assert engine_of(llm).kv_blocks_in_use == 0


def test_numpy_values_and_none_are_good_input(plain):
    reply = plain.generate(
        np.array(PROMPT), max_tokens=np.int64(9), temperature=np.float32(1), seed=1, top_k=None
    )
    assert reply.tokens == plain.generate(PROMPT, max_tokens=9, temperature=1, seed=1).tokens
