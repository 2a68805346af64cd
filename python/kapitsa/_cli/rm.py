"""Remove a model's conversions and, once you confirm it, its download."""

import argparse
import os
import sys

from kapitsa import KapitsaError
from kapitsa._base.home import expand
from kapitsa._base.progress import status
from kapitsa._base.terminal import say
from kapitsa._cli.list import listing
from kapitsa._core import format_size
from kapitsa._loading.downloads import Download
from kapitsa._loading.inventory import LocalModel, advice_for, find


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "models",
        metavar="MODEL",
        nargs="+",
        help="as `kapitsa list` names it or as it was loaded; the end of a hub id will do if "
        "only one model has it",
    )
    add("-y", "--yes", action="store_true", help="remove a download without asking")


def main(arguments: argparse.Namespace) -> int:
    for name in arguments.models:  # so that a mistyped name stops it before anything is gone
        _found(name)
    for name in arguments.models:
        if model := find(name):  # again, since two names may share files
            _remove(name, model, arguments.yes)
    return 0


def _found(name: str) -> None:
    if not name:
        raise KapitsaError("MODEL is empty")
    if find(name):
        return
    if os.path.lexists(expand(name)):
        raise KapitsaError(f"nothing is stored for {name}, and your own files are never removed")
    raise KapitsaError(f"nothing is stored for {name}. {advice_for(name)}")


def _remove(name: str, model: LocalModel, confirmed: bool) -> None:
    say(listing([model]))
    freed = sum(each.size for _, each in model.conversions)
    if model.download is not None:
        freed += model.download.size
        _confirm(model.download, confirmed)
    try:
        for _, conversion in model.conversions:
            conversion.remove()
    except BlockingIOError:
        raise KapitsaError(f"{name} is being converted: try again when that has ended") from None
    if model.download is not None:
        model.download.remove()
    status(f"removed {name}: {format_size(freed)}")


def _confirm(download: Download, confirmed: bool) -> None:
    warning = (
        f"This removes the download of {download.name} from {download.folder}, "
        "where other programs may use it too."
    )
    if confirmed:
        return status(warning)
    say(f"{warning}\nRemove it? [y/N] ", end="", file=sys.stderr)
    answer = sys.stdin.buffer.readline(100) if sys.stdin else b""
    if not (answer.endswith(b"\n") and sys.stdin.isatty()):
        say(file=sys.stderr)
    if answer.strip().lower() not in (b"y", b"yes"):
        raise KapitsaError(f"kept {download.name}: to remove it, answer y, or add --yes")
    return None
