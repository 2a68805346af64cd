"""The entries of a chat that start with a slash, and are not for the model."""

import difflib
import re
import sys
from collections.abc import Callable
from pathlib import Path

from kapitsa import KapitsaError
from kapitsa._base.home import expand
from kapitsa._base.progress import status
from kapitsa._base.terminal import say
from kapitsa._cli.chat.conversation import Conversation
from kapitsa._cli.chat.saved import load_chat, save_chat

_HELP = """\
/system TEXT     set the system message; /system shows it, and /system off drops it
/think [on|off]  whether a reasoning model thinks before it answers
/save FILE       write the conversation to a file
/load FILE       go on with a saved conversation
/clear           start over, with the same system message
/exit            end the chat, as Ctrl-D does
/help            show this
Alt-Enter, or \\ at the end of a line, adds a line. Ctrl-C stops a reply.
The arrow keys bring back earlier messages.
To send a message that starts with a slash, type two: //tmp is full"""
_COMMAND = re.compile(r"/\Z|/[\w?][^\s/]*(?!\S)")  # not /etc/hosts, nor a /* comment


def is_command(text: str) -> bool:
    return _COMMAND.match(text) is not None


def is_known(text: str) -> bool:
    return (match := _COMMAND.match(text)) is not None and match[0] in _NAMES


def unescaped(text: str) -> str:
    """A pasted `// comment` keeps both of its slashes."""
    return text[1:] if re.match(r"//(\Z|[\w?])", text) else text


def run(text: str, conversation: Conversation) -> None:
    name, *rest = text.split(maxsplit=1)
    if name in _WITH_ARGUMENT:
        _WITH_ARGUMENT[name](conversation, "".join(rest))
    elif name not in _NAMES:
        close = difflib.get_close_matches(name.lower(), _NAMES, n=1)
        advice = f"did you mean {close[0]}?" if close else "/help lists them."
        _tell(f"kapitsa: unknown command {name}: {advice} To send it, start it with //")
    elif rest:
        _tell(f"kapitsa: {name} takes nothing after it. To send it, start it with //")
    elif name == "/clear":
        conversation.messages = conversation.system
    else:
        _tell(_HELP)


def _tell(text: str) -> None:
    say(text, file=sys.stderr)


def _system(conversation: Conversation, text: str) -> None:
    old = conversation.system
    if not text:
        return _tell(old[0]["content"] if old else "There is no system message.")
    new = [] if text == "off" else [{"role": "system", "content": text}]
    conversation.messages = new + conversation.messages[len(old) :]
    return status(f"[the system message is {'set' if new else 'off'}]")


def _think(conversation: Conversation, word: str) -> None:
    if word.lower() not in ("", "on", "off"):
        raise KapitsaError("/think takes on or off")
    on = word.lower() == "on" if word else not conversation.options.get("enable_thinking")
    options = conversation.options | {"enable_thinking": on}
    try:
        conversation.runtime.tokenize([{"role": "user", "content": "."}], options)
    except KapitsaError as error:
        raise KapitsaError(f"this model's thinking cannot be switched: {error}") from None
    conversation.options = options
    status(f"[thinking is {'on' if on else 'off'}]")


def _path(name: str, command: str) -> Path:
    """A file that is dragged onto a terminal may come in quotes."""
    if not (name := re.sub(r"""\A(["'])(.*)\1\Z""", r"\2", name)) or re.search("[\n\0]", name):
        raise KapitsaError(f"{command} needs a file's name, as in {command} chat.json")
    return expand(name)


def _save(conversation: Conversation, name: str) -> None:
    save_chat(path := _path(name, "/save"), conversation.messages)
    status(f"[saved {len(conversation.messages)} messages in {path}]")


def _load(conversation: Conversation, name: str) -> None:
    conversation.messages = load_chat(path := _path(name, "/load"))
    status(f"[loaded {len(conversation.messages)} messages from {path}]")


_WITH_ARGUMENT: dict[str, Callable[[Conversation, str], None]] = {
    "/system": _system,
    "/think": _think,
    "/save": _save,
    "/load": _load,
}
_NAMES = [*_WITH_ARGUMENT, "/clear", "/exit", "/help"]
