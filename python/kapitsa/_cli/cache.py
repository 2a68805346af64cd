"""List or clear what is stored under KAPITSA_HOME."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kapitsa import KapitsaError
from kapitsa._base.home import home, label_of, own_files
from kapitsa._base.terminal import say
from kapitsa._cli.table import format_table
from kapitsa._core import format_size
from kapitsa._loading.conversions import Conversion, conversions, removing, size_of
from kapitsa._loading.source import hub_name


@dataclass(frozen=True)
class _Item:
    name: str
    kind: str
    files: list[Path]
    model: Conversion | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", nargs="?", default="list", choices=("list", "clear"), help="default: list")
    add("names", metavar="NAME", nargs="*", help="as listed, or a model's hub id; default: all")


def main(arguments: argparse.Namespace) -> int:
    items = _chosen(list(_items()), arguments.names)
    if arguments.action == "clear":
        say(f"freed {format_size(sum(map(_remove, items)))} in {home()}")
    elif items:
        rows = [[item.name, item.kind, format_size(size_of(item.files))] for item in items]
        say(format_table([["name", "kind", "size"], *rows]))
        say(f"{format_size(sum(size_of(item.files) for item in items))} in {home()}")
    else:
        say(f"nothing is stored in {home()}")
    return 0


def _items() -> Iterator[_Item]:
    for model in conversions():
        yield _Item(model.label, f"model, {model.kind}", model.files, model)
    for folder in ("budgets", "devices", "kv", "revisions"):
        if files := list(own_files(folder)):
            yield _Item(folder, f"{len(files)} remembered", files)


def _chosen(items: list[_Item], names: Sequence[str]) -> list[_Item]:
    wanted = {label_of(str(hub_name(name) or name)): name for name in names}
    for label in sorted(wanted.keys() - {item.name for item in items}):
        raise KapitsaError(f"nothing is stored for {wanted[label]}: `kapitsa cache` lists what is")
    return [item for item in items if not wanted or item.name in wanted]


def _remove(item: _Item) -> int:
    """Returns the bytes freed."""
    size = size_of(item.files)
    try:
        if item.model is not None:
            item.model.remove()
        else:
            with removing(item.name):
                for file in item.files:
                    file.unlink(missing_ok=True)
    except BlockingIOError:
        say(f"kapitsa: kept {item.name}, which is being converted", file=sys.stderr)
        return 0
    return size
