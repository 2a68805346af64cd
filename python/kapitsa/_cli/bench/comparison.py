"""Times speculation on against off, so that the ratio can be trusted.

The two alternate prompt by prompt, and take turns to go first. Each repeat gets a new engine that
warms up on other prompts, so no drafter has seen a prompt or its answer before it is timed.
"""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kapitsa import Reply
from kapitsa._cli.bench.prompt_set import BenchPrompt
from kapitsa._cli.prompts import as_prompt
from kapitsa._engine.request import Options
from kapitsa._engine.runtime import Runtime

WARM_UP_TOKENS = 96
WARM_UP_PROMPTS = (
    "Describe how bread is made, from the field to the oven.",
    "Write a JavaScript function that formats a number of seconds as h:mm:ss, with two examples.",
)
_PHASES = ("tokenize_s", "queue_s", "prefill_s", "ttft_s", "decode_s", "total_s")


@dataclass(frozen=True)
class Pair:
    category: str
    plain: Reply
    speculative: Reply


def warmed_up(runtime: Runtime, options: Options, cache_bytes: int = 0) -> Runtime:
    """A fresh engine, whose budget has seen only other prompts."""
    fresh = runtime.fresh(cache_bytes)
    for text in WARM_UP_PROMPTS:
        ids = runtime.tokenize(as_prompt(runtime, text), options)[-max(1, runtime.context // 2) :]
        raw: Options = {"enable_thinking": None, "template_options": None}
        fresh.generate(ids, options | raw | {"max_tokens": WARM_UP_TOKENS})
    return fresh


def run_pairs(
    runtime: Runtime, prompts: Sequence[BenchPrompt], options: Options, repeats: int
) -> Iterator[Pair]:
    modes: list[Options] = [options | {"speculate": False, "rows": None}, options]
    for repeat in range(repeats):
        engine = warmed_up(runtime, options)
        for index, item in enumerate(prompts):
            prompt = as_prompt(runtime, item.text)
            order = (0, 1) if (index + repeat) % 2 == 0 else (1, 0)
            replies = {mode: engine.generate(prompt, modes[mode]) for mode in order}
            yield Pair(item.category, plain=replies[0], speculative=replies[1])


def summarize(pairs: Sequence[Pair]) -> dict[str, Any]:
    """A figure is None where replies ended too early to have it."""
    categories = {
        name: _compare([pair for pair in pairs if pair.category == name])
        for name in dict.fromkeys(pair.category for pair in pairs)
    }
    speedups = [entry["speedup"] for entry in categories.values() if entry["speedup"]]
    return {
        "categories": categories,
        "overall": _compare(pairs),
        "speedup": {
            "geometric_mean": statistics.geometric_mean(speedups) if speedups else None,
            "lowest": min(speedups, default=None),
            "highest": max(speedups, default=None),
        },
    }


def _compare(pairs: Sequence[Pair]) -> dict[str, Any]:
    plain = _totals([pair.plain for pair in pairs])
    speculative = _totals([pair.speculative for pair in pairs])
    return {
        "replies": len(pairs),
        "plain": plain,
        "speculative": speculative,
        "speedup": _ratio(speculative["decode_tok_s"], plain["decode_tok_s"]),
        "tokens_match": all(pair.plain.tokens == pair.speculative.tokens for pair in pairs),
    }


def _totals(replies: Sequence[Reply]) -> dict[str, float | None]:
    """Counts are totals, and phases are means per reply."""

    def total(name: str) -> float:
        amount: float = sum(getattr(reply.stats, name) for reply in replies)
        return amount

    tokens = sum(len(reply.tokens) for reply in replies)
    decoded = tokens - len(replies)  # each prompt's pass gave one
    return {
        "tokens": tokens,
        **{name: total(name) for name in ("prompt_tokens", "rounds", "drafted", "accepted")},
        "tokens_per_round": _ratio(decoded, total("rounds")),
        "draft_ms_per_round": _ratio(1000 * total("draft_s"), total("rounds")),
        "verify_ms_per_round": _ratio(1000 * total("verify_s"), total("rounds")),
        "decode_tok_s": _ratio(decoded, total("decode_s")),
        **{name: total(name) / len(replies) for name in _PHASES},
    }


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None
