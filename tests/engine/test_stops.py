"""A reply ends where plain decoding ends it, even in the middle of an accepted path."""

import json

import pytest

from support.llms import PROMPT, engine_of, load, outcome, path_lengths
from support.tiny import END, END_TOKEN, make_tokenizer

OPTIONS = {"max_tokens": 200, "temperature": 1.5, "seed": 11, "logprobs": 2}
ENDLESS = OPTIONS | {"ignore_eos": True}
DISTINCT = OPTIONS | {"max_tokens": 24, "presence_penalty": 100}


@pytest.mark.parametrize("offset", range(8))
def test_an_end_token_cuts_a_run_at_any_offset(folder, drafter, rehearse, offset):
    tokens = rehearse(DISTINCT | {"ignore_eos": True}).tokens[: 10 + offset]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tokens[-1]}))
    llm = load(folder, drafter)
    next_turn = llm.logits(PROMPT + tokens)

    reply = llm.generate(PROMPT, rows=8, trace=True, **DISTINCT)
    assert (reply.tokens, reply.finish_reason) == (tokens, "stop")
    assert outcome(reply) == outcome(llm.generate(PROMPT, speculate=False, **DISTINCT))
    assert reply.text == make_tokenizer().decode(tokens[:-1], skip_special_tokens=True)
    assert path_lengths(reply) == [8, offset + 1]
    assert reply.stats.accepted == 7 + offset
    assert (llm.logits(PROMPT + tokens) == next_turn).all()


def test_an_end_token_on_a_rejected_branch_has_no_effect(llm, rehearse):
    expected = rehearse(DISTINCT, right=2, wrong=END_TOKEN)
    reply = llm.generate(PROMPT, rows=8, trace=True, **DISTINCT)
    assert all(END_TOKEN in item.tree.tokens for item in reply.rounds[:-1])
    assert outcome(reply) == outcome(expected)
    assert reply.finish_reason == "length"


@pytest.mark.parametrize("stop", [END, f"\n{END}user"])
def test_a_special_token_can_be_named_as_a_stop(plain, stop):
    options = ENDLESS | {"max_tokens": 320, "presence_penalty": 100}  # every token, once
    tokens = plain.generate(PROMPT, **options).tokens
    reply = plain.generate(PROMPT, stop=stop, **options)
    assert (reply.tokens, reply.finish_reason) == (tokens[: tokens.index(END_TOKEN) + 1], "stop")
    assert reply.stop == stop


@pytest.mark.parametrize("limit", range(1, 11))
def test_max_tokens_cuts_a_run(llm, rehearse, limit):
    tokens = rehearse(ENDLESS).tokens
    reply = llm.generate(PROMPT, rows=8, **ENDLESS | {"max_tokens": limit})
    assert (reply.tokens, reply.finish_reason) == (tokens[:limit], "length")


@pytest.fixture
def straddling(rehearse):
    """The whole reply, a stop string from inside one token into the next, and that one's index."""
    whole, tokenizer = rehearse(ENDLESS), make_tokenizer()
    pieces = [tokenizer.decode([token], skip_special_tokens=True) for token in whole.tokens]
    for at in range(3, 60):
        first, second = pieces[at - 1 : at + 1]
        stop = first[1:] + second[:1]
        if len(first) > 2 and second and stop.isascii() and whole.text.count(stop) == 1:
            return whole, stop, at
    raise AssertionError("the reply has no two such tokens")


@pytest.mark.parametrize("spans_rounds", [True, False])
def test_a_stop_string_that_starts_inside_a_token_is_never_shown(
    llm, plain, straddling, spans_rounds
):
    whole, stop, at = straddling
    options = ENDLESS | {"stop": ["never there", stop]}
    rows = at - 1 if spans_rounds else 64
    reply = llm.generate(PROMPT, rows=rows, trace=True, **options)
    assert path_lengths(reply) == ([at - 1, 1] if spans_rounds else [at])
    text = whole.text[: whole.text.index(stop)]
    assert outcome(reply) == (whole.tokens[: at + 1], text, whole.logprobs[: at + 1], "stop")
    assert outcome(reply) == outcome(plain.generate(PROMPT, **options))
    assert "".join(chunk.text for chunk in llm.stream(PROMPT, rows=rows, **options)) == text


def test_the_start_of_a_stop_string_is_released_when_the_rest_does_not_come(llm, straddling):
    _, stop, at = straddling
    for limit in (at + 1, 200):
        options = ENDLESS | {"max_tokens": limit, "rows": 8}
        reply = llm.generate(PROMPT, stop=stop + "\0\0", **options)
        assert outcome(reply) == outcome(llm.generate(PROMPT, **options))


@pytest.mark.parametrize("max_context", [8, 64, 65, 2048])
@pytest.mark.parametrize("rows", [None, 64])
def test_a_reply_ends_with_the_context(tiny, plain, max_context, rows):
    prompt = (PROMPT * 300)[: max(7, max_context - 20)]
    llm = load(tiny, ["context", tiny], max_context=max_context)
    reply = llm.generate(prompt, rows=rows, ignore_eos=True, max_tokens=2**31 - 1)
    room = max_context - len(prompt)
    assert (len(reply.tokens), reply.finish_reason) == (room, "length")
    assert reply.tokens == plain.generate(prompt, ignore_eos=True, max_tokens=room).tokens
    assert engine_of(llm).kv_blocks_in_use == 0
