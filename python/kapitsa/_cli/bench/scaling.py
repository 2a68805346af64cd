"""Times prompts and replies against the thread count."""

import platform
from collections.abc import Iterator, Sequence
from typing import Any

from kapitsa import _core
from kapitsa._base.progress import status
from kapitsa._cli.bench.comparison import Pair, run_pairs, summarize
from kapitsa._cli.bench.prompt_set import BenchPrompt
from kapitsa._cli.prompts import as_prompt
from kapitsa._cli.table import figure, format_table
from kapitsa._engine.request import Options
from kapitsa._engine.runtime import Runtime

PROMPT_TOKENS = 512
LEARNED = "learned"


def thread_counts(most: int) -> list[int]:
    """Powers of two, from 16 on with those halfway between, and the last."""
    steps = {*(2**power for power in range(11)), *(24 * 2**power for power in range(6))}
    return [*sorted(count for count in steps if count < most), most]


def measure_scaling(
    runtime: Runtime, prompts: Sequence[BenchPrompt], options: Options, repeats: int
) -> dict[str, Any]:
    """A row for each fixed count, and one in which the engine chooses."""
    threads = runtime.backend.threads
    rows: list[dict[str, Any]] = []
    expected = None
    for count in [*thread_counts(threads.most), None]:
        status(f"threads: {count or LEARNED}")
        threads.pin(count)
        pairs = list(run_pairs(runtime, prompts, options, repeats))
        expected = expected or _tokens(pairs)
        overall = summarize(pairs)["overall"]
        rows.append(
            {
                "threads": count or LEARNED,
                "prompt_tok_s": max(_prompt_speeds(runtime, prompts, repeats + 1)),
                "plain_tok_s": overall["plain"]["decode_tok_s"],
                "speculative_tok_s": overall["speculative"]["decode_tok_s"],
                "speedup": overall["speedup"],
                "tokens_match": overall["tokens_match"] and _tokens(pairs) == expected,
            }
        )
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cores": _core.usable_cores("/"),
        "nodes": threads.nodes,
        "scaling": rows,
        "learned": dict(zip(("prompts", "verifying", "drafting"), threads.learned, strict=True)),
    }


def _tokens(pairs: Sequence[Pair]) -> list[Sequence[int]]:
    return [pair.plain.tokens for pair in pairs]


def _prompt_speeds(runtime: Runtime, prompts: Sequence[BenchPrompt], runs: int) -> Iterator[float]:
    """The first run also grows the engine's chunks to their size."""
    ids = [
        token for item in prompts for token in runtime.tokenize(as_prompt(runtime, item.text), {})
    ]
    ids = (ids * PROMPT_TOKENS)[: min(PROMPT_TOKENS, runtime.context - 1)]
    engine = runtime.fresh()
    for _ in range(runs):
        yield len(ids) / engine.generate(ids, {"max_tokens": 1, "speculate": False}).stats.prefill_s


def scaling_table(report: dict[str, Any]) -> str:
    table = [["threads", "prompt tok/s", "plain tok/s", "spec tok/s", "speed-up", "same tokens"]]
    for row in report["scaling"]:
        speeds = [figure(row[f"{kind}_tok_s"], 1) for kind in ("prompt", "plain", "speculative")]
        same = "yes" if row["tokens_match"] else "NO"
        table.append([str(row["threads"]), *speeds, figure(row["speedup"], unit="x"), same])
    learned = ", ".join(f"{count} for {phase}" for phase, count in report["learned"].items())
    machine = "{system}; usable cores: {cores}; memory nodes in use: {nodes}".format_map(report)
    return f"{machine}\n\n{format_table(table)}\n\nLearned threads: {learned}."
