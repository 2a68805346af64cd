"""Prompts from arguments, files and pipes."""

import argparse
import sys
from functools import cached_property
from pathlib import Path

from kapitsa import KapitsaError
from kapitsa._base.text_input import decode
from kapitsa._cli import piped
from kapitsa._engine.request import Prompt
from kapitsa._engine.runtime import Runtime


def _label(name: str) -> str:
    return "standard input" if name == "-" else name


def read_text(name: str) -> str:
    """A file's text, or for "-" that of standard input, with Unix line ends."""
    label = _label(name)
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
    add(
        "--file",
        action="append",
        metavar="PATH",
        help="text to go before PROMPT; - is standard input; may repeat",
    )
    add("--raw", action="store_true", help="continue the text, without the chat template")


class Question:
    """The files, standard input and then the argument, with a blank line between them."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        files = _files(arguments)
        if files.count("-") > 1:
            raise KapitsaError("standard input can be read only once, and - is given twice")
        if (
            arguments.prompt is None
            and not arguments.file
            and (sys.stdin is None or sys.stdin.isatty())
        ):
            raise KapitsaError("give a prompt: as an argument, with --file, or on standard input")
        parts = [(_label(name), self._trimmed(read_text(name))) for name in files]
        if (text := arguments.prompt) not in (None, "-"):
            parts.append(("the prompt", text if arguments.raw else argument_text(text)))
        for label, text in parts:
            if not (text if arguments.raw else text.strip()):
                raise KapitsaError(f"{label if len(parts) > 1 else 'the prompt'} is empty")
        if arguments.raw and arguments.system is not None:
            raise KapitsaError("--system needs the chat template, which --raw leaves out")
        self._parts, self._file_count = [text for _, text in parts], len(files)
        self._watches_input = not {"-", "/dev/stdin"} & set(files)

    def _trimmed(self, text: str) -> str:
        # The line end that closes a file is not part of what its author wrote.
        return text.removesuffix("\n") if self._arguments.raw else without_blank_ends(text)

    @cached_property
    def text(self) -> str:
        """Ask after loading, by when a program that feeds standard input has had time to write."""
        waiting = decode(piped.read_waiting(), _label("-")) if self._watches_input else ""
        if waiting.strip():
            self._parts.insert(self._file_count, self._trimmed(waiting))
        return "\n\n".join(self._parts)

    def prompt(self, runtime: Runtime) -> Prompt:
        if self._arguments.system is not None:
            return [*opening_messages(self._arguments), {"role": "user", "content": self.text}]
        return self.text if self._arguments.raw else as_prompt(runtime, self.text)

    def check_nothing_was_missed(self) -> None:
        if self._watches_input:
            piped.refuse_late()


def _files(arguments: argparse.Namespace) -> list[str]:
    files: list[str] = arguments.file or []
    from_input = arguments.prompt == "-" or (arguments.prompt is None and not files)
    return [*files, "-"] if from_input else files


def without_blank_ends(text: str) -> str:
    lines = text.split("\n")
    written = [at for at, line in enumerate(lines) if line.strip()]
    return "\n".join(lines[written[0] : written[-1] + 1]) if written else ""


def opening_messages(arguments: argparse.Namespace) -> list[dict[str, str]]:
    system = arguments.system
    return [] if system is None else [{"role": "system", "content": argument_text(system)}]
