"""close frees the model, whoever is still using it."""

import asyncio
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from kapitsa import KapitsaError
from support.gate import gated, wait_for_tasks, wait_until
from support.llms import PROMPT, engine_of, load

OPTIONS = {"max_tokens": 200, "ignore_eos": True}


def test_closing_frees_the_engine_under_an_open_stream(tiny):
    with load(tiny, "context") as llm:
        held = [weakref.ref(engine_of(llm)), weakref.ref(llm._runtime.builder)]
        stream = llm.stream(PROMPT, **OPTIONS)
        next(stream)
        assert all(reference() for reference in held)
    assert [reference() for reference in held] == [None, None]
    with pytest.raises(KapitsaError, match="closed"):
        next(stream)
    llm.close()  # again


def test_closing_ends_the_worker_thread(tiny):
    with load(tiny) as llm:
        thread = llm._runtime.worker._thread
        llm.generate(PROMPT, max_tokens=2)
    assert not thread.is_alive()


def test_every_use_after_closing_is_an_error(tiny):
    with load(tiny) as llm:
        unread, scores = llm.stream(PROMPT), llm._runtime.score(PROMPT * 20)
        next(scores)
    calls = [llm.generate, llm.stream, llm.score, llm.logits, llm.tokenize, llm.detokenize]
    calls += [lambda _: next(unread), lambda _: list(scores)]
    calls.append(lambda prompt: asyncio.run(llm.agenerate(prompt)))
    for call in calls:
        with pytest.raises(KapitsaError, match="closed"):
            call(PROMPT)


def test_a_reply_in_another_thread_gets_an_error(tiny):
    llm = load(tiny)
    gate, worker = gated(llm), llm._runtime.worker
    gate.hold_after(2)
    with ThreadPoolExecutor(2) as pool:
        reply = pool.submit(llm.generate, PROMPT, **OPTIONS)
        wait_for_tasks(llm, 1)
        gate.wait()
        closing = pool.submit(llm.close)
        wait_until(lambda: closing.done() or not worker._commands.empty())
        gate.open()
        closing.result()
        with pytest.raises(KapitsaError, match="closed"):
            reply.result()
