"""Running sequences stay within their memory, by waiting or by pausing, and keep their replies."""

import itertools
import random

import pytest

from support.llms import PROMPT, engine_of, load, request_of
from support.tiny import HYBRID, make_model, save_model
from support.trained import add_mtp_head, save_drafter

OPTIONS = {"temperature": 1.0, "seed": 5, "presence_penalty": 0.5, "ignore_eos": True}
PROMPTS = [[2 + n, *PROMPT] * (1 + 5 * n) for n in range(3)]
BLOCK_TOKENS = 64


def give_blocks(llm, count):
    parts = llm._parts
    engine_of(llm).set_room(count * BLOCK_TOKENS * parts.model.kv_bytes_per_token(parts.backend))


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


def test_replies_that_outgrow_the_room_take_turns(tiny, plain):
    options = OPTIONS | {"max_tokens": 220}  # each reply ends with 4 or 5 blocks
    llm = load(tiny, cache_mb=0)
    give_blocks(llm, 6)
    engine = engine_of(llm)
    tokens = {engine.add(request_of(llm, prompt, options)): [] for prompt in PROMPTS}
    blocks, together = [], []
    while engine.busy():
        engine.step()
        blocks.append(engine.kv_blocks_in_use)
        together.append(len(engine.ready()))
        for sequence in engine.ready():
            tokens[sequence] += engine.take(sequence).tokens
    assert (max(blocks), max(together)) == (6, 3)
    assert list(tokens.values()) == [plain.generate(p, **options).tokens for p in PROMPTS]


@pytest.mark.parametrize("cache_mb", [0, 64])
@pytest.mark.parametrize(
    ("family", "kind"),
    [*itertools.product(["qwen3", HYBRID], ["context", "itself", "lilicorr"]), (HYBRID, "mtp")],
)
def test_a_reply_is_the_same_however_often_it_is_paused(tmp_path, family, kind, cache_mb):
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
    pauses, streaming = 0, set()
    while engine.busy():
        engine.set_room(0 if dice.random() < 0.15 else 2**40)
        engine.step()
        ready = engine.ready()
        pauses += len(streaming - set(ready))
        for sequence in ready:
            outputs[sequence].append(engine.take(sequence))
        streaming = {sequence for sequence in ready if outputs[sequence][-1].finish_reason is None}
    assert pauses >= 2

    reference = load(folder, cache_mb=0)
    for prompt, taken in zip(PROMPTS, outputs.values(), strict=True):
        expected = reference.generate(prompt, **options | {"rows": None}).tokens
        assert [token for output in taken for token in output.tokens] == expected
        assert 1 + sum(len(item.path) for output in taken for item in output.rounds) == 90
        assert all(len(item.tree.tokens) > 1 for item in taken[-1].rounds) or kind == "context"
        assert taken[-1].progress.cached == 0
