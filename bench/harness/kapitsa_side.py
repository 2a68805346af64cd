"""Works for the benchmark with the Kapitsa of this Python, which may be an earlier release.

Its argument is those of `load`. Each line of input names a function below, with its arguments.
"""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import kapitsa
from kapitsa import _core


def reply(llm: kapitsa.LLM, prompt: Any, options: dict[str, Any]) -> list[Any]:
    """The fields of a Turn."""
    started = time.perf_counter()
    made = llm.generate(prompt, **options)
    stats, waited = made.stats, time.perf_counter() - started - made.stats.decode_s
    read = stats.prompt_tokens - stats.cached_tokens
    return [made.text, read, waited, len(made.tokens) - 1, stats.decode_s]


def stream(llm: kapitsa.LLM, prompt: Any, options: dict[str, Any]) -> list[Any]:
    return [chunk.text for chunk in llm.stream(prompt, **options)]


def pass_ms(llm: kapitsa.LLM, context: int, rows: int) -> list[Any]:
    scorer = _core.Scorer(llm._runtime.model, llm._runtime.backend)
    scorer.read(range(context), 0)
    tree, times = _core.Tree(range(rows), [-1, *(row // 2 for row in range(rows - 1))]), []
    for _ in range(5):
        started = time.perf_counter()
        scorer.branch(tree)
        times.append(1000 * (time.perf_counter() - started))
    return times


def memory(llm: kapitsa.LLM) -> list[Any]:
    """The bytes of the weights, and the most that were ever resident."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform == "linux":  # where that includes the size of the parent
        peak = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return [llm._runtime.model.weight_bytes, peak]


def close(llm: kapitsa.LLM) -> list[Any]:
    llm.close()
    return []


if __name__ == "__main__":
    loaded = kapitsa.load(**json.loads(sys.argv[1]))
    for name, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(globals()[name](loaded, *arguments)), flush=True)
