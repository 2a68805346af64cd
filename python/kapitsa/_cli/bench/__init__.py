"""Measure speculation on against off, with the same model, weights, prompts and sampling."""

import argparse
import json
from typing import Any

from kapitsa import KapitsaError
from kapitsa._base.progress import status
from kapitsa._base.terminal import say
from kapitsa._cli import flags
from kapitsa._cli.bench.comparison import run_pairs, summarize
from kapitsa._cli.bench.prompt_set import read_prompt_set
from kapitsa._cli.bench.scaling import measure_scaling, scaling_table
from kapitsa._cli.prompts import as_prompt
from kapitsa._cli.table import figure, format_table

_SCALING_PROMPTS = 4  # of our own, evenly spaced, since each is run at every thread count
# A label, the key in the summary, a factor and the digits to show.
_MEASURES = (
    ("tokens per round", "tokens_per_round", 1, 2),
    ("drafting, ms per round", "draft_ms_per_round", 1, 2),
    ("verifying, ms per round", "verify_ms_per_round", 1, 2),
    ("decode, tok/s", "decode_tok_s", 1, 1),
    ("tokenize, ms per reply", "tokenize_s", 1000, 1),
    ("queue, ms per reply", "queue_s", 1000, 1),
    ("prefill, ms per reply", "prefill_s", 1000, 1),
    ("time to first token, ms", "ttft_s", 1000, 1),
    ("decode, ms per reply", "decode_s", 1000, 1),
    ("total, ms per reply", "total_s", 1000, 1),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    add = parser.add_argument
    add(
        "--prompts",
        metavar="PATH",
        help="a prompt on each line, or Spec-Bench's JSON lines (category, and the first of "
        "turns); default: 16 built-in prompts",
    )
    add("--repeats", type=int, default=1, metavar="N", help="times through the prompts")
    add(
        "--fixed-length",
        action="store_true",
        help="make every reply --max-tokens long; text forced past its end tends to loop, which "
        "flatters the context drafter",
    )
    add(
        "--scaling",
        action="store_true",
        help="time each thread count up to --threads, and then the counts that the engine learns",
    )
    add("--json", action="store_true", help="print JSON instead of tables")
    flags.add_sampling_flags(parser, max_tokens=128)


def main(arguments: argparse.Namespace) -> int:
    if arguments.repeats < 1:
        raise KapitsaError(f"--repeats must be at least 1, not {arguments.repeats}")
    if arguments.fixed_length and arguments.stop:
        raise KapitsaError("--stop would cut the replies that --fixed-length keeps whole")
    prompts = read_prompt_set(arguments.prompts)
    if arguments.scaling and arguments.prompts is None:
        prompts = prompts[:: len(prompts) // _SCALING_PROMPTS]
    if arguments.scaling and arguments.device == "metal":
        raise KapitsaError("--scaling times the CPU's threads, so it cannot take --device metal")
    if arguments.scaling:
        arguments.device = "cpu"
    runtime = flags.load(arguments)
    options = flags.options(arguments)
    options.setdefault("seed", 0)
    options["ignore_eos"] = arguments.fixed_length

    runtime.preparer.checked(options)
    reply_tokens = arguments.max_tokens if arguments.fixed_length else 1
    for number, item in enumerate(prompts, 1):
        length = len(runtime.tokenize(as_prompt(runtime, item.text), options))
        if length + reply_tokens > runtime.context:
            raise KapitsaError(
                f"prompt {number} is too long: {length} tokens and a reply of {reply_tokens} "
                f"do not fit a context of {runtime.context}"
            )

    report: dict[str, Any] = {
        "model": arguments.model,
        "quantize": runtime.settings.precision,
        "drafters": list(runtime.drafters),
        "device": runtime.backend.name,
        "options": runtime.settings.defaults | dict(options),
    }
    if arguments.scaling:
        report |= measure_scaling(runtime, prompts, options, arguments.repeats)
        tables, entries = scaling_table(report), report["scaling"]
    else:
        pairs = []
        for pair in run_pairs(runtime, prompts, options, arguments.repeats):
            pairs.append(pair)
            status(f"{len(pairs)}/{len(prompts) * arguments.repeats} {pair.category}")
        report |= summarize(pairs)
        tables, entries = _tables(report), [report["overall"]]
    say(json.dumps(report, indent=2) if arguments.json else f"{_title(report)}\n\n{tables}")
    if not all(entry["tokens_match"] for entry in entries):
        cause = "speculation or the thread count" if arguments.scaling else "speculation"
        raise KapitsaError(f"{cause} changed some tokens: `kapitsa check` finds the first")
    return 0


def _title(report: dict[str, Any]) -> str:
    drafters = " + ".join(report["drafters"]) or "no drafter"
    return f"{report['model']} ({report['quantize']}) with {drafters}, on {report['device']}"


def _tables(report: dict[str, Any]) -> str:
    heading = ["", "plain tok/s", "spec tok/s", "speed-up", "tok/round", "draft ms", "verify ms"]
    entries = report["categories"].items()
    by_category = [[*heading, "same tokens"], *(_row(name, entry) for name, entry in entries)]

    by_measure = [["", "plain", "speculative"]]
    for label, key, factor, digits in _MEASURES:
        values = [report["overall"][mode][key] for mode in ("plain", "speculative")]
        by_measure.append([label, *(figure(value and value * factor, digits) for value in values)])

    mean, lowest, highest = (figure(value, unit="x") for value in report["speedup"].values())
    verdict = f"Speed-up: {mean}, the geometric mean of categories from {lowest} to {highest}."
    return "\n\n".join([format_table(by_category), format_table(by_measure), verdict])


def _row(name: str, entry: dict[str, Any]) -> list[str]:
    speculative = entry["speculative"]
    return [
        name,
        figure(entry["plain"]["decode_tok_s"], 1),
        figure(speculative["decode_tok_s"], 1),
        figure(entry["speedup"], unit="x"),
        figure(speculative["tokens_per_round"]),
        figure(speculative["draft_ms_per_round"], 1),
        figure(speculative["verify_ms_per_round"], 1),
        "yes" if entry["tokens_match"] else "NO",
    ]
