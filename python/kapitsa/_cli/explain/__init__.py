"""Show why a reply is fast or not: who proposed each token, and what each round chose."""

import argparse
import secrets
import sys
from pathlib import Path

from kapitsa import KapitsaError
from kapitsa._base.terminal import say
from kapitsa._cli import flags
from kapitsa._cli.explain.data import explain
from kapitsa._cli.explain.page import render_page
from kapitsa._cli.explain.terminal import show
from kapitsa._cli.prompts import add_prompt_arguments, make_prompt, prompt_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    add_prompt_arguments(parser)
    add = parser.add_argument
    add(
        "--html",
        nargs="?",
        const="explain.html",
        metavar="PATH",
        help="also write a page on which to step through the rounds; default: explain.html",
    )
    add("--system", metavar="TEXT", help="a system message")
    add("--ignore-eos", action="store_true", help="go on past the model's end token")
    flags.add_prediction_flag(parser)
    flags.add_sampling_flags(parser, max_tokens=128)


def main(arguments: argparse.Namespace) -> int:
    text = prompt_text(arguments)
    page = None if arguments.html is None else Path(arguments.html)
    if page is not None and (page.is_dir() or not page.parent.is_dir()):
        raise KapitsaError(f"cannot write {page}: --html takes a file in a folder that exists")
    runtime = flags.load(arguments)
    prompt = make_prompt(runtime, text, arguments)
    options = flags.options(arguments)
    options.setdefault("seed", secrets.randbits(32))  # both runs should write the same text

    options["trace"] = True
    reply = runtime.generate(prompt, options)
    options.update({"trace": False, "speculate": False, "rows": 1})
    plain = runtime.generate(prompt, options) if reply.stats.drafted else None

    explanation = explain(runtime, arguments.model, text, reply, plain)
    show(explanation)
    if page is not None:
        try:
            page.write_text(render_page(explanation), encoding="utf-8")
        except OSError as error:
            raise KapitsaError(f"cannot write {page}: {error.strerror}") from None
        say(f"wrote {page}", file=sys.stderr)
    return 0
