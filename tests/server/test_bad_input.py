"""Every refusal has its API's shape and names its cause, and the next request works."""

import copy
import json

import anthropic
import openai
import pytest

from kapitsa._http.access import MOST_BODY_BYTES
from kapitsa._protocol.fields import MOST_NESTING
from support.agent import text_of_length, turns
from support.schemas import chain
from support.serving import ASK, CHAT, GOOD, MESSAGES, RESPONSES, TEXT, assert_refused

IMAGE = turns(("user", [{"type": "image_url", "image_url": {"url": "cat.png"}}]))


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def nested(levels):
    return b'{"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "metadata": %s}' % (
        b"[" * (levels - 1) + b"]" * (levels - 1)
    )


@pytest.mark.parametrize(
    "path", [CHAT, TEXT, RESPONSES, MESSAGES, MESSAGES + "/count_tokens", "/tokenize"]
)
def test_a_malformed_body_is_refused(server, path):
    for body, cause in [
        (b"", "not valid JSON"),
        (b'{"messages": [', "not valid JSON"),
        (b'{"a": "\xff"}', "not valid JSON"),
        (b'{"temperature": NaN}', "NaN"),
        (b"[]", "must be an object"),
        (nested(MOST_NESTING + 1), "deeper than 64"),
        (nested(100_000), "deeper than 64"),
    ]:
        assert_refused(server, server.ask(path, body), path, 400, cause)
    assert server.ask(CHAT, nested(MOST_NESTING)).status == 200


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": turns(("robot", "a"))}, "messages[0].role"),
        (CHAT, {"messages": IMAGE}, "messages[0].content[0].type"),
        (CHAT, {"n": 0}, "n must be from 1 to 128"),
        (CHAT, {"n": 2, "best_of": 3}, "best_of"),
        (CHAT, {"logit_bias": {"5": 101}}, "logit_bias"),
        (CHAT, {"logit_bias": [["word", 1]]}, "logit_bias"),
        (CHAT, {"stop_token_ids": [10**6]}, "stop_token_ids"),
        (CHAT, {"min_tokens": 2}, "min_tokens"),
        (CHAT, {"grammar": 'root ::= "a"'}, "grammar"),
        (CHAT, {"guided_choice": ["a"]}, "guided_choice"),
        (CHAT, {"structured_outputs": {"regex": "a"}}, "structured_outputs.regex"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"continue_final_message": True}, "needs a last message from the assistant"),
        (CHAT, {"add_generation_prompt": False}, "add_generation_prompt"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"stream": "yes"}, "stream"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"stop": ["a"] * 65}, "stop"),
        (CHAT, {"tool_choice": "required"}, "no tools"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, schema_format({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (TEXT, {"prompt": ""}, "empty"),
        (TEXT, {"prompt": [10**6]}, "1000000"),
        (TEXT, {"prompt": [10**6], "max_tokens": 0}, "1000000"),
        (TEXT, {"prompt": ["a", [5]]}, "each prompt"),
        (TEXT, {"prompt": ["a"] * 513, "n": 2}, "at most 1024"),
        (TEXT, {"prompt": "a", "suffix": "b"}, "fill-in-the-middle"),
        (MESSAGES, {"messages": IMAGE}, "messages[0].content[0].type"),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "f"}}, "not among the tools"),
        (MESSAGES, {"thread": {"type": "continue", "previous_message_id": "a"}}, "thread"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(server, path, fields, cause):
    body = fields if path == TEXT else GOOD | fields
    assert_refused(server, server.ask(path, body), path, 400, cause)


def spoiled(value):
    """Copies of a JSON value, each with one part replaced."""
    yield from (None, 1e308, "x", [[]], {"x": {}})
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for other in spoiled(value[key]):
                changed = copy.copy(value)
                changed[key] = other
                yield changed


def test_no_wrong_type_anywhere_is_a_server_error(server):
    schema = {"properties": {"a": {"type": "integer"}, "b": {"enum": ["c"]}}, "required": ["a"]}
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    use = {"type": "tool_use", "name": "f", "input": {}}
    bodies = {
        CHAT: {
            "messages": [*ASK, {"role": "assistant", "tool_calls": [call]}, *turns(("tool", "a"))],
            "tools": [{"function": {"name": "f", "parameters": schema, "strict": True}}],
            "tool_choice": {"function": {"name": "f"}},
            "stop": ["a"],
            "seed": 1,
            "top_k": 1,
        },
        MESSAGES: {
            "messages": [*ASK, *turns(("assistant", [use]), ("user", [{"type": "tool_result"}]))],
            "thinking": {"type": "enabled", "budget_tokens": 1},
            "output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}},
        },
    }
    for path, body in bodies.items():
        assert server.ask(path, body | {"max_tokens": 1}).status == 200
        for changed in filter(lambda item: isinstance(item, dict), spoiled(body)):
            response = server.ask(path, changed | {"max_tokens": 1})
            assert response.status in (200, 400), (changed, response.json)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (chain(3000), "too deep"),
        ({"$ref": "#"}, "schema"),
        ({"type": "string", "pattern": "^(((a{1,900}){1,900}){1,900}b?){900}$"}, "schema"),
    ],
    ids=["chain", "itself", "pattern"],
)
def test_a_hard_schema_works_or_is_the_clients_fault(server, schema, cause):
    def inside(key):
        return {"name": "f", "strict": True, key: {"properties": {"a": schema}} | schema}

    theirs = {"format": {"type": "json_schema", "schema": schema}}
    for path, fields in [
        (CHAT, schema_format(schema) | {"reasoning_effort": "none"}),
        (CHAT, {"tools": [{"function": inside("parameters")}], "tool_choice": "required"}),
        (MESSAGES, {"output_config": theirs}),
        (MESSAGES, {"tools": [inside("input_schema")], "tool_choice": {"type": "any"}}),
    ]:
        response = server.ask(path, GOOD | fields | {"max_tokens": 30})
        assert response.status in (200, 400), response.json
    if "pattern" not in schema:
        assert_refused(server, server.ask(CHAT, GOOD | schema_format(schema)), CHAT, 400, cause)


def test_a_prompt_past_the_context_is_the_error_that_clients_look_for(server):
    long = turns(("user", text_of_length(40_000)))
    with pytest.raises(openai.BadRequestError) as caught:
        server.chat(long, stream=True)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=r"too long: 400\d\d tokens > 8191 max"):
        server.message(long)
    assert server.chat(ASK, max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
def test_a_large_body_is_refused_before_its_end(server, path):
    announced = server.ask(path, b"{", Content_Length=str(MOST_BODY_BYTES + 1))
    assert_refused(server, announced, path, 413, "8 MiB")
    endless = b"%x\r\n%s" % (2 * MOST_BODY_BYTES, b" " * (MOST_BODY_BYTES + 1))
    assert_refused(
        server, server.ask(path, endless, Transfer_Encoding="chunked"), path, 413, "8 MiB"
    )


def test_a_body_that_never_ends_gives_up_its_place(server, monkeypatch):
    monkeypatch.setattr("kapitsa._http.access.BODY_SECONDS", 0.01)
    response = server.ask(CHAT, b"{", Content_Length="2")
    monkeypatch.undo()
    assert_refused(server, response, CHAT, 408, "did not come")


def test_an_unknown_route_has_the_apis_shape(server):
    assert_refused(server, server.ask("/v1/images", GOOD), CHAT, 404, "/v1/images")
    for path, method in [("/api/chat", "POST"), ("/api/tags", "GET")]:
        assert_refused(server, server.ask(path, method=method), CHAT, 404, f"{server.url}/v1")
    assert_refused(server, server.ask(MESSAGES, method="GET"), MESSAGES, 405, "GET")
    assert server.ask("/docs", method="GET").status == 404


def test_a_request_loads_no_model_and_reads_no_file(server, tiny, tmp_path):
    expected = server.ask(CHAT, GOOD | {"max_tokens": 9}).json
    other = server.ask(CHAT, GOOD | {"max_tokens": 9, "model": str(tiny)}).json
    assert (other["model"], other["choices"]) == ("tiny", expected["choices"])
    (path := tmp_path / "schema.json").write_text(json.dumps({"type": "null"}))
    response = server.ask(CHAT, GOOD | schema_format({"$ref": path.as_uri()}))
    assert_refused(server, response, CHAT, 400, "schema cannot be used")
