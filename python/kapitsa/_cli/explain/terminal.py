"""Prints an explanation: the reply on stdout, and the figures on stderr."""

import itertools
import sys

from rich.console import Console
from rich.text import Text

from kapitsa._base.terminal import say
from kapitsa._cli.explain.data import Explanation
from kapitsa._cli.table import format_table

_COLOURS = ("blue", "yellow", "green", "magenta", "cyan", "red")


def show(explanation: Explanation) -> None:
    # Underlined too, for terminals and readers that tell no colours apart.
    drafted = (f"underline {colour}" for colour in itertools.cycle(_COLOURS))
    styles = dict(zip(explanation.proposers, itertools.chain([""], drafted), strict=False))

    reply = Text.assemble(*((piece.text, styles[piece.proposer]) for piece in explanation.pieces))
    _print(reply, Console(soft_wrap=True))
    legend = (Text(f"{name}: {n}", styles[name]) for name, n in explanation.proposers.items())
    _print(Text("\nTokens from ") + Text(", ").join(legend), Console(stderr=True, soft_wrap=True))
    say("\n".join(explanation.findings), file=sys.stderr)
    if explanation.bands:
        rows = [[f"{b.predicted:.0%}", f"{b.real:.0%}", str(b.count)] for b in explanation.bands]
        table = format_table([["predicted", "accepted", "guesses"], *rows])
        say(f"\n{table}", file=sys.stderr)


def _print(text: Text, console: Console) -> None:
    """A pipe gets the text as it is, with its tabs."""
    if console.is_terminal:
        console.print(text)
    else:
        say(text.plain, file=console.file)
