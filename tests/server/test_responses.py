"""OpenAI's responses, through OpenAI's client and checked against its types."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support.agent import count_tokens, xml_call
from support.serving import ASK, RESPONSES, assert_refused

NOTE = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
TOOLS = [{"type": "function", "name": "note", "parameters": NOTE}]
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "+" /[a-z ]+/'}
PATCH = {"type": "custom", "name": "patch", "description": "Edits.", "format": GRAMMAR}
QUICK = {"reasoning": {"effort": "none"}}
THOUGHT = "let me see"
SAID = f"{THOUGHT}\n</think>\n\nOn it.{xml_call('note', text='milk')}"
each_way = pytest.mark.parametrize("way", ["respond", "respond_streamed"])


@each_way
def test_a_response_is_the_librarys_with_its_logprobs(server, cold, way):
    messages = [{"role": "system", "content": "Be brief."}, *ASK]
    sampling = {"seed": 2, "ignore_eos": True, "temperature": 0.7}
    expected = cold.generate(messages, max_tokens=20, enable_thinking=False, logprobs=2, **sampling)
    fields = {"max_output_tokens": 20, "top_logprobs": 2, "extra_body": sampling, **QUICK}
    reply = getattr(server, way)("hi", instructions="Be brief.", **fields)
    assert (reply.output_text, reply.usage.output_tokens) == (expected.text, 20)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    scores = reply.output[0].content[0].logprobs
    assert [entry.logprob for entry in scores] == [entry.logprob for entry in expected.logprobs]
    counted = server.openai.responses.input_tokens.count(input=messages, **QUICK)
    assert reply.usage.input_tokens == counted.input_tokens == expected.stats.prompt_tokens


@each_way
def test_its_items_sent_back_with_a_result_continue_the_cache(server, way):
    with server.saying(SAID):
        first = getattr(server, way)(ASK, tools=TOOLS)
    thought, message, call = first.output
    assert (thought.content[0].text, message.content[0].text) == (THOUGHT, "On it.")
    assert (call.name, json.loads(call.arguments)) == ("note", {"text": "milk"})
    assert first.usage.output_tokens_details.reasoning_tokens == count_tokens(THOUGHT)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "saved"}
    second = server.respond([*ASK, *first.output, result], tools=TOOLS, max_output_tokens=1)
    assert f"<think>\n{SAID}<|im_end|>\n<|im_start|>user\n<result>saved" in server.prompt
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_every_event_has_the_sdks_type_and_the_deltas_add_up(server):
    body = {"input": "hi", "tools": [*TOOLS, PATCH, {"type": "web_search"}], "top_logprobs": 1}
    with server.saying(f"{SAID}\n{xml_call('patch', input='+a line')}"):
        events, whole = server.events(RESPONSES, body), server.ask(RESPONSES, body).json
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    Response.model_validate(whole)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")

    items = events[-1]["response"]["output"]
    assert items == [e["item"] for e in events if e["type"] == "response.output_item.done"]
    texts = [THOUGHT, "On it.", '{"text": "milk"}', "+a line"]
    assert [
        "".join(e["delta"] for e in events if "delta" in e and e["item_id"] == item["id"])
        for item in items
    ] == texts
    for output in (items, whole["output"]):
        assert [
            i.get("arguments") or i.get("input") or i["content"][0]["text"] for i in output
        ] == texts


def test_a_custom_tool_gets_only_input_that_fits_its_grammar(server):
    with server.saying(xml_call("patch", input="+milk")):
        (call,) = server.respond(ASK, tools=[PATCH], **QUICK).output
        nested = {"type": "custom", "custom": {"name": "patch"}}
        reply = server.chat(ASK, tools=[nested], reasoning_effort="none")
    assert (call.type, call.input) == ("custom_tool_call", "+milk")
    assert reply.choices[0].message.tool_calls[0].custom.input == "+milk"

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "done"}
    with server.saying(xml_call("patch", input="-milk")):
        reply = server.respond_streamed([*ASK, call, result], tools=[PATCH], **QUICK)
    assert "/[a-z ]+/" in server.prompt
    assert xml_call("patch", input="+milk") in server.prompt
    assert [item.type for item in reply.output] == ["message"]
    assert "-milk" in reply.output_text


def test_a_call_names_its_namespace_and_finds_it_again(server):
    tools = [{"type": "namespace", "name": "lists", "description": "", "tools": TOOLS}]
    with server.saying(said := xml_call("lists.note", text="milk")):
        (call,) = server.respond(ASK, tools=tools, **QUICK).output
    assert (call.namespace, call.name) == ("lists", "note")
    server.respond([*ASK, call], tools=tools, max_output_tokens=1)
    assert said in server.prompt


def test_a_format_and_a_choice_of_tools_hold_a_random_model(server):
    wanted = {"type": "json_schema", "name": "way", "schema": {"enum": ["north", "south"]}}
    reply = server.respond(ASK, text={"format": wanted}, **QUICK)
    assert json.loads(reply.output_text) in ("north", "south")
    closed = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [*TOOLS, {"type": "function", "name": "wait", "parameters": closed}]
    named = {"type": "function", "name": "wait"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        fields = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
        assert [item.name for item in server.respond(ASK, **fields, **QUICK).output] == ["wait"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported: this server"),
        ({"conversation": "conv_1"}, "whole history"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "whole history"),
        ({"background": True}, "background"),
        ({"input": None}, "input is required"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [PATCH | {"format": GRAMMAR | {"definition": "("}}]}, "tools[0].format"),
    ],
)
def test_what_needs_stored_state_or_a_hosted_tool_is_refused(server, fields, cause):
    assert_refused(server, server.ask(RESPONSES, {"input": "hi"} | fields), RESPONSES, 400, cause)


def test_a_failure_in_a_stream_reaches_the_client(server, monkeypatch):
    monkeypatch.setattr("kapitsa._engine.job.Job.read", lambda *_: 1 / 0)
    with pytest.raises(openai.APIError, match="division by zero"):
        server.respond_streamed(ASK)
    events = server.events(RESPONSES, {"input": "hi"})
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert events[-1]["response"]["status"] == "failed"


def test_a_full_context_is_a_failed_response_in_a_stream(server):
    body = {"input": "1" * 9000}
    assert_refused(server, server.ask(RESPONSES, body), RESPONSES, 400, "too long")
    failed = server.events(RESPONSES, body)[-1]
    assert failed["type"] == "response.failed"
    assert failed["response"]["error"]["code"] == "context_length_exceeded"


def test_a_tool_that_the_clients_own_search_has_found_can_be_called(server):
    tools = [{"type": "tool_search", "execution": "client", "parameters": NOTE}]
    with server.saying(xml_call("tool_search", text="notes")):
        events = server.events(RESPONSES, {"input": ASK, "tools": tools, **QUICK})
    (search,) = events[-1]["response"]["output"]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"text": "notes"})
    assert [event["item"] for event in events if "item" in event] == [search] * 2

    found = [{"type": "namespace", "name": "lists", "tools": TOOLS}]
    output = {"type": "tool_search_output", "call_id": search["call_id"], "tools": found}
    with server.saying(xml_call("lists.note", text="milk")):
        (call,) = server.respond([*ASK, search, output], tools=tools, **QUICK).output
    assert (call.namespace, call.name) == ("lists", "note")
    assert xml_call("tool_search", text="notes") in server.prompt


def test_a_reply_that_is_only_a_call_that_was_cut_off_has_an_empty_message(server):
    with server.saying(xml_call("note", text="milk")):
        reply = server.respond(ASK, tools=TOOLS, max_output_tokens=9, **QUICK)
    assert ([item.type for item in reply.output], reply.output_text) == (["message"], "")
    assert reply.status == "incomplete"
