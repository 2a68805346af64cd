"""agenerate and astream give the replies of generate, and stop when they are cancelled."""

import asyncio

import pytest

from kapitsa import KapitsaError
from support.gate import gated, wait_for_tasks
from support.llms import PROMPT, engine_of, load, outcome

OPTIONS = {"max_tokens": 40, "temperature": 2.0, "seed": 2, "ignore_eos": True, "logprobs": 1}
PROMPTS = [PROMPT, "the tree of guesses", [{"role": "user", "content": "café"}]]


async def read(stream):
    return [token async for chunk in stream for token in chunk.tokens]


def test_async_calls_share_passes_and_equal_plain_ones(tiny, plain):
    llm = load(tiny, "context")
    gate = gated(llm)
    gate.hold_after(0)

    async def main():
        calls = [llm.agenerate(prompt, **OPTIONS) for prompt in PROMPTS]
        together = asyncio.gather(*calls, read(llm.astream(PROMPT, **OPTIONS)))
        await asyncio.to_thread(wait_for_tasks, llm, 4)  # the loop runs while a pass is held up
        gate.open()
        return await together

    *replies, streamed = asyncio.run(main())
    assert [outcome(r) for r in replies] == [outcome(plain.generate(p, **OPTIONS)) for p in PROMPTS]
    assert streamed == replies[0].tokens
    assert gate.widest == 4


@pytest.mark.parametrize("streaming", [False, True])
def test_cancelling_ends_the_work_within_a_pass(tiny, streaming):
    llm = load(tiny, cache_mb=0)
    gate = gated(llm)
    gate.hold_after(3)

    async def main():
        call = (
            read(llm.astream(PROMPT, **OPTIONS)) if streaming else llm.agenerate(PROMPT, **OPTIONS)
        )
        task = asyncio.create_task(call)
        await asyncio.to_thread(gate.wait)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        gate.open()
        return engine_of(llm)

    engine = asyncio.run(main())
    assert (engine.busy(), engine.kv_blocks_in_use) == (False, 0)
    assert gate.steps <= 4


def test_an_async_stream_that_is_not_read_does_no_work(tiny):
    llm = load(tiny, cache_mb=0)
    gate = gated(llm)

    async def main():
        stream = llm.astream(PROMPT, **OPTIONS)
        await anext(stream), await anext(stream)
        for _ in range(20):
            engine_of(llm)  # each of these lets the worker go round its loop
        assert gate.steps == 2
        await stream.aclose()
        assert engine_of(llm).kv_blocks_in_use == 0

    asyncio.run(main())


def test_a_bad_request_raises_in_its_task(plain):
    for call in (plain.agenerate(PROMPT, top_p=2), read(plain.astream(PROMPT, top_p=2))):
        with pytest.raises(KapitsaError, match="top_p"):
            asyncio.run(call)
