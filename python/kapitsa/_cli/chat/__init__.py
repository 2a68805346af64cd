"""Hold a conversation."""

import argparse
import sys
from collections.abc import Generator, Iterator
from contextlib import closing

from kapitsa import KapitsaError
from kapitsa._base.progress import status
from kapitsa._base.terminal import say
from kapitsa._base.text_input import decode_lines
from kapitsa._cli import flags
from kapitsa._cli.chat import commands
from kapitsa._cli.chat.conversation import Conversation
from kapitsa._cli.prompts import has_template, opening_messages, without_blank_ends


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    parser.add_argument(
        "--markdown",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="style replies on a terminal; default: on",
    )
    flags.add_sampling_flags(parser)
    flags.add_reply_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    runtime = flags.load(arguments)
    if not has_template(runtime):
        raise KapitsaError(f"{arguments.model} has no chat template: use `kapitsa run`")
    options = flags.options(arguments)
    runtime.preparer.checked(options)  # a bad option should fail before anything is typed
    markdown = arguments.markdown and sys.stdout.isatty() and arguments.json_schema is None
    conversation = Conversation(runtime, options, opening_messages(arguments), markdown)

    interactive = sys.stdin.isatty()
    with closing(_typed() if interactive else _piped()) as entries:
        _converse(conversation, entries, interactive)
    return 0


def _converse(conversation: Conversation, entries: Iterator[str], interactive: bool) -> None:
    for entry in entries:
        text = without_blank_ends(entry).rstrip()
        text = text if "\n" in text else text.lstrip()  # pasted code keeps its indentation
        if text == "/exit":
            break
        try:
            if commands.is_command(text):
                commands.run(text, conversation)
            elif text:
                conversation.ask(commands.unescaped(text))
        except KapitsaError as error:
            if not interactive:
                raise
            say(f"kapitsa: error: {error}; the conversation is unchanged", file=sys.stderr)


def _typed() -> Generator[str, None, None]:
    from kapitsa._cli.chat.editor import read_entries  # prompt_toolkit is slow to import

    status("Type a message, or /help.")
    return read_entries()


def _piped() -> Generator[str, None, None]:
    lines: list[str] = []
    for line in decode_lines(sys.stdin.buffer, "standard input"):
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(lines)
            lines.clear()
    yield "\n".join(lines)
