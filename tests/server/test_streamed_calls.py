"""A long call's arguments come as they are written, and a wrong call never becomes whole."""

import json

import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from kapitsa._protocol.custom_tools import InputReader
from support.agent import xml_call
from support.serving import ASK, CHAT, MESSAGES, RESPONSES

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
ARGUMENTS = {"text": 'a "line" of 日本語\n' * 20}
CALL = xml_call("write", **ARGUMENTS)
BODIES = {
    CHAT: {"messages": ASK, "tools": [{"function": {"name": "write", "parameters": SCHEMA}}]},
    MESSAGES: {"messages": ASK, "tools": [{"name": "write", "input_schema": SCHEMA}]},
    RESPONSES: {"input": ASK, "tools": [{"name": "write", "parameters": SCHEMA}]},
}
PATCH = xml_call("patch", input=ARGUMENTS["text"])
GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": "[^!]*"}
CUSTOM = {"type": "custom", "name": "patch", "format": GRAMMAR}
each_api = pytest.mark.parametrize("path", BODIES)


def stream(server, path, said, **fields):
    """The pieces of arguments, the text, and how the reply ended."""
    with server.saying(said):
        events = server.events(path, BODIES[path] | {"enable_thinking": False} | fields)
    if path == CHAT:
        deltas = [event["choices"][0]["delta"] for event in events]
        pieces = [c["function"]["arguments"] for d in deltas for c in d.get("tool_calls", [])]
        texts = [delta.get("content", "") for delta in deltas]
        return pieces, "".join(texts), events[-1]["choices"][0]["finish_reason"]
    if path == MESSAGES:
        deltas = [event["delta"] for event in events if "delta" in event]
        pieces = [delta["partial_json"] for delta in deltas if "partial_json" in delta]
        return pieces, "".join(d.get("text", "") for d in deltas), deltas[-1]["stop_reason"]
    pieces = [e["delta"] for e in events if e["type"].endswith("arguments.delta")]
    texts = [e["delta"] for e in events if e["type"].endswith("output_text.delta")]
    return pieces, "".join(texts), events[-1]["response"]["output"][0]["status"]


@each_api
def test_a_long_call_comes_in_pieces(server, path):
    pieces, text, ending = stream(server, path, CALL, speculate=False)
    assert (json.loads("".join(pieces)), text) == (ARGUMENTS, "")
    assert len(pieces) > 20
    assert ending == {CHAT: "tool_calls", MESSAGES: "tool_use", RESPONSES: "completed"}[path]


@each_api
def test_a_call_that_is_cut_off_is_marked_and_leaves_no_text(server, path):
    pieces, text, ending = stream(server, path, CALL, speculate=False, max_tokens=250)
    assert len(pieces) > 1
    with pytest.raises(json.JSONDecodeError):
        json.loads("".join(pieces))
    assert ending == {CHAT: "length", MESSAGES: "max_tokens", RESPONSES: "incomplete"}[path]
    assert text == ""


def custom_events(server, said, **fields):
    body = {"input": ASK, "tools": [CUSTOM], "enable_thinking": False, "speculate": False}
    with server.saying(said):
        events = server.events(RESPONSES, body | fields)
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    return events, [e["delta"] for e in events if e["type"].endswith("call_input.delta")]


def test_a_long_custom_call_comes_in_pieces_but_whole_in_chat(server):
    events, pieces = custom_events(server, PATCH)
    (call,) = events[-1]["response"]["output"]
    assert "".join(pieces) == call["input"] == ARGUMENTS["text"]
    assert len(pieces) > 20
    with server.saying(PATCH):
        body = {"messages": ASK, "tools": [CUSTOM], "enable_thinking": False}
        deltas = [event["choices"][0]["delta"] for event in server.events(CHAT, body)]
    calls = [call["custom"] for delta in deltas for call in delta.get("tool_calls", [])]
    assert calls == [{"name": "patch", "input": ARGUMENTS["text"]}]


@pytest.mark.parametrize(
    ("said", "limit"),
    [(PATCH, 250), (xml_call("patch", input=ARGUMENTS["text"] + "!"), 1000)],
    ids=["cut", "against its grammar"],
)
def test_a_custom_call_that_comes_to_nothing_is_never_done(server, said, limit):
    events, pieces = custom_events(server, said, max_tokens=limit)
    assert len(pieces) > 1
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert [item["type"] for item in done] == ["message"] * ("!" in said)
    assert events[-1]["type"] == "response.incomplete"
    with server.saying(said):
        fields = {"tools": [CUSTOM], "reasoning": {"effort": "none"}, "max_output_tokens": limit}
        replies = [way(ASK, **fields) for way in (server.respond, server.respond_streamed)]
    assert {reply.output_text for reply in replies} == {
        "".join(i["content"][0]["text"] for i in done)
    }


def test_a_custom_calls_input_may_be_cut_inside_an_escape():
    text, reader = 'a\\"\x01\n日' * 40, InputReader("patch")
    pieces = [p for c in json.dumps({"input": text}, ensure_ascii=False) for p in reader.feed(c)]
    assert "".join(piece.text for piece in pieces) == text
