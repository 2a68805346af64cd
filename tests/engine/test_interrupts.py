"""Ctrl-C takes effect at the end of a short step, and the model works afterwards."""

import gc
import itertools
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.building import ROOT
from support.gate import PATIENCE
from support.llms import PROMPT, engine_of, load, request_of, set_clock

OPTIONS = {"max_tokens": 40, "ignore_eos": True}


class Interrupting:
    """An engine whose user presses Ctrl-C during a given step, which lasts until it is caught."""

    def __init__(self, engine, step):
        self.engine, self.steps_left, self.blocks = engine, step, None
        self.caught = threading.Event()

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def step(self):
        self.engine.step()
        self.steps_left -= 1
        if self.steps_left == 0:
            self.blocks = self.engine.kv_blocks_in_use
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert self.caught.wait(PATIENCE)


@pytest.fixture(autouse=True)
def _usual_handler():
    """A background job starts with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("prompt", [PROMPT * 280, PROMPT], ids=["in the prompt", "in the reply"])
def test_sigint_stops_the_work_and_the_next_reply_is_right(tiny, plain, prompt):
    llm = set_clock(load(tiny, ["context", tiny]))
    engine = llm._runtime.worker.engine = Interrupting(engine_of(llm), step=4)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(prompt, rows=4, **OPTIONS)
    engine.caught.set()
    engine_of(llm)
    assert engine.steps_left == 0
    assert 0 < engine.blocks < 10  # the long prompt needs 31
    assert (engine.kv_blocks_in_use, engine.busy()) == (0, False)
    assert (
        llm.generate(prompt, rows=4, **OPTIONS).tokens == plain.generate(prompt, **OPTIONS).tokens
    )


@pytest.mark.parametrize("ms_per_token", [2, 20, 100])
def test_no_step_of_a_prompt_takes_a_second_on_a_slow_machine(tiny, plain, ms_per_token):
    class Meter:
        """A drafter is shown each chunk of the prompt, so it can charge for it."""

        now = 0.0

        def extend(self, tokens):
            Meter.now += ms_per_token * len(tokens)

    builder = load(tiny)._runtime.builder
    builder.add_python_drafter(Meter)
    engine = builder.build(2048, 0, lambda: Meter.now)
    engine.add(request_of(plain, [9] * 1000, {"max_tokens": 1}))
    while engine.busy():
        started = Meter.now
        engine.step()
        assert 0 < Meter.now - started < 1000
    assert Meter.now == 1000 * ms_per_token


def interrupt_at(moment):
    """A profiler that raises where Python handles signals: entering a function, or leaving C."""
    moments = itertools.count()

    def profile(frame, event, argument):
        if event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    return profile


def test_an_interrupt_at_any_moment_leaves_the_model_in_order(tiny, request):
    gc.disable()  # a collection runs other libraries' callbacks, which would swallow the interrupt
    request.addfinalizer(gc.enable)
    llm = load(tiny)
    options = OPTIONS | {"max_tokens": 3}
    expected = llm.generate([9], **options).tokens
    kept = []  # as an interactive prompt keeps its last traceback, and every frame in it
    for moment in itertools.count():
        try:
            sys.setprofile(interrupt_at(moment))
            llm.generate([9], **options)
            sys.setprofile(None)
        except KeyboardInterrupt as interrupt:
            kept.append(interrupt)
        else:
            break
        assert (engine_of(llm).kv_blocks_in_use, engine_of(llm).busy()) == (0, False), moment
        with ThreadPoolExecutor(1) as other:
            assert other.submit(llm.generate, [9], **options).result().tokens == expected
        assert llm.generate([9], **options).tokens == expected
    assert len(kept) > 100


ENDS_IN_A_ROUND = """
import sys, threading, time, kapitsa

class Slow(kapitsa.Drafter):
    def propose(self, context, path):
        inside.set()
        time.sleep(0.001)
        return []

def work():
    while True:
        llm.generate([5], rows=2, ignore_eos=True)

inside = threading.Event()
llm = kapitsa.load(sys.argv[1], draft=Slow(), quantize="none", threads=1)
for _ in range(2):
    threading.Thread(target=work, daemon=True).start()
inside.wait()
"""


def test_the_program_may_end_while_daemon_threads_generate(tiny):
    load(tiny)  # converting would write to stderr
    command = [sys.executable, "-c", ENDS_IN_A_ROUND, tiny]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (ended.returncode, ended.stderr) == (0, "")


# Modules are cleared once no other thread may run, so the loader asks for the GIL too late.
ENDS_IN_A_LOAD = """
import sys, threading, time, kapitsa
from kapitsa import _core

class Lingering:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)

def work(file, backend):
    while True:
        started.set()
        _core.EngineBuilder(file, backend, 1 << 30)

started, sys.lingering = threading.Event(), Lingering()
arguments = (_core.NativeFile(sys.argv[1].encode()), _core.cpu_backend(1, ""))
threading.Thread(target=work, args=arguments, daemon=True).start()
started.wait()
"""


def test_the_program_may_end_while_a_daemon_thread_loads():
    command = [sys.executable, "-c", ENDS_IN_A_LOAD, ROOT / "tests/samples/version-1.kap"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (ended.returncode, ended.stderr) == (0, "")
