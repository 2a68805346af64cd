"""Single passes on random tokens: plain decoding, the cost of rows, and reading a prompt.

Our plain decoding is timed through `generate`. llama.cpp's is its bare pass, with no sampling, and
with flash attention on or off, whichever is faster for that measure.
"""

import random
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from kapitsa import _core
from kapitsa._cli.table import format_table
from kapitsa._engine.runtime import Runtime
from parts import peer
from parts.speed.setting import Result, Setting
from parts.timing import median_ms

_TURNS = 5
_TOKENS = 16  # in each turn
_SHALLOW, _TRIAL, _DEEP = 100, 1000, 4000
_PROMPT = 512
_ROWS = (1, 2, 3, 4, 6, 8, 12, 16)

Timer = Callable[[], float]  # milliseconds


def random_ids(count: int, seed: int = 0) -> list[int]:
    """A longer list starts with a shorter one."""
    dice = random.Random(seed)
    return [dice.randrange(100, 30000) for _ in range(count)]


def token_ms(runtime: Runtime, context: int) -> float:
    """After the first call, the prefix cache holds the prompt."""
    reply = runtime.generate(
        random_ids(context),
        {"max_tokens": _TOKENS + 1, "temperature": 0, "ignore_eos": True, "speculate": False},
    )
    return 1000 * reply.stats.decode_s / _TOKENS


def tree_ms(scorer: _core.Scorer, rows: int, count: int) -> float:
    tree = _core.Tree(random_ids(rows), [-1, *(row // 2 for row in range(rows - 1))])
    return median_ms(partial(scorer.branch, tree), count)


def _alternate(
    label: str, ours: Timer, theirs: Sequence[Timer], turns: int = _TURNS
) -> list[tuple[float, float]]:
    """Our time and theirs in each turn. Theirs is from the setting with the lower median."""
    mine, *others = zip(
        *([timer() for timer in (ours, *theirs)] for _ in range(turns)), strict=True
    )
    best = min(others, key=statistics.median)
    print(
        f"{label}: {statistics.median(mine):.1f} ms, llama.cpp {statistics.median(best):.1f} ms",
        flush=True,
    )
    return list(zip(mine, best, strict=True))


def _speed_up(measure: str, times: Sequence[tuple[float, float]]) -> Result:
    return Result.mean(measure, (theirs / ours for ours, theirs in times))


def _decode(label: str, runtime: Runtime, sides: Sequence[peer.Follower], context: int) -> Result:
    theirs = [partial(side.pass_ms, context, 1, _TOKENS) for side in sides]
    times = _alternate(f"A token, {label}", partial(token_ms, runtime, context), theirs)
    return _speed_up(f"Plain decode over llama.cpp's, {label}", times)


def _bandwidth(setting: Setting, runtime: Runtime) -> Result:
    model = runtime.model
    size = model.weight_bytes + _SHALLOW * model.kv_bytes(runtime.backend, 1)
    rates = [
        (1000 * size / token_ms(runtime, _SHALLOW), setting.llama.read_bandwidth())
        for _ in range(_TURNS)
    ]
    ours, most = (statistics.median(side) / 1e9 for side in zip(*rates, strict=True))
    print(f"Plain decoding reads {ours:.1f} GB/s, and the machine {most:.1f} GB/s")
    return Result.mean(
        "Plain decode's bytes a second over read bandwidth", (a / b for a, b in rates)
    )


def _rows(setting: Setting, runtime: Runtime, sides: Sequence[peer.Follower]) -> Result:
    scorer = _core.Scorer(runtime.model, runtime.backend)
    scorer.read(random_ids(_SHALLOW), 0)

    times = {
        rows: _alternate(
            f"{rows} rows",
            partial(tree_ms, scorer, rows, 3),
            [partial(side.pass_ms, _SHALLOW, rows, 3) for side in sides],
        )
        for rows in _ROWS
    }
    mine, theirs = (
        [statistics.median(pair[side] for pair in times[rows]) for rows in _ROWS] for side in (0, 1)
    )
    lines = {"Kapitsa": mine, "llama.cpp": theirs}
    print(
        format_table(
            [
                ["ms for rows", *map(str, _ROWS)],
                *([name, *(f"{x:.0f}" for x in line)] for name, line in lines.items()),
            ]
        )
    )
    if setting.chart is not None:
        _draw(setting.chart, lines)
    return Result.mean("An 8-row pass over llama.cpp's, in time", (a / b for a, b in times[8]))


def _draw(path: Path, lines: dict[str, list[float]]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, line in lines.items():
        axes.plot(_ROWS, line, marker="o", label=name)
    axes.set(xlabel="rows in a pass", ylabel="milliseconds", xticks=_ROWS, ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _prompt(runtime: Runtime, sides: Sequence[peer.Follower]) -> Result:
    seeds = iter(range(1, 100))

    def ours() -> float:
        return (
            1000
            * runtime.generate(random_ids(_PROMPT, next(seeds)), {"max_tokens": 1}).stats.prefill_s
        )

    theirs = [partial(side.pass_ms, 0, _PROMPT, all_logits=False) for side in sides]
    times = _alternate(f"A prompt of {_PROMPT}", ours, theirs, turns=3)
    return _speed_up(f"Prompt speed over llama.cpp's, {_PROMPT} tokens", times)


def _deep(runtime: Runtime, sides: Sequence[peer.Follower]) -> Result:
    """Reading that far takes long, so only the setting that is ahead at a quarter of it goes on.

    Each side continues the text that `_prompt` left it with.
    """
    for side in sides:
        side.pass_ms(_PROMPT, _TRIAL - _PROMPT, all_logits=False)
    best = sides[peer.faster_follower(sides, _TRIAL)]
    best.pass_ms(_TRIAL, _DEEP - _TRIAL, all_logits=False)
    return _decode(f"at {_DEEP:,} tokens", runtime, [best], _DEEP)


def measure(setting: Setting) -> list[Result]:
    gguf, runtime = setting.llama.gguf, setting.load()
    with setting.llama.followers(gguf(setting.model, peer.FASTEST), _DEEP + 96, _SHALLOW) as sides:
        results = [
            _decode(f"at {_SHALLOW} tokens", runtime, sides, _SHALLOW),
            _bandwidth(setting, runtime),
            _rows(setting, runtime, sides),
            _prompt(runtime, sides),
            _deep(runtime, sides),
        ]
    mixed = gguf(setting.model, "Q4_K_M")
    others: list[tuple[str, str | Path, str, Path]] = [
        ("q8 against Q8_0", setting.model, "q8", gguf(setting.model, "Q8_0")),
        ("one Q4_K_M file", mixed, "auto", mixed),
        ("the small model", setting.small_model, "q4", gguf(setting.small_model, peer.FASTEST)),
    ]
    for label, model, quantize, file in others:
        runtime = setting.load("none", model, quantize)
        with setting.llama.followers(file, 1024, _SHALLOW) as sides:
            results.append(_decode(label, runtime, sides, _SHALLOW))
    print()
    return results
