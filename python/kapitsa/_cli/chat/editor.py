"""Reads what is typed or pasted at a terminal. Its history stays in memory."""

import os
import select
import sys
import termios
import tty
from collections.abc import Generator, Iterator
from contextlib import contextmanager

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from kapitsa._cli.chat.commands import is_known

_PASTE_SECONDS = 0.02  # between two keys, which no typist manages
_KEYS = KeyBindings()


@_KEYS.add("enter")
def _enter(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    if buffer.document.text_before_cursor.endswith("\\") and buffer.document.is_cursor_at_the_end:
        buffer.delete_before_cursor()
        buffer.insert_text("\n")
    elif _is_pasting(event) and not is_known(buffer.text):
        buffer.insert_text("\n")
    else:
        buffer.validate_and_handle()


def _is_pasting(event: KeyPressEvent) -> bool:
    """Most terminals mark a paste, which then comes as one key. Others do not, and none does while
    a reply is being written."""
    if waiting := event.app.key_processor.input_queue:
        return waiting[0].key not in (Keys.ControlC, Keys.ControlD)
    return bool(select.select([sys.stdin], [], [], _PASTE_SECONDS)[0])


@_KEYS.add("escape", "enter")
def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


@_KEYS.add("tab")
def _tab(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\t")


def read_entries() -> Generator[str, None, None]:
    """Until Ctrl-D. Ctrl-C drops what has been typed."""
    os.environ["PROMPT_TOOLKIT_NO_CPR"] = "1"  # the terminal's answer would pass for a paste
    session: PromptSession[str] = PromptSession(
        ">>> ",
        multiline=True,
        prompt_continuation="... ",
        key_bindings=_KEYS,
        output=None if sys.stdout.isatty() else create_output(always_prefer_tty=True),
    )
    while True:
        try:
            entry = session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        with _without_echo():
            yield entry


@contextmanager
def _without_echo() -> Iterator[None]:
    """Keys that are pressed during a reply would move the cursor while it is being drawn. They
    show at the next prompt."""
    usual = termios.tcgetattr(sys.stdin)
    silent = list(usual)
    silent[tty.LFLAG] &= ~termios.ECHO
    termios.tcsetattr(sys.stdin, termios.TCSANOW, silent)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)
