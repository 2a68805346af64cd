"""Sequences stay within the memory limit, by waiting or by preemption, and keep their replies."""

import itertools
import random
import re

import pytest

from kapitsa import _core
from support.checkpoints import refusal, refusal_of
from support.constraints import Alternating
from support.llms import PROMPT, engine_of, load, request_of, set_clock
from support.tiny import HYBRID, make_model, save_model
from support.trained import add_mtp_head, save_drafter

OPTIONS = {"temperature": 1.0, "seed": 5, "presence_penalty": 0.5, "ignore_eos": True}
PROMPTS = [[2 + n, *PROMPT] * (1 + 5 * n) for n in range(3)]
BLOCK_TOKENS = 64


def block_bytes(llm):
    return BLOCK_TOKENS * llm._runtime.model.kv_bytes(llm._runtime.backend, 1)


def give_blocks(llm, count):
    engine_of(llm).memory_limit = count * block_bytes(llm)


def step(engine, outputs):
    """Adds what is new to each sequence's outputs, and returns the sequences that had any."""
    engine.step()
    ready = engine.ready()
    for sequence in ready:
        outputs[sequence].append(engine.take(sequence))
    return ready


def tokens_of(outputs):
    return [token for output in outputs for token in output.tokens]


def start(llm, requests):
    """Steps until every request has a token."""
    engine = engine_of(llm)
    outputs = {engine.add(request_of(llm, *request)): [] for request in requests}
    while not all(outputs.values()):
        step(engine, outputs)
    return engine, outputs


def test_short_prompts_cannot_keep_out_a_long_one_that_waits_for_memory(tiny):
    llm = load(tiny)
    engine, order = engine_of(llm), []
    give_blocks(llm, 2)
    for length in (30, 90, 10, 10):
        engine.add(request_of(llm, [length] * length, {"max_tokens": 20, "ignore_eos": True}))
    while engine.busy():
        engine.step()
        order += [sequence for sequence in engine.ready() if sequence not in order]
    assert order == [0, 1, 2, 3]


def test_replies_that_outgrow_the_limit_take_turns(tiny, plain):
    options = OPTIONS | {"max_tokens": 220}  # each reply ends with 4 or 5 blocks
    llm = load(tiny, cache_mb=0)
    give_blocks(llm, 6)
    engine = engine_of(llm)
    outputs = {engine.add(request_of(llm, prompt, options)): [] for prompt in PROMPTS}
    blocks, together = [], []
    while engine.busy():
        together.append(len(step(engine, outputs)))
        blocks.append(engine.kv_blocks_in_use)
    assert (max(blocks), max(together)) == (6, 3)
    for prompt, taken in zip(PROMPTS, outputs.values(), strict=True):
        assert tokens_of(taken) == plain.generate(prompt, **options).tokens


@pytest.mark.parametrize(("speculate", "together"), [(True, 1), (False, 2)])
def test_a_drafters_keys_and_values_count(tiny, speculate, together):
    llm = load(tiny, tiny, cache_mb=0)  # as its own drafter, it needs each block twice
    give_blocks(llm, 3)
    engine, options = engine_of(llm), OPTIONS | {"max_tokens": 20, "speculate": speculate}
    outputs = {engine.add(request_of(llm, [2 + n] * 9, options)): [] for n in range(2)}
    counts = []
    while engine.busy():
        counts.append(len(step(engine, outputs)))
    assert max(counts) == together


def test_drafters_weights_count_and_shorten_the_context(tiny, monkeypatch):
    llm = load(tiny)
    weights, block = llm._runtime.model.weight_bytes, block_bytes(llm)
    monkeypatch.setattr(_core, "usable_memory", lambda _: 2 * weights + 8 * block)
    paired = load(tiny, tiny)
    assert engine_of(paired).memory_limit == 6 * block
    assert paired._runtime.context == 3 * BLOCK_TOKENS
    assert "too long" in refusal_of(paired.generate, [5] * 3 * BLOCK_TOKENS)
    assert "with the model that it drafts for, is too large" in refusal(tiny, draft=[tiny, tiny])


def test_the_prefix_cache_gives_way_to_running_replies(tiny):
    llm = load(tiny)
    give_blocks(llm, 6)
    for token in range(2, 7):
        llm.generate([token] * 60, max_tokens=1)
    assert engine_of(llm).cache_bytes >= 5 * block_bytes(llm)
    engine, outputs = start(llm, [([7 + n] * 70, OPTIONS) for n in range(2)])
    assert len(step(engine, outputs)) == 2
    assert block_bytes(llm) <= engine.cache_bytes <= 2 * block_bytes(llm)


def test_a_cache_larger_than_memory_leaves_enough_for_replies(tiny):
    engine, outputs = start(load(tiny, cache_mb=2**31 - 1), [(p, OPTIONS) for p in PROMPTS])
    assert len(step(engine, outputs)) == 3


def test_a_preempted_reply_keeps_its_constraint_logprobs_and_stop(llm, plain, drafter):
    options = OPTIONS | {"max_tokens": 60, "logprobs": 2}
    whole = plain.generate(PROMPT, constraint=Alternating(), **options)
    options["stop"] = re.findall("[ -~]{4,}", whole.text)[-1]
    expected = plain.generate(PROMPT, constraint=Alternating(), **options)
    drafter.follow(PROMPT + expected.tokens, right=2)
    watched = options | {"constraint": (constraint := Alternating()), "rows": 4}
    engine, outputs = start(llm, [(PROMPTS[0], OPTIONS | {"max_tokens": 200}), (PROMPT, watched)])
    taken = outputs[1]
    while taken[-1].finish_reason is None:
        give_blocks(llm, 0)
        assert step(engine, outputs) == [0]
        give_blocks(llm, 100)
        while 1 not in step(engine, outputs):
            pass
    assert tokens_of(taken) == expected.tokens == constraint.seen
    assert [item.logprob for output in taken for item in output.logprobs] == [
        item.logprob for item in expected.logprobs
    ]
    assert b"".join(output.text for output in taken).decode(errors="replace") == expected.text
    assert (taken[-1].stop, taken[-1].progress.accepted > 20) == (options["stop"], True)


def test_a_preempted_reply_can_be_cancelled(tiny, plain):
    options = OPTIONS | {"max_tokens": 30}
    llm = load(tiny, cache_mb=0)
    engine, outputs = start(llm, [(prompt, options) for prompt in PROMPTS[:2]])
    give_blocks(llm, 0)
    assert step(engine, outputs) == [0]
    engine.cancel(1)
    while engine.busy():
        assert step(engine, outputs) == [0]
    assert tokens_of(outputs[0]) == plain.generate(PROMPTS[0], **options).tokens
    assert engine.kv_blocks_in_use == 0


def test_recomputing_a_reply_is_not_counted_as_its_prefill(tiny):
    llm = set_clock(load(tiny))
    engine, outputs = start(llm, [(prompt, OPTIONS | {"max_tokens": 9}) for prompt in PROMPTS[:2]])
    give_blocks(llm, 0)
    assert step(engine, outputs) == [0]
    while engine.busy():
        step(engine, outputs)
    assert outputs[1][-1].progress.prefill_ms == outputs[1][0].progress.prefill_ms > 0


@pytest.mark.parametrize("cache_mb", [0, 64])
@pytest.mark.parametrize(
    ("family", "kind"),
    [*itertools.product(["qwen3", HYBRID], ["context", "itself", "lilicorr"]), (HYBRID, "mtp")],
)
def test_a_reply_is_the_same_however_often_it_is_preempted(tmp_path, family, kind, cache_mb):
    folder = save_model(tmp_path / "target", make_model(family, num_hidden_layers=4))
    draft = folder if kind == "itself" else kind
    if kind == "mtp":
        add_mtp_head(folder)
    if kind == "lilicorr":
        draft = save_drafter(tmp_path / "drafter", folder, kind)
    options = OPTIONS | {"max_tokens": 90, "rows": 5, "trace": True}
    llm = load(folder, draft, cache_mb=cache_mb)
    engine, dice = engine_of(llm), random.Random(0)
    outputs = {engine.add(request_of(llm, prompt, options)): [] for prompt in PROMPTS}
    preemptions, streaming = 0, set()
    while engine.busy():
        # A small limit may still hold what a preempted reply left in the prefix cache.
        give_blocks(llm, dice.randrange(6) if dice.random() < 0.3 else 1000)
        ready = step(engine, outputs)
        preemptions += len(streaming - set(ready))
        streaming = {sequence for sequence in ready if outputs[sequence][-1].finish_reason is None}
    assert preemptions >= 2

    reference = load(folder, cache_mb=0)
    for prompt, taken in zip(PROMPTS, outputs.values(), strict=True):
        expected = reference.generate(prompt, **options | {"rows": None}).tokens
        assert tokens_of(taken) == expected
        assert 1 + sum(len(item.path) for output in taken for item in output.rounds) == 90
        assert all(len(item.tree.tokens) > 1 for item in taken[-1].rounds) or kind == "context"
        assert taken[-1].progress.cached == 0
