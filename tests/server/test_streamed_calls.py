"""A long call's arguments come as they are written, and a wrong call never becomes whole."""

import json

import pytest

from support.agent import xml_call
from support.serving import ASK, CHAT, MESSAGES, RESPONSES

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
ARGUMENTS = {"text": 'a "line" of 日本語\n' * 20}
CALL = xml_call("write", **ARGUMENTS)
BROKEN = CALL.replace("</function>", "<parameter=text>\nagain\n</parameter>\n</function>")
BODIES = {
    CHAT: {"messages": ASK, "tools": [{"function": {"name": "write", "parameters": SCHEMA}}]},
    MESSAGES: {"messages": ASK, "tools": [{"name": "write", "input_schema": SCHEMA}]},
    RESPONSES: {"input": ASK, "tools": [{"name": "write", "parameters": SCHEMA}]},
}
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
@pytest.mark.parametrize(("said", "limit"), [(CALL, 250), (BROKEN, 1000)], ids=["cut", "malformed"])
def test_a_call_that_comes_to_nothing_is_marked_and_returned_as_text(server, path, said, limit):
    pieces, text, ending = stream(server, path, said, speculate=False, max_tokens=limit)
    assert len(pieces) > 1
    with pytest.raises(json.JSONDecodeError):
        json.loads("".join(pieces))
    assert ending == {CHAT: "length", MESSAGES: "max_tokens", RESPONSES: "incomplete"}[path]
    assert len(text) > 200
    assert said.startswith(text.rstrip("\ufffd"))
