"""Show why a reply is fast or not: who proposed each token, and what each round chose."""

import argparse
import secrets
from pathlib import Path
from typing import cast

from kapitsa._base.progress import status
from kapitsa._cli import flags
from kapitsa._cli.explain.data import explain
from kapitsa._cli.explain.page import check_place, write_page
from kapitsa._cli.explain.terminal import show
from kapitsa._cli.prompts import Question, add_prompt_arguments
from kapitsa._cli.reply import showing_progress
from kapitsa._engine.request import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    add_prompt_arguments(parser)
    add = parser.add_argument
    add(
        "--html",
        nargs="?",
        const="explain.html",
        metavar="PATH",
        help="also write a page on which to step through the rounds, where #7 after its address "
        "opens round 7; default: explain.html",
    )
    add("--system", metavar="TEXT", help="a system message")
    add("--ignore-eos", action="store_true", help="go on past the model's end token")
    flags.add_prediction_flag(parser)
    flags.add_sampling_flags(parser, max_tokens=128)


def main(arguments: argparse.Namespace) -> int:
    question = Question(arguments)
    page = None if arguments.html is None else Path(arguments.html)
    if page is not None:
        check_place(page)
    runtime = flags.load(arguments)
    prompt = question.prompt(runtime)
    options = flags.options(arguments)
    options.setdefault("seed", secrets.randbits(32))  # both runs should write the same text

    with showing_progress(options) as watched:
        reply = runtime.generate(prompt, watched | {"trace": True})
    with showing_progress(options) as watched:
        watched = watched | {"speculate": False, "rows": 1}
        plain = runtime.generate(prompt, watched) if reply.stats.drafted else None
    question.check_nothing_was_missed()

    in_force = cast(Options, runtime.settings.defaults) | options
    explanation = explain(runtime, arguments.model, question.text, in_force, reply, plain)
    show(explanation)
    if page is not None:
        write_page(page, explanation)
        status(f"wrote {page}")
    return 0
