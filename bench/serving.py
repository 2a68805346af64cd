"""Greedy decode speed through the servers at 4 bits, as a client sees it.

Tokens are counted only while all streams are decoding. Text forced past its end would flatter the
context drafter, so the prompts with the longest replies are used instead. The sides alternate on
the same token ids. No server caches prompts, and each number of streams gets a new one, which warms
up on other prompts.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from kapitsa import LLM
from kapitsa._cli.bench.comparison import WARM_UP_PROMPTS
from kapitsa._cli.bench.prompt_set import read_prompt_set
from kapitsa._cli.prompts import as_prompt
from kapitsa._cli.table import figure, format_table
from kapitsa._engine.load import load_runtime
from kapitsa._engine.runtime import Runtime
from parts import peer
from parts.flags import MODEL, parser
from parts.servers import Client, Group, Server, our_server

# Given how many tokens each stream should make: those that were counted, and their seconds.
Side = Callable[[Group, int], tuple[int, float]]

_STREAMS = (2, 4, 8)
_PEER_STREAMS = 4
_LONGEST_REPLY = 512
_WARM_UP_TOKENS = 16
_HEAD_START = 64  # tokens that a stream may make while the later prompts are read


def ours(server: Server, speculate: bool) -> Side:
    def tokens_in(event: Any) -> int:
        logprobs = event["choices"][0]["logprobs"]
        return len(logprobs["tokens"]) if logprobs else 0

    fields = {"max_tokens": _LONGEST_REPLY, "logprobs": 0, "speculate": speculate}
    return Client(server.port, "/v1/completions", fields, tokens_in).decode


def ours_alone(server: Server) -> Side:
    """Plain decoding sends an event for each token, so it needs no logprobs to be counted."""
    fields = {"max_tokens": _LONGEST_REPLY, "speculate": False}
    return Client(server.port, "/v1/completions", fields, lambda event: 1).decode


def theirs(server: Server) -> Side:
    fields = peer.GREEDY | {"n_predict": _LONGEST_REPLY, "return_tokens": True}
    return Client(server.port, "/completion", fields, lambda event: len(event["tokens"])).decode


def in_library(runtime: Runtime, group: Group, tokens: int) -> tuple[int, float]:
    reply = runtime.generate(
        group[0], {"max_tokens": tokens + 1, "temperature": 0, "speculate": False}
    )
    return len(reply.tokens) - 1, reply.stats.decode_s


def lasting(runtime: Runtime, prompts: Group, count: int, tokens: int) -> Group:
    """The first prompts whose replies have so many tokens, or else those that come closest."""
    replies = LLM(runtime).generate_batch(prompts, max_tokens=tokens, temperature=0)
    ranked = sorted(range(len(prompts)), key=lambda at: -len(replies[at].tokens))
    return [prompts[at] for at in sorted(ranked[:count])]


def measure(
    sides: dict[str, Side], prompts: Group, warm_up: Group, streams: int, tokens: int
) -> dict[str, float | None]:
    """Tokens a second for each side. None if some reply always ended before all had begun."""
    for side in sides.values():
        side([warm_up[at % len(warm_up)] for at in range(streams)], _WARM_UP_TOKENS)
    totals: dict[str, list[tuple[int, float]]] = defaultdict(list)
    names = list(sides)
    for number in range(len(prompts) // streams):
        group = prompts[number * streams : (number + 1) * streams]
        for name in names if number % 2 == 0 else names[::-1]:
            totals[name].append(sides[name](group, tokens))
            print(f"{streams} streams, {name}: {totals[name][-1][0]} tokens", file=sys.stderr)
    return {
        name: _ratio(sum(count for count, _ in runs), sum(seconds for _, seconds in runs))
        for name, runs in totals.items()
    }


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None


def report(speeds: dict[int, dict[str, float | None]]) -> str:
    rows = [["streams", "side", "tok/s", "ratio", "to"]]
    for streams, by_side in speeds.items():
        peers = [speed or 0 for name, speed in by_side.items() if name.startswith("llama")]
        bases = {
            "library, plain": by_side.get("library, plain"),
            "best llama-server": max(peers, default=0),
        }
        for name, speed in by_side.items():
            against = {} if name.startswith(("llama", "library")) else dict(bases)
            if name == "speculative":
                against["plain"] = by_side["plain"]
            ratios = [
                (figure(_ratio(speed, base), unit="x"), to) for to, base in against.items() if base
            ]
            rows += [[str(streams), name, figure(speed, 1), *pair] for pair in ratios or [("", "")]]
    return format_table(rows)


def main() -> None:
    flags = parser(__doc__, MODEL, peer=True, prompts=True)
    flags.add_argument("--count", type=int, default=8, help="how many of the prompts; default: 8")
    flags.add_argument("--max-tokens", type=int, default=48, help="counted for each stream")
    arguments = flags.parse_args()
    texts = [prompt.text for prompt in read_prompt_set(arguments.prompts)][: 2 * arguments.count]
    if min(len(texts), arguments.count) < max(_STREAMS):
        flags.error(f"{max(_STREAMS)} streams need as many prompts")

    llama = peer.Peer(arguments.llama_cpp, arguments.threads)
    gguf = llama.gguf(arguments.model, peer.FASTEST)
    runtime = load_runtime(arguments.model, "none", "q4", threads=arguments.threads, cache_mb=0)
    candidates = [runtime.tokenize(as_prompt(runtime, text), {}) for text in texts]
    prompts = lasting(runtime, candidates, arguments.count, arguments.max_tokens + _HEAD_START)
    warm_up = [runtime.tokenize(as_prompt(runtime, text), {}) for text in WARM_UP_PROMPTS]
    our_flags = ("--quantize", "q4", "--threads", arguments.threads, "--cache-mb", 0)
    context = _PEER_STREAMS * (max(map(len, prompts)) + _LONGEST_REPLY)

    speeds = {}
    for streams in (1, *_STREAMS):
        with ExitStack() as servers:
            server, _ = servers.enter_context(our_server(arguments.model, *our_flags))
            sides = {"plain": ours(server, False), "speculative": ours(server, True)}
            if streams == 1:
                sides = {
                    "plain": ours_alone(server),
                    "library, plain": partial(in_library, runtime),
                }
            for setting in peer.FLASH_ATTENTION if streams == _PEER_STREAMS else ():
                options = ("-fa", setting, "-np", str(streams), "-c", str(context))
                other = servers.enter_context(llama.serve(gguf, *options))
                assert other.call("/props")["total_slots"] == streams
                sides[f"llama-server -fa {setting}"] = theirs(other)
            speeds[streams] = measure(sides, prompts, warm_up, streams, arguments.max_tokens)
    print(report(speeds))
    print(f"\nOn {runtime.backend.name}.")


if __name__ == "__main__":
    main()
