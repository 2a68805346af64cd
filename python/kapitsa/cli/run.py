"""Answer one prompt."""

import argparse
import sys

from kapitsa import KapitsaError
from kapitsa._llm import Prompt
from kapitsa.cli import flags
from kapitsa.cli.prompts import has_template, read_text
from kapitsa.cli.reply import stream_reply


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    add = parser.add_argument
    add("prompt", metavar="PROMPT", nargs="?", help="if it is - or left out, standard input")
    add("--file", metavar="PATH", help="read the prompt from this file")
    add("--raw", action="store_true", help="continue the text, without the chat template")
    flags.add_sampling_flags(parser)
    flags.add_reply_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    text = _prompt_text(arguments)
    if arguments.raw and arguments.system is not None:
        raise KapitsaError("--system needs the chat template, which --raw leaves out")
    llm = flags.load(arguments)
    prompt: Prompt = text
    if arguments.system is not None:
        prompt = [
            {"role": "system", "content": arguments.system},
            {"role": "user", "content": text},
        ]
    elif has_template(llm) and not arguments.raw:
        prompt = [{"role": "user", "content": text}]
    stream_reply(llm, prompt, flags.options(arguments), [])
    return 0


def _prompt_text(arguments: argparse.Namespace) -> str:
    text: str | None = arguments.prompt
    if text is not None and arguments.file is not None:
        raise KapitsaError("give a prompt or --file, not both")
    if text is None and arguments.file is None and (sys.stdin is None or sys.stdin.isatty()):
        raise KapitsaError("give a prompt: as an argument, with --file, or on standard input")
    if text is None or text == "-":
        # The line end that closes a file is not part of what its author wrote.
        text = read_text(arguments.file or "-").removesuffix("\n")
    if not (text if arguments.raw else text.strip()):
        raise KapitsaError("the prompt is empty")
    return text
