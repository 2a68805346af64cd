"""In each reply format, a reply is the same whole and streamed, and none of its text is lost."""

import itertools
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kapitsa._text.reasoning import ReasoningSplitter, ReasoningStart
from kapitsa._text.reply_format import _CALLS, _REASONING, MARKERS
from kapitsa._text.tool_calls import ToolCall, ToolCallParser

SCHEMAS = {"f": {"properties": {"v": {"type": "string"}}}}
CALLS = {
    "JsonCalls": lambda value: json.dumps({"name": "f", "arguments": {"v": value}}),
    "XmlCalls": lambda value: f"<function=f>\n<parameter=v>\n{value}\n</parameter>\n</function>",
}
SYNTAX = [*sorted(MARKERS), "<function=f>", "</function>", "<parameter=v>", "</parameter>"]
SYNTAX += ['{"name": "f"', ', "arguments": ', '{"v": ', *'<>/{}[]"\\ \n']
SYNTAX += [f"<tool_call>\n{write('a')}\n</tool_call>" for write in CALLS.values()]
SYNTAX += [write("a") for write in CALLS.values()]
TEXTS = st.lists(st.sampled_from(SYNTAX) | st.text(max_size=3), max_size=20).map("".join)

each_format = pytest.mark.parametrize(
    ("tags", "calls"),
    [pytest.param(t, c, id=type(c).__name__) for t, c in itertools.product(_REASONING, _CALLS)],
)


def read(tags, calls, pieces, opened=False, cut=False):
    """The reasoning, and the answer's texts and calls."""
    splitter = ReasoningSplitter(ReasoningStart(tags, opened, False))
    parser, reasoning, items = ToolCallParser(calls, SCHEMAS), "", []
    for piece, final in [*((piece, False) for piece in pieces), ("", True)]:
        thought, answer = splitter.feed(piece, final)
        reasoning += thought
        items += parser.feed(answer, final, cut)
    runs = [list(group) for _, group in itertools.groupby(items, type)]
    return reasoning, [
        item for run in runs for item in (["".join(run)] if isinstance(run[0], str) else run)
    ]


def dense(text):
    return "".join(text.split())


@each_format
@given(TEXTS, st.booleans(), st.booleans(), st.data())
def test_whole_equals_streamed_at_any_split(tags, calls, text, opened, cut, data):
    places = [0, *sorted(data.draw(st.lists(st.integers(0, len(text))))), len(text)]
    pieces = [text[start:end] for start, end in itertools.pairwise(places)]
    whole = read(tags, calls, [text], opened, cut)
    assert read(tags, calls, pieces, opened, cut) == whole
    assert read(tags, calls, text, opened, cut) == whole


@each_format
@given(TEXTS, st.booleans())
def test_only_tags_calls_and_white_space_leave_the_text(tags, calls, text, cut):
    reasoning, items = read(tags, calls, text, cut=cut)
    block = f"{tags.open}{re.escape(dense(reasoning))}({tags.close}|$)"
    call = f"{calls.tags.open}[{{<].*({calls.tags.close}|$)"
    answer = "".join(re.escape(dense(i)) if isinstance(i, str) else call for i in items)
    assert re.fullmatch(f"({block}){'' if reasoning else '?'}{answer}", dense(text))


@each_format
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="<"))), st.data())
def test_what_a_model_wrote_comes_back(tags, calls, values, data):
    words = st.text(st.characters(categories=["L", "N"]), min_size=1)
    reasoning, before = data.draw(words), data.draw(words)
    write = CALLS[type(calls).__name__]
    text = f"{tags.open}\n{reasoning}\n{tags.close}\n\n{before}"
    text += "".join(f"\n{calls.tags.open}\n{write(value)}\n{calls.tags.close}" for value in values)
    expected = [before, *(ToolCall("f", {"v": value}) for value in values)]
    assert read(tags, calls, text) == (reasoning, expected)
