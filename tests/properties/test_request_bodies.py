"""No body is answered with a 500, on any route."""

import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.agent import save_agent, turns
from support.llms import load
from support.serving import ASK, CHAT, MESSAGES, RESPONSES, TEXT, serving

SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "number", "minimum": 0, "maximum": 9, "multipleOf": 3},
        "b": {"anyOf": [{"$ref": "#/$defs/b"}, {"type": "string", "pattern": "a+"}]},
        "c": {"type": "array", "items": {"const": 1}, "minItems": 1},
    },
    "required": ["a"],
    "$defs": {"b": {"enum": ["c", None]}},
}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 3}'}}
BLOCKS = [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "name": "f", "input": {}}]
RESULT = {"type": "tool_result", "content": [{"type": "text", "text": "a"}], "is_error": True}
SAMPLING = {"temperature": 1, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "rows": 3}
SAMPLING |= {"repetition_penalty": 1.1, "frequency_penalty": 1, "parse_special": False}
ANTHROPIC = {
    "system": [{"type": "text", "text": "a"}],
    "messages": [*ASK, *turns(("assistant", BLOCKS), ("user", [RESULT]))],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 1},
    "stop_sequences": ["a"],
}
FORMAT = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
    {"type": "function_call", "call_id": "1", "name": "f", "namespace": "n", "arguments": "{"},
    {"type": "custom_tool_call", "call_id": "2", "name": "g", "input": "a"},
    {"type": "function_call_output", "output": [{"type": "input_image", "image_url": "data:"}]},
    {"type": "web_search_call", "action": {"query": "a"}},
]
CUSTOM = {"type": "custom", "name": "g"}
CUSTOM["format"] = {"type": "grammar", "syntax": "regex", "definition": "a+"}
OPENAI = {
    "instructions": "a",
    "input": ITEMS,
    "tools": [CUSTOM, {"type": "namespace", "name": "n", "tools": [{"name": "f"}]}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "g"}]},
    "reasoning": {"effort": "low"},
    "text": {"format": {"type": "text"}},
    "include": ["message.output_text.logprobs"],
}
STEERED = {"logit_bias": {"5": 1}, "min_tokens": 2, "stop_token_ids": [5], "n": 2}
BODIES = [
    (RESPONSES, OPENAI),
    (TEXT, STEERED | {"prompt": ["a", "b"], "echo": True, "logprobs": 1}),
    (CHAT, {"messages": ASK, "options": {"rep_pen": 1.1}, "think": "low", "prediction": "a"}),
    ("/tokenize", {"prompt": "a", "add_special_tokens": False}),
    ("/detokenize", {"tokens": [5]}),
    (TEXT, SAMPLING | {"prompt": [5, 6], "stop": "a", "logprobs": 2}),
    (TEXT, {"prompt": "a", "response_format": FORMAT, "stream_options": {"include_usage": True}}),
    (CHAT, SAMPLING | {"messages": ASK, "logprobs": True, "top_logprobs": 2, "stop": ["a"]}),
    (CHAT, {"messages": ASK, "response_format": FORMAT, "reasoning_effort": "none"}),
    (
        CHAT,
        {
            "messages": [*ASK, {"role": "assistant", "tool_calls": [CALL]}, *turns(("tool", "a"))],
            "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
            "tool_choice": "required",
            "parallel_tool_calls": False,
            "chat_template_kwargs": {"enable_thinking": False},
        },
    ),
    (MESSAGES, ANTHROPIC),
    (MESSAGES, {"messages": [*ASK, *turns(("assistant", "It is"))]}),
    (MESSAGES + "/count_tokens", ANTHROPIC),
]


def parts(value):
    """Each value inside this one, with its container and key."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from parts(value[key])


PLACES = [place for _, body in BODIES for place in parts(body)]
KEYS = {key for _, key in PLACES if isinstance(key, str)} | {"strict", "oneOf", "allOf", "$id"}
NAMES = st.sampled_from(sorted(KEYS | {"format", "maxLength", "additionalProperties", "not"}))
ODD = ["#", "#/properties", "\ud800", "\0", "<|im_end|>", "(", "", 2**63, -(2**63), 10**400, 1e-320]
LEAVES = st.one_of(
    st.sampled_from([None, True, False, *ODD]),
    st.sampled_from([parent[key] for parent, key in PLACES]).map(copy.deepcopy),
    st.integers(),
    st.floats(),
    st.text(max_size=8),
)
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3)
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(load(save_agent(tmp_path_factory.mktemp("agent")), "context")) as running:
        yield running


@pytest.mark.parametrize(("path", "body"), BODIES)
def test_the_bodies_are_sound_before_they_are_changed(server, path, body):
    assert server.ask(path, body | {"max_tokens": 6}).status == 200


@given(st.sampled_from(BODIES), st.booleans(), st.data())
def test_a_changed_body_is_answered_or_refused(server, request_, stream, data):
    path, body = request_[0], json.loads(json.dumps(request_[1]))
    for _ in range(data.draw(st.integers(1, 3))):
        parent, key = data.draw(st.sampled_from(list(parts(body))))
        change = data.draw(st.sampled_from(["replace", "add", "remove"]))
        if change == "remove" and len(body) > 1:
            del parent[key]
        else:
            added = change == "add" and isinstance(parent, dict)
            parent[data.draw(NAMES) if added else key] = data.draw(VALUES)
    connection = server.send(path, body | {"max_tokens": 6, "stream": stream})
    response = connection.getresponse()
    reply = response.read()
    connection.close()
    assert response.status in (200, 400), reply
    assert b"the reply failed" not in reply
