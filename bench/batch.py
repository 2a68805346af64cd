"""A whole job of 64 different prompts at 4 bits: `kapitsa batch` beside llama-server at its best.

Both get the same token ids, decode greedily and may reuse a shared start. The time runs from the
first request to the last reply, so it includes reading the prompts and not loading the model. A
short trial ranks llama-server's settings, and the best of them run the whole job.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from kapitsa._cli.bench.prompt_set import read_prompt_set
from kapitsa._cli.prompts import as_prompt
from kapitsa._cli.table import figure, format_table
from kapitsa._engine.load import load_runtime
from parts import peer
from parts.flags import MODEL, parser
from parts.servers import Group

_PROMPTS = 64
_TRIAL_TOKENS = 8


@dataclass(frozen=True)
class Timed:
    tokens: int  # generated
    seconds: float

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


def ours(model: str, prompts: Group, max_tokens: int, *flags: str) -> Timed:
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "in"), Path(folder, "out")
        rows = ({"prompt": ids, "max_tokens": max_tokens, "temperature": 0} for ids in prompts)
        source.write_text("\n".join(map(json.dumps, rows)))
        command = [sys.executable, "-m", "kapitsa", "batch", model, str(source), str(out), *flags]
        errors = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False).stderr
    totals = re.search(r"(\d+) tokens in ([\d.]+) s\]\n$", errors) or sys.exit(errors)
    return Timed(int(totals[1]), float(totals[2]))


def theirs(server: peer.LlamaServer, prompts: Group, **fields: object) -> Timed:
    def ask(ids: list[int]) -> int:
        body = peer.GREEDY | {"prompt": ids, "cache_prompt": True} | fields
        return int(server.call("/completion", body)["tokens_predicted"])

    with ThreadPoolExecutor(len(prompts)) as clients:
        start = time.perf_counter()
        return Timed(sum(clients.map(ask, prompts)), time.perf_counter() - start)


def main() -> None:
    flags = parser(__doc__, MODEL, peer=True, prompts=True)
    flags.add_argument("--count", type=int, default=_PROMPTS, help="how many of the prompts")
    flags.add_argument("--max-tokens", type=int, default=64)
    flags.add_argument("--slots", type=int, nargs="+", default=[8, 16, 32], help="llama-server's")
    flags.add_argument("--finalists", type=int, default=2, help="settings that run the whole job")
    arguments = flags.parse_args()
    more = str(Path(__file__).parent / "parts" / "batch_prompts.txt")
    sets = [arguments.prompts] if arguments.prompts else [None, more]
    texts = [prompt.text for name in sets for prompt in read_prompt_set(name)][: arguments.count]
    runtime = load_runtime(arguments.model, "none", "q4", threads=arguments.threads)
    prompts = [runtime.tokenize(as_prompt(runtime, text), {}) for text in texts]
    backend = runtime.backend.name
    runtime.close()

    llama = peer.Peer(arguments.llama_cpp, arguments.threads)
    gguf, each = (
        llama.gguf(arguments.model, peer.FASTEST),
        max(map(len, prompts)) + arguments.max_tokens,
    )

    def run(setting: tuple[int, str], group: Group, **fields: object) -> Timed:
        slots, attention = setting
        options = ("-np", str(slots), "-fa", attention, "-c", str(slots * (each + 1)))
        with llama.serve(gguf, *options) as server:
            timed = theirs(server, group, **fields)
        print(f"llama-server {' '.join(options)}: {timed.speed:.1f} tok/s", file=sys.stderr)
        return timed

    def trial(setting: tuple[int, str]) -> float:
        group = [[100 + slot] for slot in range(setting[0])]
        return run(setting, group, n_predict=_TRIAL_TOKENS, ignore_eos=True).speed

    ranked = sorted(
        itertools.product(arguments.slots, peer.FLASH_ATTENTION), key=trial, reverse=True
    )
    sides = {
        "llama-server -np {} -fa {}".format(*setting): run(
            setting, prompts, n_predict=arguments.max_tokens
        )
        for setting in ranked[: arguments.finalists]
    }
    best = max(timed.speed for timed in sides.values())
    our_flags = ("--quantize=q4", f"--threads={arguments.threads}")
    sides["kapitsa batch"] = ours(arguments.model, prompts, arguments.max_tokens, *our_flags)

    rows = [["side", "generated", "seconds", "tok/s", "ratio"]]
    for name, timed in sides.items():
        speeds = figure(timed.speed, 1), figure(timed.speed / best, unit="x")
        rows.append([name, str(timed.tokens), figure(timed.seconds, 1), *speeds])
    print(format_table(rows))
    print(f"\n{len(prompts)} prompts of {sum(map(len, prompts))} tokens in all, on {backend}.")


if __name__ == "__main__":
    main()
