"""More threads than cores, a busy neighbour, and machines that can only be simulated."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from statistics import median

import numpy as np

from harness.passes import random_ids
from harness.processes import started
from harness.results import Cell, Table
from harness.setting import LONG, SMALL, Setting, label
from harness.simulator import Machine, simulate
from harness.timing import in_turns, median_ms
from kapitsa import _core
from kapitsa._cli.prompts import as_prompt
from kapitsa._engine.runtime import Runtime

_MACHINES = {8: Machine(75), 16: Machine(75), 64: Machine(400)}
_PLAIN, _TREES, _PROMPT = "Plain round", "Round with a tree of 6", "Prompt of 256 tokens"
_GREEDY = {"temperature": 0, "ignore_eos": True}


def _run(
    setting: Setting, runtime: Runtime, work: str, threads: int, record: bool
) -> tuple[float, int, list[_core.RecordedJob]]:
    """Milliseconds, passes and jobs. A new engine and pinned trees make the work the same."""
    pool, passes = runtime.backend.threads, [1]
    if work == _PROMPT:
        scorer = _core.Scorer(runtime.model, runtime.backend)
        ids = random_ids(runtime, setting.size(256, 32))

        def action() -> None:
            scorer.read(ids, 1)
    else:
        engine, prompt = runtime.fresh(1 << 30), as_prompt(runtime, setting.prompts()[0].text)
        options = _GREEDY | ({"rows": 6} if work == _TREES else {"speculate": False})
        pool.pin(setting.threads)
        engine.generate(prompt, options | {"max_tokens": 2})  # so that the prompt is cached
        options |= {"max_tokens": setting.size(24, 5)}

        def action() -> None:
            passes[0] += engine.generate(prompt, options).stats.rounds

    pool.pin(threads)
    if record:
        pool.start_recording()
    return median_ms(action, 1), passes[0], pool.stop_recording()


def _gb_per_s(setting: Setting) -> float:
    """What two threads read from memory here, by NumPy and so independently of the engine."""
    halves = np.ones((2, setting.size(1 << 27, 1 << 10)), np.float32)
    with ThreadPoolExecutor(2) as pool:
        return halves.nbytes / median_ms(lambda: list(pool.map(np.max, halves)), 9) / 1e6


def _checked(setting: Setting) -> Table:
    runtime = setting.load(setting.model(), [SMALL], threads=2)
    machine = Machine(_gb_per_s(setting))

    def ms(work: str, threads: int, record: bool) -> float:
        measured, passes, jobs = _run(setting, runtime, work, threads, record)
        return (simulate(jobs, threads, machine)[0] if record else measured) / passes

    rows: list[list[Cell]] = []
    for work in (_PLAIN, _TREES):
        sides = [partial(ms, work, n, record) for n in (1, 2) for record in (False, True)]
        times = list(map(median, in_turns(sides, setting.size(3, 1))))
        rows.append([work, times[1] / times[0], times[3] / times[2]])
    caption = f"Simulated over measured time for {label(setting.model())}, "
    caption += f"given the {machine.gb_per_s:.0f} GB/s that this machine's memory delivers:"
    return Table("checked", caption, ["", "1 thread", "2 threads"], rows)


def _usual_jobs(
    setting: Setting, runtime: Runtime, work: str, cores: int
) -> tuple[int, list[_core.RecordedJob]]:
    """Passes, and each job as the middle one of three recordings has it. When the system pauses the
    recording thread, a task looks long, and all the simulated cores would wait for it."""
    runs = [_run(setting, runtime, work, cores, record=True) for _ in range(3)]
    copies = zip(*(jobs for _, _, jobs in runs), strict=True)
    return runs[0][1], [sorted(c, key=lambda j: j.serial_ms + sum(j.task_ms))[1] for c in copies]


def _simulated(setting: Setting) -> Table:
    runtime = setting.load(setting.model(LONG), [SMALL], threads=max(_MACHINES))
    rows: list[list[Cell]] = []
    for work in (_PLAIN, _TREES, _PROMPT):
        for cores, machine in _MACHINES.items():
            passes, jobs = _usual_jobs(setting, runtime, work, cores)
            ms, *shares = simulate(jobs, cores, machine)
            shared = round(sum(job.threads > 1 and not job.prologue for job in jobs) / passes)
            rows.append([work, cores, shared, ms / passes, *(100 * share for share in shares)])
    columns = ["", "Cores", "Hand-overs", "ms", "Serial and hand-overs, %", "Idle, %"]
    return Table("simulated", f"Simulated, for {label(setting.model(LONG))}:", columns, rows)


def _crowded(setting: Setting) -> Table:
    def speed(runtime: Runtime, pinned: int | None) -> float:
        runtime.backend.threads.pin(pinned)
        options = _GREEDY | {"max_tokens": setting.size(200, 8), "speculate": False}
        return (options["max_tokens"] - 1) / runtime.generate([1], options).stats.decode_s

    runtimes = [setting.load(SMALL, quantize="q8", threads=most) for most in (2, 4, 16)]
    sides = [partial(speed, runtimes[-1], count) for count in (1, 2, 16)]
    sides += [partial(speed, runtime, None) for runtime in runtimes]
    rows: list[list[Cell]] = []
    for busy in (False, True):
        with started(sys.executable, "-c", "while True: pass") if busy else nullcontext():
            speeds = map(median, in_turns(sides, setting.size(3, 1)))
            rows.append(["Beside a busy process" if busy else "Alone", *speeds])
    columns = ["Threads", *(f"{count} fixed" for count in (1, 2, 16))]
    columns += [f"Learned, up to {most}" for most in (2, 4, 16)]
    return Table("crowded", f"Plain decoding of {label(SMALL)} at q8, tokens/s:", columns, rows)


def measure(setting: Setting) -> Iterator[Table]:
    tables = {"crowded": _crowded, "checked": _checked, "simulated": _simulated}
    for case in setting.cases(list(tables)):
        yield tables[case](setting)
