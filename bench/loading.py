"""Peak memory through a first load and a long prompt, and the time of a warm load, at 4 bits.

Each measurement is a new process, and imports are not timed.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from kapitsa import _core
from kapitsa._base.home import home
from kapitsa._cli.bench.prompt_set import read_prompt_set
from kapitsa._cli.prompts import as_prompt
from kapitsa._cli.table import format_table
from kapitsa._engine.load import load_runtime
from kapitsa._engine.target import load_target
from parts import peer
from parts.flags import MODEL, parser
from parts.memory import MB, in_new_process, peak_resident_bytes

_WARM_LOADS = 7
_WARM_BYTES = 2 << 30


def first_use(model: str, threads: int) -> tuple[int, int, list[str]]:
    """Peak resident bytes, the tokens in the cache, and the drafters."""
    runtime = load_runtime(model, quantize="q4", threads=threads)
    texts = sorted((prompt.text for prompt in read_prompt_set(None)), key=len)
    reply = runtime.generate(
        as_prompt(runtime, "\n\n".join(texts[-3:])), {"max_tokens": 128, "ignore_eos": True}
    )
    drafters = [label for label in runtime.drafters if label != "context"]
    return peak_resident_bytes(), reply.stats.prompt_tokens + len(reply.tokens), drafters


def make_warm(files: Iterable[Path]) -> None:
    """Puts the files in the page cache, and leaves memory free that was just in use.

    A virtual machine may hand idle pages back to its host, and getting them again can take longer
    than the load. Without this, whichever side ran second would inherit the first one's pages.
    """
    for file in files:
        with file.open("rb") as stream:
            while stream.read(1 << 24):
                pass
    np.ones(_WARM_BYTES, np.uint8)


def peer_load(llama: peer.Peer, gguf: Path) -> float:
    make_warm([gguf])
    return llama.load_seconds(gguf)


def warm_load(model: str, threads: int) -> float:
    make_warm(home().glob("models/*.kap"))
    started = time.perf_counter()
    runtime = load_runtime(model, quantize="q4", threads=threads)
    seconds = time.perf_counter() - started
    del runtime
    return seconds


def sizes(model: str, quantize: str) -> tuple[int, int]:
    """The bytes of its weights, and of one token's keys and values."""
    backend = _core.cpu_backend(0, "")
    loaded = load_target(model, quantize, backend).builder.model
    return loaded.weight_bytes, loaded.kv_bytes(backend, 1)


def main() -> None:
    arguments = parser(__doc__, MODEL, peer=True).parse_args()
    model, threads = arguments.model, arguments.threads
    llama = peer.Peer(arguments.llama_cpp, threads)
    gguf = llama.gguf(model, peer.FASTEST)

    with tempfile.TemporaryDirectory() as empty_home:
        os.environ["KAPITSA_HOME"] = empty_home
        peak, tokens, drafters = in_new_process(first_use, model, threads)
        loads = [
            (in_new_process(warm_load, model, threads), peer_load(llama, gguf))
            for _ in range(_WARM_LOADS)
        ]
        models = [sizes(model, "q4"), *(sizes(drafter, "q6") for drafter in drafters)]

    weights = sum(size for size, _ in models)
    cache = tokens * sum(size for _, size in models)
    ours, theirs = (
        f"{statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})"
        for times in zip(*loads, strict=True)
    )
    rows = [
        [" + ".join([model, *drafters]), ""],
        ["weights", f"{weights / MB:.0f} MB"],
        [f"keys and values of {tokens} tokens", f"{cache / MB:.0f} MB"],
        ["peak RSS, conversion included", f"{peak / MB:.0f} MB"],
        [f"warm load, median of {_WARM_LOADS}", ours],
        ["llama.cpp's, without a drafter", theirs],
    ]
    print(format_table(rows))


if __name__ == "__main__":
    main()
