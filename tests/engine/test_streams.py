"""Streams, batches and threads share one engine without affecting each other."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kapitsa._engine.job import Job
from support.gate import gated
from support.llms import PROMPT, engine_of, load, outcome, request_of
from support.tiny import make_tokenizer

OPTIONS = {"max_tokens": 60, "temperature": 2.0, "seed": 2, "ignore_eos": True}
PROMPTS = [PROMPT, "the tree of guesses", [{"role": "user", "content": "café"}], PROMPT * 30]


@pytest.fixture
def mixed(tiny):
    return load(tiny, ["context", tiny])


@pytest.mark.parametrize("rows", [1, 5])
def test_chunks_join_to_the_text_of_the_tokens(llm, rehearse, rows):
    options = OPTIONS | {"max_tokens": 1000}
    expected, tokenizer = rehearse(options), make_tokenizer()
    chunks = list(llm.stream(PROMPT, rows=rows, **options))
    assert [token for chunk in chunks for token in chunk.tokens] == expected.tokens
    assert "".join(chunk.text for chunk in chunks) == expected.text
    assert expected.text == tokenizer.decode(expected.tokens, skip_special_tokens=True)
    # Some characters did span two chunks.
    apart = "".join(tokenizer.decode(chunk.tokens, skip_special_tokens=True) for chunk in chunks)
    assert apart.count("\ufffd") > expected.text.count("\ufffd")
    assert {(chunk.finish_reason, chunk.stats) for chunk in chunks[:-1]} == {(None, None)}
    assert chunks[-1].finish_reason == "length"


@pytest.mark.parametrize("close", [True, False], ids=["closed", "dropped"])
def test_an_unfinished_stream_is_freed(mixed, close):
    stream = mixed.stream(PROMPT, **OPTIONS)
    next(stream)
    assert engine_of(mixed).kv_blocks_in_use > 0
    if close:
        stream.close()
    else:
        del stream
    assert (engine_of(mixed).kv_blocks_in_use, engine_of(mixed).busy()) == (0, False)


def test_a_reply_that_nobody_watches_seldom_wakes_its_reader(plain, monkeypatch):
    options = OPTIONS | {"max_tokens": 150, "speculate": False}
    streamed = list(plain.stream(PROMPT, **options))
    sizes, read = [], Job.read

    def counted(job, output):
        sizes.append(len(output.tokens))
        return read(job, output)

    monkeypatch.setattr(Job, "read", counted)
    assert plain.generate(PROMPT, **options).text == "".join(chunk.text for chunk in streamed)
    assert (len(streamed), sizes) == (150, [1, 64, 64, 21])


def test_a_stream_that_is_not_read_does_no_work(tiny):
    llm = load(tiny)
    gate, stream = gated(llm), llm.stream(PROMPT, **OPTIONS)
    next(stream), next(stream)
    for _ in range(20):
        engine_of(llm)  # each of these lets the worker go round its loop
    assert gate.steps == 2


def test_a_stream_closed_during_the_last_round_of_another_is_freed(llm, drafter):
    stream = llm.stream(PROMPT, speculate=False, **OPTIONS)
    next(stream)
    drafter.commit = lambda context, emitted: stream.close()
    llm.generate(PROMPT, max_tokens=2, ignore_eos=True)
    assert (engine_of(llm).kv_blocks_in_use, engine_of(llm).busy()) == (0, False)


def test_interleaved_streams_equal_solo_runs_when_one_is_cancelled(mixed, plain):
    streams, tokens = [], [[] for _ in PROMPTS]
    doomed = mixed.stream(PROMPT, rows=7, **OPTIONS)
    next(doomed)
    for index, prompt in enumerate(PROMPTS):
        streams.append(mixed.stream(prompt, rows=2 + 3 * index, **OPTIONS | {"seed": index}))
        tokens[index] += next(streams[-1]).tokens
    doomed.close()
    for _ in range(60):
        for stream, seen in zip(streams, tokens, strict=True):
            seen += getattr(next(stream, None), "tokens", [])
    for index, prompt in enumerate(PROMPTS):
        assert tokens[index] == plain.generate(prompt, **OPTIONS | {"seed": index}).tokens


def test_threads_equal_solo_runs(mixed, plain):
    def work(llm, prompt):
        reply = llm.generate(prompt, logprobs=1, **OPTIONS)
        return outcome(reply), llm.logits(reply.tokens).tobytes()

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, [mixed] * 12, PROMPTS * 3))
    assert results == [work(plain, prompt) for prompt in PROMPTS] * 3
    assert engine_of(mixed).kv_blocks_in_use == 0


def test_a_batch_equals_its_prompts_one_by_one(mixed, plain):
    replies = mixed.generate_batch(iter(PROMPTS), rows=4, **OPTIONS)
    assert [outcome(r) for r in replies] == [outcome(plain.generate(p, **OPTIONS)) for p in PROMPTS]
    assert mixed.generate_batch([]) == []


def test_stops_from_an_iterator_apply_to_the_whole_batch(plain):
    replies = plain.generate_batch([PROMPT] * 2, stop=iter("aeiou"), **OPTIONS)
    assert [reply.finish_reason for reply in replies] == ["stop", "stop"]


def test_other_threads_run_during_a_step(plain):
    engine, request = engine_of(plain), request_of(plain, PROMPT, OPTIONS)
    asked, ran = threading.Event(), threading.Event()
    helper = threading.Thread(target=lambda: asked.wait() and ran.set())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that only the engine can let the helper in
    try:
        helper.start()
        asked.set()
        for _ in range(2000):
            sequence = engine.add(request)
            while engine.busy():
                engine.step()
            engine.cancel(sequence)
            if seen := ran.is_set():
                break
    finally:
        sys.setswitchinterval(interval)
        helper.join()
    assert seen
