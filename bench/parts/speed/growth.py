"""Whether cost grows faster than the job: with ten times the context, and ten times the output."""

import statistics

from kapitsa._cli.bench.comparison import WARM_UP_PROMPTS, warmed_up
from kapitsa._cli.prompts import as_prompt
from kapitsa._cli.table import format_table
from kapitsa._engine.request import Options
from kapitsa._engine.runtime import Runtime
from parts.memory import MB, resident_bytes
from parts.speed.passes import token_ms
from parts.speed.setting import GREEDY, Result, Setting

_CONTEXTS = (800, 8000)


def _context(setting: Setting) -> list[Result]:
    runtime = setting.load()
    before = resident_bytes()
    memory = []
    for context in _CONTEXTS:
        token_ms(runtime, context)
        memory.append((resident_bytes() - before) / MB)
    turns = [[token_ms(runtime, context) for context in _CONTEXTS] for _ in range(5)]
    times = [statistics.median(column) for column in zip(*turns, strict=True)]
    rows = [
        [str(c), f"{t:.1f}", f"{m:.0f}"] for c, t, m in zip(_CONTEXTS, times, memory, strict=True)
    ]
    print(format_table([["context", "ms a token", "MB beyond the weights"], *rows]))
    return [
        Result.mean("Ten times the context: time for a token", (b / a for a, b in turns)),
        Result("Ten times the context: memory beyond the weights", memory[1] / memory[0]),
    ]


def _round_us(runtime: Runtime, tokens: int) -> tuple[float, float]:
    """For drafting, and for all that follows a round: detokenising, and the Python loop."""
    prompt = as_prompt(runtime, "Tell a long story. " + WARM_UP_PROMPTS[0])
    options: Options = {"temperature": 0.8, "seed": 1, "ignore_eos": True, "rows": 4}
    stats = warmed_up(runtime, GREEDY).generate(prompt, options | {"max_tokens": tokens}).stats
    rest = stats.decode_s - stats.draft_s - stats.verify_s
    return 1e6 * stats.draft_s / stats.rounds, 1e6 * rest / stats.rounds


def _output(setting: Setting) -> list[Result]:
    runtime = setting.load("context", setting.small_model)
    lengths = (setting.max_tokens, 10 * setting.max_tokens)
    usual, long = (_round_us(runtime, tokens) for tokens in lengths)
    rows = [
        [str(n), *(f"{x:.0f}" for x in times)]
        for n, times in zip(lengths, (usual, long), strict=True)
    ]
    print(
        format_table([["reply", "context drafter, us a round", "text and loop, us"], *rows]), "\n"
    )
    return [
        Result("Ten times the output: the drafter's time for a round", long[0] / usual[0]),
        Result("Ten times the output: the detokeniser's and the loop's", long[1] / usual[1]),
    ]


def measure(setting: Setting) -> list[Result]:
    return _context(setting) + _output(setting)
