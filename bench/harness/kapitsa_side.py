"""Answers conversations with the Kapitsa of this Python, which may be an earlier release.

It reads the arguments of `load` and the options of `generate` from its own argument, and then a
conversation and a length from each line. It uses only the public interface.
"""

import json
import sys
import time

import kapitsa


def main() -> None:
    loading, options = json.loads(sys.argv[1])
    llm = kapitsa.load(**loading)
    for line in sys.stdin:
        messages, max_tokens = json.loads(line)
        started = time.perf_counter()
        reply = llm.generate(messages, max_tokens=max_tokens, **options)
        seconds, stats = time.perf_counter() - started, reply.stats
        read = stats.prompt_tokens - stats.cached_tokens
        turn = [reply.text, read, seconds - stats.decode_s, len(reply.tokens) - 1, stats.decode_s]
        print(json.dumps([*turn, stats.rounds]), flush=True)


if __name__ == "__main__":
    main()
