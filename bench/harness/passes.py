"""Passes and prompts of random tokens, beside llama.cpp on a GGUF file.

llama.cpp's time is with flash attention on or off, whichever is faster for that measure.
"""

import random
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from harness.llama import FLASH_ATTENTION, Probe
from harness.setting import Setting
from harness.timing import in_turns, median_ms
from kapitsa import _core
from kapitsa._engine.runtime import Runtime

CONTEXT = 128  # tokens before the passes
_PASSES = 3  # in a turn


def random_ids(runtime: Runtime, count: int) -> list[int]:
    return random.choices(range(runtime.model.vocabulary), k=count)


def _probes(stack: ExitStack, setting: Setting, gguf: Path, context: int) -> list[Probe]:
    probe = setting.llama.probe
    return [stack.enter_context(probe(gguf, fa, context)) for fa in FLASH_ATTENTION]


def _our_pass(runtime: Runtime, scorer: _core.Scorer, rows: int) -> None:
    """A tree with all of its logits, and the commit of a path, which recurrent layers pay for."""
    scorer.branch(_core.Tree(random_ids(runtime, rows), [-1, *(n // 2 for n in range(rows - 1))]))
    scorer.commit(rows - 1)


def rows_ms(
    setting: Setting, runtime: Runtime, gguf: Path, sizes: Sequence[int]
) -> list[tuple[float, float]]:
    """For each number of rows, our milliseconds and llama.cpp's."""
    turns, found = setting.size(5, 1), []
    room = CONTEXT + turns * _PASSES * max(sizes)
    with ExitStack() as stack:
        probes = _probes(stack, setting, gguf, room)
        for rows in sizes:
            scorer, context = _core.Scorer(runtime.model, runtime.backend), setting.size(CONTEXT, 8)
            scorer.read(random_ids(runtime, context), 0)
            for probe in probes:
                probe.pass_ms(0, context, all_logits=False)
            sides = [partial(median_ms, partial(_our_pass, runtime, scorer, rows), _PASSES)]
            sides += [partial(probe.pass_ms, context, rows, _PASSES) for probe in probes]
            ours, *theirs = map(median, in_turns(sides, turns))
            found.append((ours, min(theirs)))
    return found


def faster_attention(setting: Setting, gguf: Path) -> str:
    """The value of llama.cpp's -fa with which it decodes faster after a short prompt."""
    context = setting.size(2 * CONTEXT, 8)
    with ExitStack() as stack:
        probes = _probes(stack, setting, gguf, 4 * CONTEXT)
        for probe in probes:
            probe.pass_ms(0, context, all_logits=False)
        turns = in_turns(
            [partial(p.pass_ms, context, 1, _PASSES) for p in probes], setting.size(4, 1)
        )
    return min(zip(map(median, turns), FLASH_ATTENTION, strict=True))[1]


def _read(scorer: _core.Scorer, ids: list[int]) -> None:
    """In the chunks that the engine would choose."""
    while ids:
        size = scorer.chunk_size()
        scorer.read(ids[:size], int(len(ids) <= size))
        ids = ids[size:]


def prompt_speeds(setting: Setting, runtime: Runtime, gguf: Path, tokens: int) -> list[float]:
    """Our tokens a second and llama.cpp's. The sides take turns at eighths of the prompt, and after
    three of them llama.cpp goes on only with the setting that read the third faster."""
    piece, ours = tokens // 8, 0.0
    scorer = _core.Scorer(runtime.model, runtime.backend, tokens)
    with ExitStack() as stack:
        probes = _probes(stack, setting, gguf, tokens)
        theirs: dict[int, list[float]] = {at: [] for at in range(len(probes))}
        for probe in probes:
            probe.pass_ms(0, 1)  # its first pass also reads the file
        for done in range(8):
            ours += median_ms(partial(_read, scorer, random_ids(runtime, piece)), 1)
            for at, times in theirs.items():
                times.append(probes[at].pass_ms(done * piece, piece, all_logits=False))
            if done == 2:
                theirs = dict([min(theirs.items(), key=lambda side: side[1][-1])])
    return [8000 * piece / ms for ms in (ours, *map(sum, theirs.values()))]
