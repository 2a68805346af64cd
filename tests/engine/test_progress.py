"""on_progress follows a prompt through the model."""

import asyncio
import threading

import pytest

import kapitsa
from kapitsa._engine.prompt_progress import PromptProgress
from kapitsa._engine.worker import Prefilled
from support.llms import engine_of, load, set_clock

PROMPT = [5 + at % 200 for at in range(900)]


async def _async_stream(llm, **options):
    return [chunk async for chunk in llm.astream(PROMPT, **options)]


CALLS = {
    "generate": lambda llm, **options: llm.generate(PROMPT, **options),
    "stream": lambda llm, **options: list(llm.stream(PROMPT, **options)),
    "batch": lambda llm, **options: llm.generate_batch([PROMPT], **options),
    "agenerate": lambda llm, **options: asyncio.run(llm.agenerate(PROMPT, **options)),
    "astream": lambda llm, **options: asyncio.run(_async_stream(llm, **options)),
}


@pytest.mark.parametrize("call", CALLS)
def test_it_counts_up_to_the_whole_prompt_on_the_callers_thread(tiny, call):
    seen = []

    def note(*report):
        assert threading.current_thread() is threading.main_thread()
        seen.append(report)

    CALLS[call](set_clock(load(tiny)), max_tokens=3, on_progress=note)
    counts = [done for done, _, _ in seen]
    assert len(counts) > 1
    assert counts == sorted(set(counts))
    assert all(total == 900 and left > 0 for _, total, left in seen[:-1])
    assert seen[-1] == (900, 900, 0)


def test_cached_tokens_count_as_read_and_the_reply_is_the_same(tiny):
    llm, seen = load(tiny), []
    first = llm.generate(PROMPT, max_tokens=3)
    again = llm.generate(PROMPT, max_tokens=3, on_progress=lambda *report: seen.append(report))
    assert (again.tokens, seen) == (first.tokens, [(900, 900, 0)])


def test_an_error_in_the_callback_ends_the_request(tiny):
    llm = load(tiny)
    with pytest.raises(ZeroDivisionError):
        llm.generate(PROMPT, on_progress=lambda *_: 1 / 0)
    assert not engine_of(llm).busy()
    with pytest.raises(kapitsa.KapitsaError, match="on_progress must be a function"):
        llm.generate(PROMPT, on_progress=True)


@pytest.mark.parametrize("growth", [0, 1e-4])
def test_the_time_left_allows_for_the_growing_cost_of_attention(growth):
    def ms_until(tokens):
        return 2 * (tokens - 1000) + growth * (tokens**2 - 1000**2)

    seen = []
    progress = PromptProgress(lambda *report: seen.append(report), 30_000)
    for tokens in range(1200, 5001, 200):
        progress.advance(Prefilled(tokens, 1000, ms_until(tokens)))
    assert seen[-1][2] == pytest.approx((ms_until(30_000) - ms_until(5000)) / 1000)
