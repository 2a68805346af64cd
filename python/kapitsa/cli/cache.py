"""List or clear what is stored under KAPITSA_HOME."""

import argparse
import contextlib
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kapitsa import KapitsaError
from kapitsa._home import home
from kapitsa.cli.table import format_table
from kapitsa.formats.writing import PARTIAL, beside, locked

# KAPITSA_HOME may be a folder with the user's own files in it, so only these names are ours.
_MODEL = re.compile(r"((.*)-(none|q\d|kept)-[0-9a-f]{12}\.kap)(\.lock|\.partial)?")
_NOTES = {
    "budgets": re.compile(r"[0-9a-f]{24}\.(budget|\d+-\d+\.partial)"),
    "devices": re.compile(r"[0-9a-f]{24}\.txt"),
}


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
        print(f"freed {format_size(sum(map(_remove, items)))} in {home()}")
    elif items:
        rows = [[item.name, item.kind, format_size(item.size())] for item in items]
        print(format_table([["name", "kind", "size"], *rows]))
        print(f"{format_size(sum(item.size() for item in items))} in {home()}")
    else:
        print(f"nothing is stored in {home()}")
    return 0


def format_size(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def _files(folder: str) -> list[Path]:
    path = home() / folder
    return sorted(path.iterdir()) if path.is_dir() else []


def _models() -> Iterator[_Item]:
    found = {match[1]: match for file in _files("models") if (match := _MODEL.fullmatch(file.name))}
    for name, match in found.items():
        path = home() / "models" / name
        precision = "as published" if match[3] in ("none", "kept") else match[3]
        kind = f"model, {precision}" + ("" if path.exists() else ", unfinished")
        yield _Item(match[2], kind, [path, beside(path, PARTIAL)], path)


def _notes() -> Iterator[_Item]:
    for folder, pattern in _NOTES.items():
        if files := [file for file in _files(folder) if pattern.fullmatch(file.name)]:
            yield _Item(folder, f"{len(files)} remembered", files)


def _chosen(items: list[_Item], names: Sequence[str]) -> list[_Item]:
    wanted = {re.sub(r"[^\w.-]", "_", Path(name).name, flags=re.ASCII): name for name in names}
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
        print(f"kapitsa: kept {item.name}, which is being converted", file=sys.stderr)
        return 0
    except OSError as error:
        raise KapitsaError(f"cannot remove {item.name} from {home()}: {error.strerror}") from None
    return size
