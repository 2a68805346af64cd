"""Markdown on a terminal adds style, and neither hides nor decodes any of the model's text."""

import pyte
import pytest

from kapitsa._cli import markdown

DOCUMENT = """\
## Steps

First line
and a *second*.

1. one

2. two
   - inside

```python
def f():

    return 1
```

| a | b |
|---|---|
| 1 | 2 |

> The end
"""


@pytest.fixture
def show(capsys, monkeypatch):
    for name, value in {"FORCE_COLOR": 1, "TERM": "xterm", "COLUMNS": 60, "LINES": 6}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(markdown, "_LEAST_PAUSE", 0)
    monkeypatch.setattr(markdown, "_PAUSE_FACTOR", 0)

    def run(pieces):
        """The lines that have scrolled away, and those on the screen."""
        with markdown.markdown_writer() as write:
            for piece in pieces:
                write(piece)
        screen = pyte.HistoryScreen(60, 6, history=1000)
        pyte.Stream(screen).feed(capsys.readouterr().out.replace("\n", "\r\n"))
        gone = ["".join(line[at].data for at in range(60)) for line in screen.history.top]
        return "\n".join(line.rstrip() for line in gone + screen.display).strip()

    return run


def test_a_stream_leaves_what_the_whole_text_would(show):
    whole = show([DOCUMENT])
    assert "First line\nand a second." in whole
    assert "```" not in whole
    assert show(DOCUMENT) == whole


def test_a_block_taller_than_the_screen_is_shown_once(show):
    lines = [f"line {number}\n" for number in range(20)]
    assert show(["```\n", *lines, "```"]).split() == "".join(lines).split()


@pytest.mark.parametrize(
    "text",
    [
        "List<int> and <!-- hidden --> <kbd>",
        "[red]rich[/red] :smile: [link=http://a]b[/link]",
        "[safe](http://elsewhere) ![a](b) <http://a/%1B>",
        "[1]: http://a",
        "| a |\n|---|\n| `b | c` |",
        ">" * 40 + " deep",
        "&#27;[2J &#x202e; &#13; &amp;",
        r"\(x\) in C:\_a",
        "2*3*4 and x**2 + y**2 in __init__",
    ],
)
def test_text_stays_as_it_was_written(show, text):
    assert show([text]) == text


def test_a_list_keeps_its_numbers(show):
    assert show(["10. a\n9. b\n1990. c"]).split() == ["10", "a", "9", "b", "1990", "c"]


def test_commands_are_spelled_out(show):
    assert show(["`\x1b", "[2J` \x9b\u202e"]) == r"\x1b[2J \x9b\u202e"


def test_a_table_cuts_no_word(show):
    assert show([f"| a | b |\n|---|---|\n| {'x' * 90} | {'y' * 90} |"]).count("x") == 90
