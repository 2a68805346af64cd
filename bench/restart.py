"""Time to the first token of a long prompt, read for the first time and again after a restart.

Each side is a new process. Loading is not timed, and the snapshot's files are dropped from the page
cache first, as after a reboot.
"""

import os
import tempfile
from pathlib import Path

import kapitsa
from kapitsa._cli.bench.prompt_set import read_prompt_set
from kapitsa._cli.table import format_table
from parts.flags import MODEL, parser
from parts.memory import MB, in_new_process


def first_token(model: str, threads: int, length: int, folder: str) -> tuple[float, int, list[int]]:
    """Seconds, the tokens that were computed, and the reply."""
    llm = kapitsa.load(model, quantize="q4", threads=threads, cache_dir=folder)
    ids = llm.tokenize("\n\n".join(prompt.text for prompt in read_prompt_set(None)))
    reply = llm.generate((ids * length)[:length], max_tokens=16, temperature=0)
    return reply.stats.ttft_s, length - reply.stats.cached_tokens, reply.tokens


def drop_from_page_cache(files: list[Path]) -> None:
    os.sync()
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    flags = parser(__doc__, MODEL)
    flags.add_argument("--tokens", type=int, default=4000)
    arguments = flags.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        settings = (arguments.model, arguments.threads, arguments.tokens, folder)
        cold = in_new_process(first_token, *settings)
        files = list(Path(folder).glob("*/*"))
        size = sum(path.stat().st_size for path in files)
        drop_from_page_cache(files)
        warm = in_new_process(first_token, *settings)
    rows = [
        [name, f"{side[0]:.2f}", str(side[1])]
        for name, side in (("First", cold), ("Restarted", warm))
    ]
    print(format_table([["Run", "First token, s", "Tokens computed"], *rows]))
    print(f"{cold[0] / warm[0]:.1f} times sooner, from {size / MB:.0f} MB on disk")
    print("The replies are", "the same" if cold[2] == warm[2] else "DIFFERENT")


if __name__ == "__main__":
    main()
