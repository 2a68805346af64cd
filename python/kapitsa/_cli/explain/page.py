"""Builds an explanation's page: one file, which loads nothing and runs only its own script."""

import json
from dataclasses import asdict
from pathlib import Path
from string import Template

from kapitsa import KapitsaError
from kapitsa._base.page import asset, page_parts
from kapitsa._base.whole_files import write_whole
from kapitsa._cli.explain.data import Explanation

_TITLE = b"<title>Kapitsa explains a reply</title>"
_HEAD_BYTES = 1024


def check_place(path: Path) -> None:
    """Of the files that hold something, only an earlier page may be replaced."""
    if path.is_dir() or not path.parent.is_dir():
        raise KapitsaError(f"cannot write {path}: --html takes a file in a folder that exists")
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if head and _TITLE not in head:
            raise KapitsaError(f"{path} is not a page of kapitsa explain: give --html another path")


def write_page(path: Path, explanation: Explanation) -> None:
    check_place(path)
    page = render_page(explanation).encode()
    try:
        if path.exists() and not path.is_file():  # such as a pipe
            path.write_bytes(page)
        else:
            write_whole(path.resolve(), page)
    except OSError as error:
        raise KapitsaError(f"cannot write {path}: {error.strerror}") from None


def render_page(explanation: Explanation) -> str:
    content = asdict(explanation) | {"proposers": list(explanation.proposers.items())}
    # Without a "<", no token can close the element that holds the data.
    data = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    page = Template(asset("kapitsa._cli.explain", "page.html"))
    return page.substitute(page_parts("kapitsa._cli.explain", "page.js"), data=data)
