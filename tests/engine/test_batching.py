"""Sequences share passes, join and leave between them, and cannot harm each other."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kapitsa
from kapitsa._engine.drafter import Session
from kapitsa._engine.job import join
from kapitsa._engine.worker import Task
from support.drafters import Scripted
from support.gate import gated, wait_for_tasks
from support.llms import PROMPT, engine_of, load, outcome, request_of, set_clock
from support.tiny import HYBRID, make_model, save_model

OPTIONS = {"max_tokens": 40, "temperature": 1.0, "seed": 5, "ignore_eos": True, "logprobs": 1}
PROMPTS = [[2 + n, *PROMPT] for n in range(80)]


class Knowing(kapitsa.Drafter):
    """Follows a script for each prompt, which it tells by its first token."""

    def __init__(self):
        self.scripts = {}

    def learn(self, plain, prompt, options):
        self.scripts[prompt[0]] = Scripted(prompt + plain.generate(prompt, **options).tokens)

    def propose(self, context, path):
        if script := self.scripts.get(context[0]):
            return script.propose(context, path)
        return [(token, 0.15) for token in (2, 3, 4)]


def test_a_batch_shares_its_passes(tiny, plain):
    llm = set_clock(load(tiny))  # a slow step would split the next prompt in two
    gate = gated(llm)
    replies = llm.generate_batch(PROMPTS[:8], **OPTIONS)
    assert (gate.widest, gate.steps) == (8, 7 + 40)  # one prompt joins in each step
    assert [*map(outcome, replies)] == [outcome(plain.generate(p, **OPTIONS)) for p in PROMPTS[:8]]


def test_32_run_and_the_rest_wait(tiny, plain):
    llm = set_clock(load(tiny, "context"))
    gate = gated(llm)
    replies = llm.generate_batch(PROMPTS, rows=1, **OPTIONS)
    assert gate.widest == 32
    assert outcome(replies[-1]) == outcome(plain.generate(PROMPTS[-1], **OPTIONS))


def test_a_large_batch_enters_the_engine_as_others_leave_it(tiny):
    class Counting(kapitsa.Drafter):
        def propose(self, context, path):
            held.append(len(llm._runtime.worker._admitted))
            return []

    llm, held = load(tiny, Counting(), max_context=300), []
    first, *rest = llm.generate_batch([[5], *[[6] * 298] * 200], rows=2, ignore_eos=True)
    assert (len(first.tokens), {len(reply.tokens) for reply in rest}) == (299, {2})
    assert (max(held), held[-1]) == (64, 1)  # the others did not wait for the first to be read


def test_others_stream_while_a_long_prompt_is_read(tiny, plain):
    llm = load(tiny)
    engine = engine_of(llm)
    streaming = engine.add(request_of(llm, PROMPT, OPTIONS | {"max_tokens": 1000}))
    engine.step()
    tokens = engine.take(streaming).tokens
    long, short = (engine.add(request_of(llm, p, OPTIONS)) for p in ([9] * 1900, [8] * 5))
    order, steps = [], 0
    while long not in order:
        engine.step()
        steps += 1
        order += [sequence for sequence in engine.ready() if sequence not in order]
        tokens += engine.take(streaming).tokens
    assert steps >= 1900 / 256
    assert order == [streaming, short, long]
    assert tokens == plain.generate(PROMPT, **OPTIONS | {"max_tokens": 1 + steps}).tokens


@pytest.mark.parametrize("family", ["llama", HYBRID])
def test_prompts_that_arrive_together_read_a_shared_start_once(tmp_path, family):
    llm = load(save_model(tmp_path, make_model(family)))
    llm.generate([3] * 900, max_tokens=1)  # from now on, one chunk can hold a whole short prompt
    engine, start = engine_of(llm), [*range(5, 305)]
    prompts = [start + [9] * 600, *(start[:n] + [n // 50] * 20 for n in (200, 280, 100))]
    sequences = [engine.add(request_of(llm, prompt, OPTIONS)) for prompt in prompts]
    while engine.busy():
        engine.step()
    cached = [engine.take(each).progress.cached for each in sequences]
    assert cached == pytest.approx([0, 200, 280, 100], abs=15)  # fewer are not worth waiting for


@pytest.mark.parametrize("family", ["llama", HYBRID])
def test_a_short_prompt_does_not_wait_for_a_start_that_has_gone_by(tmp_path, family):
    llm = load(save_model(tmp_path, make_model(family)))
    llm.generate([3] * 900, max_tokens=1)
    engine, start = engine_of(llm), [*range(5, 25)]
    long = engine.add(request_of(llm, start + [9] * 1900, OPTIONS))
    engine.step()
    short = engine.add(request_of(llm, [*start, 8], OPTIONS))
    while not engine.ready():
        engine.step()
    assert short in engine.ready()
    assert long not in engine.ready()


def test_replies_that_end_together_leave_the_next_prompt_its_start(tmp_path):
    llm = load(save_model(tmp_path, make_model(HYBRID)))
    engine, start = engine_of(llm), [*range(5, 105)]
    engine.set_cache_entries(4)
    sequences = [  # each is one token shorter, since it starts a pass later
        engine.add(request_of(llm, [*start, 110 + n], OPTIONS | {"max_tokens": 60 - n}))
        for n in range(34)
    ]
    while engine.busy():
        engine.step()
    assert [engine.take(each).progress.cached for each in sequences] == [0] + [100] * 33


def test_threads_share_passes(tiny, plain):
    llm = set_clock(load(tiny))
    gate = gated(llm)
    gate.hold_after(0)
    with ThreadPoolExecutor(6) as pool:
        replies = pool.map(lambda prompt: llm.generate(prompt, **OPTIONS), PROMPTS[:6])
        wait_for_tasks(llm, 6)
        gate.open()
    assert (gate.widest, gate.steps) == (6, 5 + 40)
    assert [*map(outcome, replies)] == [outcome(plain.generate(p, **OPTIONS)) for p in PROMPTS[:6]]


def test_another_thread_can_end_a_request_in_its_prompt(tiny):
    llm = load(tiny)
    gate, worker, outputs = gated(llm), llm._runtime.worker, []
    task = Task(request_of(llm, [9] * 1900, OPTIONS), outputs.append)
    gate.hold_after(2)
    worker.submit([task])
    gate.wait()
    worker.cancel(task)
    gate.open()
    assert (engine_of(llm).busy(), outputs) == (False, [])
    assert gate.steps <= 3


@pytest.mark.parametrize("predictable", [0, 1])
def test_rows_go_to_the_sequence_that_gains_most(tiny, plain, predictable):
    drafter, options = Knowing(), OPTIONS | {"max_tokens": 400}
    drafter.learn(plain, PROMPTS[predictable], options)
    llm = set_clock(load(tiny, drafter))
    engine_of(llm).budget.set_rows([8])
    replies = llm.generate_batch(PROMPTS[:2], trace=True, **options)
    sizes = [[len(item.tree) for item in reply.rounds] for reply in replies]
    passes = list(zip(sizes[0][1:], sizes[1], strict=False))  # the first had a round's start
    assert max(map(sum, passes)) == 8
    assert np.median([both[predictable] for both in passes]) == 7
    assert [*map(outcome, replies)] == [outcome(plain.generate(p, **options)) for p in PROMPTS[:2]]


@pytest.mark.parametrize(
    ("prompts", "options", "guesses"),
    [(1, {}, True), (2, {}, False), (2, {"rows": 4}, True), (2, {"accept": "ratio"}, True)],
)
def test_waiting_prompts_come_before_the_budgets_guesses(tiny, plain, prompts, options, guesses):
    drafter, options = Knowing(), OPTIONS | {"max_tokens": 400} | options
    drafter.learn(plain, PROMPT, OPTIONS | {"max_tokens": 400})
    llm = set_clock(load(tiny, drafter), itertools.count(0.0, 100).__next__)  # so chunks are short
    engine = engine_of(llm)
    streaming = engine.add(request_of(llm, PROMPT, options))
    while not engine.ready():
        engine.step()
    for n in range(prompts):
        engine.add(request_of(llm, [9 + n] * 1900, OPTIONS))
    for _ in range(5):
        engine.step()
    progress = engine.take(streaming).progress
    assert (progress.rounds, progress.drafted > 0) == (5, guesses)


def test_drafters_follow_a_long_prompt_in_strides_while_another_waits(tiny, monkeypatch):
    reads, extend = [], Session.extend
    monkeypatch.setattr(Session, "extend", lambda *a: (reads.append(len(a[1])), extend(*a)))
    llm = set_clock(load(tiny, Knowing()), itertools.count(0.0, 100).__next__)
    engine = engine_of(llm)
    for prompt in ([9] * 600, [8] * 1900):
        engine.add(request_of(llm, prompt, OPTIONS))
    while not engine.ready():
        engine.step()
    assert [total // 256 for total in itertools.accumulate(reads)] == [1, 2]


def test_the_last_survivor_speculates_again(tiny, plain):
    drafter, options = Knowing(), OPTIONS | {"max_tokens": 600}
    drafter.learn(plain, PROMPT, options)
    llm = set_clock(load(tiny, drafter))
    engine_of(llm).budget.set_rows([2, 4, 8])
    crowd = [llm.stream(prompt, **options) for prompt in PROMPTS[4:19]]
    survivor = llm.stream(PROMPT, **options)
    for stream in crowd:
        next(stream)
    among_many = [next(survivor).tokens for _ in range(100)]
    for stream in crowd:
        stream.close()
    alone = [chunk.tokens for chunk in survivor]
    assert {len(tokens) for tokens in among_many} == {1}
    assert len(alone) < 500 / 3
    assert [t for tokens in among_many + alone for t in tokens] == drafter.scripts[5].script[7:]


class Failing(kapitsa.Constraint):
    def __init__(self, after):
        self.left = after

    def mask(self):
        if self.left == 0:
            raise LookupError("no more")

    def advance(self, token):
        self.left -= 1


@pytest.mark.parametrize("culprit", ["propose", "commit", "constraint"])
def test_a_failure_harms_only_its_own_sequence(tmp_path, culprit):
    class Fussy(Knowing):
        def propose(self, context, path):
            self.fail_in("propose", context)
            return super().propose(context, path)

        def commit(self, context, emitted):
            self.fail_in("commit", context)

        def fail_in(self, method, context):
            if method == culprit and context[0] == PROMPTS[1][0] and len(context) > 12:
                raise LookupError("no more")

    folder, drafter = save_model(tmp_path, make_model(HYBRID)), Fussy()
    plain, llm = load(folder, cache_mb=0), load(folder, [drafter, folder])
    constraints = [None, Failing(5) if culprit == "constraint" else None, None]
    streams = [
        llm.stream(prompt, rows=3, trace=True, constraint=constraint, **OPTIONS)
        for prompt, constraint in zip(PROMPTS, constraints, strict=False)
    ]
    chunks = [[next(stream)] for stream in streams]
    for at in (0, 2):
        reply = join([*chunks[at], *streams[at]])
        assert outcome(reply) == outcome(plain.generate(PROMPTS[at], **OPTIONS))
        assert 1 + sum(len(item.path) for item in reply.rounds) == len(reply.tokens)
    with pytest.raises(LookupError, match="no more"):
        list(streams[1])
    assert (engine_of(llm).kv_blocks_in_use, engine_of(llm).busy()) == (0, False)
