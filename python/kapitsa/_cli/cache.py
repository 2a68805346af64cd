"""List or clear what is stored under KAPITSA_HOME."""

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kapitsa import KapitsaError
from kapitsa._base.home import OWN_NAMES, home, label_of
from kapitsa._base.terminal import say
from kapitsa._cli.table import format_table
from kapitsa._core import format_size
from kapitsa._loading.native import is_native
from kapitsa._loading.source import KEPT, hub_name
from kapitsa._loading.writing import PARTIAL, beside, locked


@dataclass(frozen=True)
class _Item:
    name: str
    kind: str
    files: list[Path]
    model: Path | None = None  # whose lock guards the files

    def size(self) -> int:
        total = 0
        for file in self.files:
            with contextlib.suppress(FileNotFoundError):
                total += file.lstat().st_size
        return total


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", nargs="?", default="list", choices=("list", "clear"), help="default: list")
    add("names", metavar="NAME", nargs="*", help="as listed, or a model's hub id; default: all")


def main(arguments: argparse.Namespace) -> int:
    items = _chosen([*_models(), *_notes()], arguments.names)
    if arguments.action == "clear":
        say(f"freed {format_size(sum(map(_remove, items)))} in {home()}")
    elif items:
        rows = [[item.name, item.kind, format_size(item.size())] for item in items]
        say(format_table([["name", "kind", "size"], *rows]))
        say(f"{format_size(sum(item.size() for item in items))} in {home()}")
    else:
        say(f"nothing is stored in {home()}")
    return 0


def _own_files(folder: str) -> dict[Path, re.Match[str]]:
    path = home() / folder
    files = sorted(path.iterdir()) if path.is_dir() else []
    plain = (file for file in files if file.is_file() and not file.is_symlink())
    return {file: match for file in plain if (match := OWN_NAMES[folder].fullmatch(file.name))}


def _models() -> Iterator[_Item]:
    found = {file.with_name(match["whole"]): match for file, match in _own_files("models").items()}
    for path, match in found.items():
        if os.path.lexists(path) and not is_native(path):  # only its name is like ours
            continue
        precision = "as published" if match["precision"] in ("none", KEPT) else match["precision"]
        kind = f"model, {precision}" + ("" if path.exists() else ", unfinished")
        yield _Item(match["label"], kind, [path, beside(path, PARTIAL)], path)


def _notes() -> Iterator[_Item]:
    for folder in ("budgets", "devices", "kv", "revisions"):
        if files := list(_own_files(folder)):
            yield _Item(folder, f"{len(files)} remembered", files)


def _chosen(items: list[_Item], names: Sequence[str]) -> list[_Item]:
    wanted = {label_of(str(hub_name(name) or name)): name for name in names}
    for label in sorted(wanted.keys() - {item.name for item in items}):
        raise KapitsaError(f"nothing is stored for {wanted[label]}: `kapitsa cache` lists what is")
    return [item for item in items if not wanted or item.name in wanted]


def _remove(item: _Item) -> int:
    """Returns the bytes freed. A process that has a model loaded keeps its copy."""
    try:
        with locked(item.model, wait=False) if item.model else contextlib.nullcontext():
            size = item.size()
            for file in item.files:
                file.unlink(missing_ok=True)
    except BlockingIOError:
        say(f"kapitsa: kept {item.name}, which is being converted", file=sys.stderr)
        return 0
    except OSError as error:
        raise KapitsaError(f"cannot remove {item.name} from {home()}: {error.strerror}") from None
    return size
