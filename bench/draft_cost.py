"""What a DFlash draft costs at the shapes of Qwen3.5-4B, and the tokens per round that repay it.

The weights are random, so this says nothing of acceptance. The target has 4 bits. A round breaks
even when it gives as many tokens as plain decoding would in its time.
"""

import random
import statistics
from collections import defaultdict
from pathlib import Path

from kapitsa._cli.table import format_table
from kapitsa._engine.request import Options
from kapitsa._engine.runtime import Runtime
from parts import random_drafter, random_models
from parts.acceptance import converted, fresh_model
from parts.flags import parser

_CONTEXT = 64
_ROWS = (4, 8, 16)
# A drafter scores as many ids as its text uses, and the prompt's decide that for the first round.
_SCORED = {"32,768 ids": 32_768, "all ids": random_models.VOCABULARY}


def _first_round_ms(runtime: Runtime, prompt: list[int], options: Options) -> tuple[float, float]:
    """Drafting and verifying. After the first call, the prefix cache has the prompt."""
    stats = runtime.generate(prompt, options | {"max_tokens": 2, "ignore_eos": True}).stats
    return 1000 * stats.draft_s, 1000 * stats.verify_s


def _measure(runtime: Runtime, precision: str, repeats: int) -> list[list[str]]:
    dice = random.Random(0)
    start = dice.sample(range(min(_SCORED.values())), _CONTEXT - 16)
    prompts = {
        label: start + dice.sample(range(ids - 1000, ids), 16) for label, ids in _SCORED.items()
    }
    drafts, passes = defaultdict(list), defaultdict(list)
    for prompt in prompts.values():
        _first_round_ms(runtime, prompt, {"rows": max(_ROWS)})
    for _ in range(repeats):
        for label, prompt in prompts.items():
            passes[1].append(_first_round_ms(runtime, prompt, {"speculate": False})[1])
            for rows in _ROWS:
                draft, verify = _first_round_ms(runtime, prompt, {"rows": rows})
                drafts[label].append(draft)
                passes[rows].append(verify)

    plain, *trees = (statistics.median(passes[rows]) for rows in (1, *_ROWS))
    table = []
    for label, times in drafts.items():
        draft = statistics.median(times)
        costs = (f"{ms:.0f}" for ms in (draft, plain, *trees))
        even = (f"{(draft + tree) / plain:.2f}" for tree in trees)
        table.append([f"{precision}, {label}", *costs, *even])
    return table


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--folder", type=Path, required=True, help="for 7 GB of files, kept")
    flags.add_argument("--repeats", type=int, default=3)
    arguments = flags.parse_args()
    folder = arguments.folder.resolve()
    target, drafter = folder / "random-Qwen3.5-4B.gguf", folder / "random-DFlash"
    if not (drafter / "config.json").exists():
        random_drafter.write(drafter)
    if not target.exists():
        random_models.write(random_models.DENSE_4B, target, tokenizer=True)

    table = [["drafter", "draft, ms", "1 row, ms", *(f"{rows} rows, ms" for rows in _ROWS)]]
    table[0] += [f"even at {rows}" for rows in _ROWS]
    for precision in ("q4", "q8"):
        draft = converted(drafter, folder / "home", precision)
        with fresh_model(
            target, folder / "home", draft=draft, threads=arguments.threads
        ) as runtime:
            table += _measure(runtime, precision, arguments.repeats)
        del runtime  # before the next one is loaded
    print(format_table(table))


if __name__ == "__main__":
    main()
