"""Greedy decode speed at 4 bits: llama.cpp, Kapitsa's plain decoding, and Kapitsa's default.

The sides alternate prompt by prompt on the same token ids, and replies end by themselves.
"""

import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import kapitsa
import peer
from kapitsa.cli.comparison import WARM_UP_PROMPTS, warmed_up
from kapitsa.cli.prompts import BenchPrompt, as_prompt, read_prompt_set
from kapitsa.cli.table import format_table

# Given ids and a limit: the tokens after the first, and their seconds.
Side = Callable[[Sequence[int], int], tuple[int, float]]
Speeds = dict[str, dict[str, float]]  # by category, then side

_FLASH_ATTENTION = ("on", "off")  # which is faster depends on the processor and the context


def measure(
    sides: dict[str, Side], llm: kapitsa.LLM, prompts: list[BenchPrompt], max_tokens: int
) -> Speeds:
    runs: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    names = list(sides)
    for index, prompt in enumerate(prompts):
        ids = llm.tokenize(as_prompt(llm, prompt.text))
        # The second term keeps a category that recurs at a fixed interval from one fixed order.
        turn = (index + index // 8) % len(names)
        for name in names[turn:] + names[:turn]:
            runs[prompt.category][name].append(sides[name](ids, max_tokens))
        print(f"{index + 1}/{len(prompts)}", file=sys.stderr)
    return {
        category: {
            name: sum(tokens for tokens, _ in by[name]) / sum(seconds for _, seconds in by[name])
            for name in names
        }
        for category, by in runs.items()
    }


def report(speeds: Speeds) -> str:
    for row in speeds.values():
        row["plain / best llama.cpp"] = row["plain"] / max(
            row[f"llama.cpp -fa {setting}"] for setting in _FLASH_ATTENTION
        )
        row["default / plain"] = row["default"] / row["plain"]
    columns = list(next(iter(speeds.values())))
    means = {name: statistics.geometric_mean(s[name] for s in speeds.values()) for name in columns}
    rows = [
        [label, *(f"{row[name]:.2f}x" if "/" in name else f"{row[name]:.1f}" for name in columns)]
        for label, row in [*speeds.items(), ("geometric mean", means)]
    ]
    return format_table([["tok/s", *columns], *rows])


def main() -> None:
    flags = peer.parser(__doc__, "HuggingFaceTB/SmolLM2-1.7B-Instruct")
    flags.add_argument("--prompts", help="default: the set that `kapitsa bench` uses")
    flags.add_argument("--max-tokens", type=int, default=128)
    arguments = flags.parse_args()
    llama = peer.Peer(arguments.llama_cpp, arguments.threads)
    gguf = llama.gguf(arguments.model, "Q4_0")
    llm = warmed_up(kapitsa.load(arguments.model, quantize="q4", threads=arguments.threads), {})
    replies: dict[tuple[int, ...], set[tuple[int, ...]]] = defaultdict(set)

    def ours(speculate: bool, ids: Sequence[int], max_tokens: int) -> tuple[int, float]:
        reply = llm.generate(ids, max_tokens=max_tokens, temperature=0, speculate=speculate)
        replies[tuple(ids)].add(tuple(reply.tokens))
        return len(reply.tokens) - 1, reply.stats.decode_s

    with ExitStack() as servers:
        sides: dict[str, Side] = {}
        for setting in _FLASH_ATTENTION:
            server = servers.enter_context(llama.serve(gguf, "-fa", setting))
            server.decode(llm.tokenize(as_prompt(llm, WARM_UP_PROMPTS[0])), 16)
            sides[f"llama.cpp -fa {setting}"] = server.decode
        sides |= {"plain": partial(ours, False), "default": partial(ours, True)}
        speeds = measure(sides, llm, read_prompt_set(arguments.prompts), arguments.max_tokens)

    print(report(speeds))
    changed = sum(len(variants) > 1 for variants in replies.values())
    print(
        f"\nOn {llm._parts.backend.name}. Speculation changed {changed} of {len(replies)} replies."
    )


if __name__ == "__main__":
    main()
