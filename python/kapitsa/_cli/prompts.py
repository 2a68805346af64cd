"""Prompts from arguments, files and pipes."""

import argparse
import sys
from pathlib import Path

from kapitsa import KapitsaError
from kapitsa._base.text_input import decode
from kapitsa._engine.requests import Prompt
from kapitsa._engine.runtime import Runtime


def read_text(name: str) -> str:
    """A file's text, or for "-" that of standard input, with Unix line ends."""
    label = "standard input" if name == "-" else name
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise KapitsaError(f"cannot read {label}: {error.strerror}") from None
    return decode(data, label)


def argument_text(text: str) -> str:
    """An argument may be "$(cat FILE)". Its line ends are the caller's, and stay."""
    return decode(text.encode(errors="surrogateescape"), "an argument", newline="")


def has_template(runtime: Runtime) -> bool:
    return runtime.tokenizer.template is not None


def as_prompt(runtime: Runtime, text: str) -> Prompt:
    """A user's message for a chat model, and text to continue for any other."""
    return [{"role": "user", "content": text}] if has_template(runtime) else text


def add_prompt_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", metavar="PROMPT", nargs="?", help="if it is - or left out, standard input")
    add("--file", metavar="PATH", help="read the prompt from this file")
    add("--raw", action="store_true", help="continue the text, without the chat template")


def prompt_text(arguments: argparse.Namespace) -> str:
    text: str | None = arguments.prompt
    if text is not None and arguments.file is not None:
        raise KapitsaError("give a prompt or --file, not both")
    if text is None and arguments.file is None and (sys.stdin is None or sys.stdin.isatty()):
        raise KapitsaError("give a prompt: as an argument, with --file, or on standard input")
    if text is None or text == "-":
        # The line end that closes a file is not part of what its author wrote.
        text = read_text(arguments.file or "-").removesuffix("\n")
        if not arguments.raw:
            text = _without_blank_ends(text)
    elif not arguments.raw:
        text = argument_text(text)
    if not (text if arguments.raw else text.strip()):
        raise KapitsaError("the prompt is empty")
    if arguments.raw and arguments.system is not None:
        raise KapitsaError("--system needs the chat template, which --raw leaves out")
    return text


def _without_blank_ends(text: str) -> str:
    lines = text.split("\n")
    written = [at for at, line in enumerate(lines) if line.strip()]
    return "\n".join(lines[written[0] : written[-1] + 1]) if written else ""


def opening_messages(arguments: argparse.Namespace) -> list[dict[str, str]]:
    system = arguments.system
    return [] if system is None else [{"role": "system", "content": argument_text(system)}]


def make_prompt(runtime: Runtime, text: str, arguments: argparse.Namespace) -> Prompt:
    if arguments.system is not None:
        return [*opening_messages(arguments), {"role": "user", "content": text}]
    return text if arguments.raw else as_prompt(runtime, text)
