"""Several replies at once: what speculation gains, and the whole job beside llama-server."""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from harness.llama import FASTEST, FLASH_ATTENTION, GREEDY
from harness.processes import Server, our_server
from harness.results import Table
from harness.setting import Setting, label
from kapitsa import _core
from kapitsa._cli.prompts import as_prompt
from kapitsa._engine.runtime import Runtime

# Each asks for a long reply and gives nothing to copy, since a reply that is forced past its end
# repeats itself and flatters the context drafter.
_TASKS = (
    "Explain in detail how {} works.",
    "Write a Python class that simulates {}, with docstrings.",
    "Write a short story in which {} matters.",
    "List ten common faults of {}, and how to fix each.",
)
_THINGS = ["lift", "thermostat", "dam", "printer", "library", "bakery", "telescope", "windmill"]
_THINGS += ["harbour", "loom"]
_PEER_STREAMS = 4


def prompts_for(runtime: Runtime) -> list[list[int]]:
    pairs = itertools.product(range(len(_THINGS)), enumerate(_TASKS))
    texts = (task.format("a " + _THINGS[(n + 3 * at) % len(_THINGS)]) for n, (at, task) in pairs)
    return [runtime.tokenize(as_prompt(runtime, text), {}) for text in texts]


def decoding_speeds(
    runtime: Runtime, engines: Sequence[_core.Engine], prompts: Sequence[list[int]], tokens: int
) -> list[float]:
    """Tokens a second in all, without and with speculation, while every stream is decoding.

    The two engines take turns pass by pass, so the machine's drift touches both alike.
    """
    live, counts, seconds = {}, [0, 0], [0.0, 0.0]
    for side, engine in enumerate(engines):
        options = {"temperature": 0, "speculate": side == 1}
        live[side] = [engine.add(runtime.prepare(prompt, options).request) for prompt in prompts]
        while len(engine.ready()) < len(prompts):
            engine.step()
        for sequence in live[side]:
            engine.take(sequence)
    while live:
        side = min(live, key=counts.__getitem__)
        started = time.perf_counter()
        engines[side].step()
        seconds[side] += time.perf_counter() - started
        outputs = [engines[side].take(sequence) for sequence in live[side]]
        counts[side] += sum(len(output.tokens) for output in outputs)
        if counts[side] >= tokens * len(prompts) or any(each.finish_reason for each in outputs):
            for sequence in live.pop(side):
                engines[side].cancel(sequence)
    return [count / taken for count, taken in zip(counts, seconds, strict=True)]


def _job_speed(
    server: Server, extra: Mapping[str, object], tokens: int, prompts: list[list[int]]
) -> float:
    bodies = [{"prompt": prompt, "max_tokens": tokens, **extra} for prompt in prompts]
    started = time.perf_counter()
    with ThreadPoolExecutor(_PEER_STREAMS) as clients:
        answers = list(clients.map(partial(server.call, "/v1/completions"), bodies))
    made: int = sum(answer["usage"]["completion_tokens"] for answer in answers)
    return made / (time.perf_counter() - started)


def _beside_peer(setting: Setting, prompts: list[list[int]], tokens: int) -> Table:
    model, rows = setting.model(), []
    warm_up, timed = prompts[-_PEER_STREAMS:], prompts[: setting.size(2, 1) * _PEER_STREAMS]
    sides = {
        "Kapitsa": our_server(model, "--quantize", setting.quantize, "--threads", setting.threads)
    }
    for mode in FLASH_ATTENTION:
        flags = ("-fa", mode, "-np", _PEER_STREAMS)
        sides[f"llama-server -fa {mode}"] = setting.llama.serve(
            setting.gguf(model, FASTEST), *flags
        )
    for name, side in sides.items():
        extra = {"temperature": 0} if name == "Kapitsa" else GREEDY
        with side as server:
            _job_speed(server, extra, tokens // 4, warm_up)
            rows.append((name, _job_speed(server, extra, tokens, timed)))
    caption = f"{_PEER_STREAMS} clients get {len(timed)} replies of {tokens} tokens:"
    return Table("servers", caption, ["Server", "Tok/s in all"], rows)


def measure(setting: Setting) -> Iterator[Table]:
    model, tokens = setting.model(), setting.size(64, 4)
    runtime = setting.load(model, setting.size("auto", "context"))
    prompts, speeds = prompts_for(runtime), []
    for streams in setting.size((1, 2, 4, 8, _core.MOST_RUNNING), (2,)):
        engines = [runtime.builder.build(runtime.context, 0) for _ in range(2)]
        decoding_speeds(runtime, engines, prompts[-min(streams, 8) :], tokens // 4)
        plain, ours = decoding_speeds(runtime, engines, prompts[:streams], tokens)
        speeds.append((streams, plain, ours / plain))
    runtime.close()
    yield Table(
        "streams",
        f"{label(model)} decodes {tokens} tokens for each stream, with an untrained budget:",
        ["Streams", "Total plain speed, relative", "Speculation over plain"],
        [(streams, plain / speeds[0][1], gain) for streams, plain, gain in speeds],
    )
    yield _beside_peer(setting, prompts, tokens)
