"""A forked child can go on with a model that its parent loaded."""

import os
import signal
import threading

import pytest

from kapitsa._base import forks
from kapitsa._chat.prompt import tokenizer
from support.gate import PATIENCE, wait_until
from support.llms import PROMPT, load

OPTIONS = {"max_tokens": 30, "ignore_eos": True}

# Python 3.12 warns of any fork in a process with threads.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def holds_in_a_child(condition):
    if (child := os.fork()) == 0:
        try:
            signal.alarm(PATIENCE)
            os._exit(0 if condition() else 1)
        finally:
            os._exit(2)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


@pytest.mark.parametrize("threads", [1, 2])
def test_a_child_generates_and_drops_the_model(tiny, threads):
    held = [load(tiny, "context", threads=threads)]
    expected = held[0].generate(PROMPT, **OPTIONS).tokens
    assert holds_in_a_child(lambda: held.pop().generate(PROMPT, **OPTIONS).tokens == expected)
    assert held[0].generate(PROMPT, **OPTIONS).tokens == expected


def test_a_child_finishes_a_stream(tiny):
    llm = load(tiny)
    expected = llm.generate(PROMPT, **OPTIONS).tokens
    stream = llm.stream(PROMPT, **OPTIONS)
    first = next(stream).tokens

    def ends_rightly():
        return first + [token for chunk in stream for token in chunk.tokens] == expected

    assert holds_in_a_child(ends_rightly)
    assert ends_rightly()


def test_a_fork_while_another_thread_generates(tiny):
    llm, done, replies = load(tiny, threads=2), threading.Event(), []
    expected = llm.generate(PROMPT, **OPTIONS).tokens

    def work():
        while not done.is_set():
            replies.append(llm.generate(PROMPT, max_tokens=500, ignore_eos=True).tokens[:30])

    thread = threading.Thread(target=work)
    thread.start()
    try:
        wait_until(lambda: replies)
        for _ in range(5):
            assert holds_in_a_child(lambda: llm.generate(PROMPT, **OPTIONS).tokens == expected)
    finally:
        done.set()
        thread.join()
    assert replies == [expected] * len(replies)


def test_a_fork_while_another_thread_prepares_the_first_schema(tiny, monkeypatch):
    llm, inside, forking = load(tiny), threading.Event(), threading.Event()
    spell, hold_all = tokenizer.token_bytes, forks.hold_all

    def spell_slowly(*arguments):
        inside.set()
        forking.wait(PATIENCE)
        return spell(*arguments)

    def answer():
        return llm.generate(PROMPT, json_schema={"const": 7}).text

    monkeypatch.setattr(tokenizer, "token_bytes", spell_slowly)
    monkeypatch.setattr(forks, "hold_all", lambda held: (forking.set(), hold_all(held)))
    thread = threading.Thread(target=answer)
    thread.start()
    assert inside.wait(PATIENCE)
    assert holds_in_a_child(lambda: answer() == "7")
    thread.join()
