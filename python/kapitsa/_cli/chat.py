"""Hold a conversation."""

import argparse
import contextlib
import importlib
import re
import sys
from collections.abc import Iterator

from kapitsa import Chunk, KapitsaError
from kapitsa._base.errors import PromptTooLongError
from kapitsa._base.terminal import say
from kapitsa._base.text_input import decode_lines
from kapitsa._cli import flags
from kapitsa._cli.prompts import has_template, opening_messages
from kapitsa._cli.reply import stream_reply
from kapitsa._engine.reply import message_of
from kapitsa._engine.request import Options
from kapitsa._engine.runtime import Runtime

Messages = list[dict[str, str]]

_GREETING = "Type a message, or /help."
_HELP = """\
/clear   start over
/exit    end the chat, as Ctrl-D does
/help    show this
End a line with \\ to go on in the next. Ctrl-C stops a reply."""
_COMMAND = re.compile(r"/[\w?-]*")  # a whole message; a path or a sentence is for the model
_WAYS_ON = "type /clear to start over, or run again with a larger --max-context"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    flags.add_sampling_flags(parser)
    flags.add_reply_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    runtime = flags.load(arguments)
    if not has_template(runtime):
        raise KapitsaError(f"{arguments.model} has no chat template: use `kapitsa run`")
    options = flags.options(arguments)
    runtime.preparer.checked(options)  # a bad option should fail before anything is typed
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives input() editing and history
        say(_GREETING, file=sys.stderr)

    opening = opening_messages(arguments)
    piped = None if interactive else decode_lines(sys.stdin.buffer, "standard input")
    messages = list(opening)
    while (text := _read_message(piped)) not in (None, "/exit"):
        try:
            if text == "/clear":
                messages = list(opening)
            elif text == "/help":
                say(_HELP, file=sys.stderr)
            elif _COMMAND.fullmatch(text or ""):
                say(
                    f"kapitsa: unknown command {text}: there are /clear, /exit and /help",
                    file=sys.stderr,
                )
            elif text:
                messages = _turn(runtime, [*messages, {"role": "user", "content": text}], options)
        except KapitsaError as error:
            if not interactive:
                raise
            say(f"kapitsa: error: {error}; the conversation is unchanged", file=sys.stderr)
    return 0


def _read_message(piped: Iterator[str] | None) -> str | None:
    lines: list[str] = []
    while True:
        try:
            line = next(piped) if piped else input("... " if lines else ">>> ")
        except (EOFError, StopIteration):
            return "\n".join(lines) if lines else None
        except UnicodeDecodeError as error:
            raise KapitsaError(f"standard input is not {error.encoding} text") from None
        except KeyboardInterrupt:
            if piped:
                raise
            say(file=sys.stderr)
            return ""
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            return "\n".join(lines).strip()


def _turn(runtime: Runtime, messages: Messages, options: Options) -> Messages:
    """The conversation after the reply, or after as much of it as was shown."""
    chunks: list[Chunk] = []
    try:
        reply = stream_reply(runtime, messages, options, chunks)
        if reply.stats.prompt_tokens + len(reply.tokens) >= runtime.context:
            say(
                f"kapitsa: the context of {runtime.context} tokens is full: {_WAYS_ON}",
                file=sys.stderr,
            )
    except PromptTooLongError as error:
        first = all(message["role"] != "assistant" for message in messages)
        raise KapitsaError(f"{error}; {'send a shorter message' if first else _WAYS_ON}") from None
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        say("\n[stopped]", file=sys.stderr)
        if not chunks:
            return messages[:-1]
    text, reasoning = "".join(c.text for c in chunks), "".join(c.reasoning for c in chunks)
    return [*messages, message_of(text, reasoning, [])]
