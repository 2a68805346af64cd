"""In each reply format, a reply is the same whole and streamed, and none of its text is lost."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kapitsa._chat.reply import tool_calls
from kapitsa._chat.reply.formats import ReplyFormat
from kapitsa._chat.reply.reasoning import ReasoningStart, splitter_for
from kapitsa._chat.reply.tool_calls import (
    ArgumentsPiece,
    CallBegun,
    CallDropped,
    ToolCall,
    ToolCallParser,
)
from support.call_forms import FORMS

SCHEMAS = {"f": {"properties": {"v": {"type": "string"}, "w": {"type": "array"}}}}
SYNTAX = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<function=f>", "</function>"]
SYNTAX += ["<parameter=v>", "</parameter>", '{"name": "f"', ', "arguments": ', '{"v": ', "```"]
SYNTAX += [*"<>/{}[]\"'\\ \n,"]
LETTERS = st.text(st.characters(codec="utf-8", exclude_characters="<"))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | LETTERS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)

each_form = pytest.mark.parametrize("name", [n for n in FORMS if n not in ("generic", "hermes")])
few = settings(max_examples=settings().max_examples // 2)


@pytest.fixture(autouse=True, scope="module")
def every_call_is_long():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tool_calls, "STREAMED_FROM", 2)
        yield


@st.composite
def damaged_replies(draw, form):
    """Whole replies and loose syntax, with a few characters taken out or put in."""
    call = form.write([("f", {"v": "some text", "w": [1]})])
    parts = st.sampled_from([call] * 20 + [form.think.format("hm")] * 5 + SYNTAX + [*form.special])
    text = "".join(draw(st.lists(parts, max_size=6)))
    for _ in range(draw(st.integers(0, 2))):
        at, lost = draw(st.integers(0, len(text))), draw(st.integers(0, 14))
        text = text[:at] + draw(parts | st.text(max_size=2)) + text[at + lost :]
    return text


def events_of(form, pieces, opened=False, cut=False):
    reply = ReplyFormat.of(form.template)
    start = ReasoningStart(reply.reasoning, opened, False, (reply.calls, SCHEMAS))
    splitter, parser = splitter_for(reply.reasoning and start), ToolCallParser(reply.calls, SCHEMAS)
    reasoning, answer, items = "", "", []
    for piece, final in [*((piece, False) for piece in pieces), ("", True)]:
        thought, text = splitter.feed(piece, final, cut)
        reasoning, answer = reasoning + thought, answer + text
        items += parser.stream(text, final, cut)
    return reasoning, answer, items


def read(form, pieces, opened=False, cut=False):
    """The reasoning, and the answer's texts and calls."""
    reasoning, _, items = events_of(form, pieces, opened, cut)
    whole = (item for item in items if isinstance(item, str | ToolCall))
    runs = [list(group) for _, group in itertools.groupby(whole, type)]
    return reasoning, [
        item for run in runs for item in (["".join(run)] if isinstance(run[0], str) else run)
    ]


@each_form
@few
@given(st.booleans(), st.booleans(), st.data())
def test_whole_equals_streamed_at_any_split(name, opened, cut, data):
    form = FORMS[name]
    text = data.draw(damaged_replies(form))
    places = [0, *sorted(data.draw(st.lists(st.integers(0, len(text))))), len(text)]
    pieces = [text[start:end] for start, end in itertools.pairwise(places)]
    whole = read(form, [text], opened, cut)
    assert read(form, pieces, opened, cut) == whole
    assert read(form, text, opened, cut) == whole


@each_form
@few
@given(st.booleans(), st.data())
def test_streamed_arguments_are_json_only_for_a_call_and_the_rest_is_text(name, cut, data):
    _, answer, items = events_of(FORMS[name], data.draw(damaged_replies(FORMS[name])), cut=cut)
    begun, arguments = None, ""
    for item in items:
        assert (begun is None) == isinstance(item, str | CallBegun)
        match item:
            case CallBegun():
                begun, arguments = item.name, ""
            case ArgumentsPiece(text):
                arguments += text
            case ToolCall():
                assert item == ToolCall(begun, json.loads(arguments))
                begun = None
            case CallDropped():
                with pytest.raises(json.JSONDecodeError):
                    json.loads(arguments)
                begun = None
    assert begun is None
    if not any(isinstance(item, ToolCall) for item in items):
        assert "".join(item for item in items if isinstance(item, str)) == answer


@each_form
@settings(max_examples=few.max_examples // 2)
@given(
    st.lists(st.fixed_dictionaries({"v": LETTERS, "w": st.lists(VALUES, max_size=2)}), max_size=2)
)
def test_what_a_model_wrote_comes_back(name, listed):
    form = FORMS[name]
    calls = [("f", arguments) for arguments in listed]
    text = form.think.format("so") + (form.write(calls) if calls else form.say.format("yes"))
    expected = [ToolCall(*call) for call in calls] or ["yes"]
    assert read(form, text) == ("so" if form.think else "", expected)
    assert not any(isinstance(item, CallDropped) for item in events_of(form, text)[2])
