"""What a drafter gains by adding the sampler's keyed noise to its own logits.

A seed gives one text with the noise and without it, so the two are compared on the same tokens.
The ratio rule gives other texts. Nothing here is timed.
"""

import argparse
from pathlib import Path

import numpy as np

import kapitsa
from kapitsa._cli.bench.prompt_set import read_prompt_set
from kapitsa._cli.prompts import as_prompt
from kapitsa._cli.table import format_table
from kapitsa._engine.request import Options
from parts.acceptance import fresh_model, temporary_folder, tokens_per_round
from parts.flags import SMALL_MODEL, parser

_SHAPES: dict[str, Options] = {
    "chain of 5 rows": {"rows": 5, "chain": True},
    "tree of 8 rows": {"rows": 8},
}


def _replies(
    arguments: argparse.Namespace, home: Path, options: Options, keyed: bool
) -> list[kapitsa.Reply]:
    options = options | {"temperature": arguments.temperature, "max_tokens": arguments.max_tokens}
    replies = []
    with fresh_model(
        arguments.model, home, draft=arguments.draft, threads=arguments.threads
    ) as runtime:
        for seed, prompt in enumerate(read_prompt_set(None)):
            job = runtime.prepare(as_prompt(runtime, prompt.text), options | {"seed": seed})
            job.request.sampling.keyed_drafts = keyed
            replies += runtime.run([job])
    return replies


def _gain(without: list[kapitsa.Reply], keyed: list[kapitsa.Reply]) -> str:
    """With a 95% interval, from resampling the prompts."""
    if [reply.tokens for reply in without] != [reply.tokens for reply in keyed]:
        raise SystemExit("the drafter's noise changed the text")
    before, after = (np.array([r.stats.rounds for r in side]) for side in (without, keyed))
    picks = np.random.default_rng(0).integers(len(before), size=(2000, len(before)))
    low, high = np.quantile(before[picks].sum(1) / after[picks].sum(1) - 1, [0.025, 0.975])
    return f"{before.sum() / after.sum() - 1:+.0%} ({low:+.0%} to {high:+.0%})"


def main() -> None:
    flags = parser(__doc__, "HuggingFaceTB/SmolLM2-360M-Instruct")
    flags.add_argument("--draft", default=SMALL_MODEL)
    flags.add_argument("--temperature", type=float, default=0.7)
    flags.add_argument("--max-tokens", type=int, default=48)
    arguments = flags.parse_args()

    table = [["tokens per round", "no noise", "keyed noise", "gain", "ratio rule"]]
    with temporary_folder() as home:
        for label, shape in _SHAPES.items():
            without, keyed = (_replies(arguments, home, shape, noise) for noise in (False, True))
            by_ratio = ""
            if shape.get("chain"):
                replies = _replies(arguments, home, shape | {"accept": "ratio"}, True)
                by_ratio = f"{tokens_per_round(replies):.2f}"
            rates = (f"{tokens_per_round(replies):.2f}" for replies in (without, keyed))
            table.append([label, *rates, _gain(without, keyed), by_ratio])
    print(format_table(table))


if __name__ == "__main__":
    main()
