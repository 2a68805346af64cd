"""A conversation in a file: {"messages": [...]}, which is also the body of a chat request."""

import json
import os
from pathlib import Path
from typing import Any

from kapitsa import KapitsaError
from kapitsa._base import checks
from kapitsa._base.whole_files import write_whole
from kapitsa._cli.chat.conversation import Messages
from kapitsa._cli.prompts import read_text

_ROLES = ("system", "user", "assistant")
_MOST_BYTES = 64 << 20


def save_chat(path: Path, messages: Messages) -> None:
    """Replaces only a file of which nothing is lost: an earlier save of this conversation."""
    data = json.dumps({"messages": messages}, ensure_ascii=False, indent=2) + "\n"
    try:
        if os.path.lexists(path) and not _holds_the_start_of(path, messages):
            raise KapitsaError(
                f"{path} exists, and is not an earlier save of this conversation: give another name"
            )
        write_whole(path.resolve(), data.encode(errors="backslashreplace"), durable=True)
    except OSError as error:
        raise KapitsaError(f"cannot write {path}: {error.strerror}") from None


def _holds_the_start_of(path: Path, messages: Messages) -> bool:
    if path.is_file() and path.stat().st_size == 0:
        return True
    try:
        saved = _read(path)
    except KapitsaError:
        return False
    return any(saved == {"messages": messages[:count]} for count in range(len(messages) + 1))


def load_chat(path: Path) -> Messages:
    """It may also be the bare list."""
    saved = _read(path)
    messages = saved.get("messages") if isinstance(saved, dict) else saved
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        raise KapitsaError(f"{path} is not a saved conversation: it has no list of messages")
    for number, message in enumerate(messages, 1):
        checks.choice(f"the role of message {number} in {path}", message.get("role"), _ROLES)
        checks.text(f"the content of message {number} in {path}", message.get("content"))
    return messages


def _read(path: Path) -> Any:
    if not os.path.isfile(path):  # noqa: PTH113  (Path's raises for a name that is too long)
        raise KapitsaError(f"there is no file {path}")
    if path.stat().st_size > _MOST_BYTES:
        raise KapitsaError(f"{path} is not a saved conversation: it has over 64 MiB")
    try:
        return json.loads(read_text(str(path.absolute())))
    except (ValueError, RecursionError):
        raise KapitsaError(f"{path} is not a saved conversation: it is not JSON") from None
