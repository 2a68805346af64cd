"""What sampling adds to a token, with a large vocabulary and a model that takes little time."""

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from harness import random_models
from harness.results import Table
from harness.setting import Setting
from harness.timing import in_turns, median_ms
from kapitsa._engine.runtime import Runtime

_SHAPE = replace(
    random_models.DENSE, name="wide", layers=4, hidden=64, feed_forward=64, vocabulary=151_936
)
# The logits of this model spread by about 8, so that nearly all tokens count at a temperature of 8.
_SETTINGS: dict[str, dict[str, float]] = {
    "Temperature alone": {"temperature": 4},
    "top_k 20 and top_p 0.9": {"temperature": 4, "top_k": 20, "top_p": 0.9},
    "top_p 0.9, a peaked distribution": {"temperature": 1, "top_p": 0.9},
    "top_p 0.9, a flat distribution": {"temperature": 8, "top_p": 0.9},
}
_BATCHES, _PASSES = (1, 8), 20


def _token_ms(runtime: Runtime, options: Mapping[str, float], streams: int) -> float:
    engine = runtime.builder.build(runtime.context, 0)
    for seed in range(streams):
        job = runtime.prepare([seed + 1], {"seed": seed, "ignore_eos": True, **options})
        engine.add(job.request)
    while len(engine.ready()) < streams:
        engine.step()
    return sum(median_ms(engine.step, 1) for _ in range(_PASSES)) / (_PASSES * streams)


def measure(setting: Setting) -> Iterator[Table]:
    runtime = setting.load(random_models.file(_SHAPE, setting.llama.models))

    def added_ms(options: Mapping[str, float], streams: int) -> float:
        sides = [partial(_token_ms, runtime, o, streams) for o in ({"temperature": 0}, options)]
        greedy, sampled = in_turns(sides, setting.size(21, 1))
        return statistics.median(b - a for a, b in zip(greedy, sampled, strict=True))

    yield Table(
        "sampling",
        f"The time that sampling from {_SHAPE.vocabulary:,} tokens adds to a greedy token:",
        ["Sampling", *(f"{streams} at once, ms" for streams in _BATCHES)],
        [[name, *(added_ms(options, n) for n in _BATCHES)] for name, options in _SETTINGS.items()],
    )
