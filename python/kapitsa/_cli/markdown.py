"""Shows Markdown on a terminal as it arrives. It only adds style: no text is hidden or decoded."""

import itertools
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import ListItem, Markdown, MarkdownElement, TableElement
from rich.segment import Segment, SegmentLines
from rich.table import Table
from rich.text import Text

from kapitsa._base.terminal import visible

# Left out are HTML, links, pictures and references, which hide text, and entities and escapes,
# which turn it into other characters.
_RULES = ["heading", "hr", "list", "blockquote", "fence", "table", "backticks", "emphasis"]
_PARSER = MarkdownIt("zero", {"maxNesting": 12}).enable([*_RULES, "newline"])
_OPERAND = re.compile(r"[\w)\]]\Z", re.ASCII)
_LEAST_PAUSE = 0.1  # seconds between two drawings
_PAUSE_FACTOR = 30  # times what a drawing took, since the engine waits for it


class _FoldedTable(TableElement):
    """A word that is wider than its column goes on in the next line, and is not cut."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class _Item(ListItem):
    """It keeps its own number, as in a countdown or a list of years."""

    _number = 0

    @classmethod
    def create(cls, markdown: Markdown, token: Token) -> "_Item":
        item = cls()
        item._number = int(token.info or 0)
        return item

    def render_number(
        self, console: Console, options: ConsoleOptions, number: int, last_number: int
    ) -> RenderResult:
        return super().render_number(console, options, self._number, max(self._number, last_number))


class _Markdown(Markdown):
    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {
        "table_open": _FoldedTable,
        "list_item_open": _Item,
    }

    def __init__(self, text: str) -> None:
        super().__init__("", code_theme="ansi_dark")  # which takes the terminal's own colours
        self.parsed = _PARSER.parse(text)
        for block in self.parsed:
            _keep_as_written(block.children or [])


def _keep_as_written(tokens: list[Token]) -> None:
    """Line ends stay, and so do the marks in `2*3*4` and `__init__`, which are no emphasis."""
    literal, before = [], ""
    for token in tokens:
        if token.type == "softbreak":
            token.type = "hardbreak"
        elif token.tag in ("em", "strong"):
            if token.nesting == 1:
                literal.append(token.markup == "__" or bool(_OPERAND.search(before[-1:])))
            if literal[-1] if token.nesting == 1 else literal.pop():
                token.type, token.tag, token.nesting, token.content = "text", "", 0, token.markup
        before = token.content or ("" if token.type == "hardbreak" else before)


def _blocks(lines: list[str], whole: int) -> list[str]:
    """Cuts them before each outermost block that starts in the first `whole` of them."""
    tokens = _PARSER.parse("\n".join(lines[:whole]))
    starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
    return ["\n".join(lines[a:b]) for a, b in itertools.pairwise([0, *starts[1:], len(lines)])]


class _Stream:
    """Finished blocks are printed once. Only the last is drawn again as it grows."""

    def __init__(self, live: Live) -> None:
        self._live, self._console = live, live.console
        self._text, self._due = "", 0.0
        self._gap: list[list[Segment]] = []  # above the next block

    def write(self, text: str) -> None:
        self._text += visible(text)
        if not self._text or (start := time.monotonic()) < self._due:
            return
        lines = self._text.split("\n")  # the last may yet turn out to continue its block
        *finished, self._text = _blocks(lines, len(lines) - 1)
        self._print(finished)
        # What has scrolled out of sight could not be drawn again.
        shown = self._lines(self._text)[-max(1, self._console.height - 2) :]
        self._live.start()
        self._live.update(SegmentLines(shown, new_lines=True), refresh=True)
        now = time.monotonic()
        self._due = now + max(_LEAST_PAUSE, _PAUSE_FACTOR * (now - start))

    def close(self) -> None:
        self._live.stop()
        self._print(_blocks(lines := self._text.split("\n"), len(lines)))

    def _lines(self, block: str) -> list[list[Segment]]:
        styled = _Markdown(block)
        # The parser drops what does not fit, such as a cell beyond a table's header.
        kept = "".join(token.content + token.info for token in styled.parsed)
        is_whole = sum(map(str.isalnum, kept)) >= sum(map(str.isalnum, block))
        lines = self._console.render_lines(styled if is_whole else Text(block), pad=False)
        filled = [at for at, line in enumerate(lines) if any(part.text.strip() for part in line)]
        return self._gap + lines[filled[0] : filled[-1] + 1] if filled else []

    def _print(self, blocks: list[str]) -> None:
        for block in blocks:
            self._console.print(SegmentLines(self._lines(block), new_lines=True), end="")
            self._gap = [[]]


@contextmanager
def markdown_writer() -> Iterator[Callable[[str], None]]:
    """Gives the function that takes each piece of the text, for stdout."""
    stream = _Stream(
        Live(
            console=Console(),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
    )
    try:
        yield stream.write
    finally:
        stream.close()
