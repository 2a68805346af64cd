"""A turn with a tool, in the shapes that real agents send. `make test-clients` runs the agents."""

import json

import pytest

from support.agent import xml_call
from support.serving import MESSAGES, RESPONSES

PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
READ = {"type": "function", "name": "read", "description": "Reads.", "parameters": PATH}
CODEX = {
    "instructions": "Be brief.",
    "tools": [READ | {"strict": False}, {"type": "web_search", "external_web_access": False}],
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "reasoning": {"summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "a",
    "client_metadata": {"turn": "1"},
}
LIBRARIES = {"tools": [READ | {"strict": True}], "include": [], "tool_choice": "auto"}


def reading(prompt):
    return "hm\n</think>\n\n" + (
        "Milk." if "<result>milk" in prompt else xml_call("read", path="a")
    )


@pytest.mark.parametrize("fields", [CODEX, LIBRARIES], ids=["codex", "libraries"])
def test_a_turn_through_responses(server, fields):
    items = [
        {"type": "message", "role": role, "content": [{"type": "input_text", "text": "Read a."}]}
        for role in ("developer", "user", "user")
    ]
    with server.saying(reading):
        events = server.events(RESPONSES, fields | {"input": items})
        items += [event["item"] for event in events if event["type"].endswith("item.done")]
        assert json.loads(items[-1]["arguments"]) == {"path": "a"}
        items += [
            {"type": "function_call_output", "call_id": items[-1]["call_id"], "output": "milk"}
        ]
        last = server.ask(RESPONSES, fields | {"input": items}).json
    assert last["output"][-1]["content"][0]["text"] == "Milk."
    first = events[-1]["response"]["usage"]
    assert last["usage"]["input_tokens_details"]["cached_tokens"] >= first["input_tokens"]


def test_a_turn_as_claude_code_sends_it(server):
    def body(number):
        system = [f"x-anthropic-billing-header: cch={number};", "Be brief."]
        return {
            "system": [{"type": "text", "text": text, "cache_control": {}} for text in system],
            "messages": messages,
            "tools": [{"name": "read", "input_schema": PATH | {"$schema": "https://example.org"}}],
            "max_tokens": 32000,
            "metadata": {"user_id": "a"},
            "thinking": {"type": "adaptive", "display": "omitted"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        }

    messages = [{"role": "user", "content": "Read a."}, {"role": "system", "content": "Go."}]
    with server.saying(reading):
        first = server.ask(MESSAGES + "?beta=true", body(1)).json
        use = first["content"][-1]
        assert (first["stop_reason"], use["input"]) == ("tool_use", {"path": "a"})
        result = {"type": "tool_result", "tool_use_id": use["id"], "content": "milk"}
        messages += [{"role": "assistant", "content": first["content"]}]
        messages += [{"role": "user", "content": [result]}]
        last = server.ask(MESSAGES + "?beta=true", body(2)).json
    assert last["content"][-1]["text"] == "Milk."
    counts = ("input_tokens", "cache_read_input_tokens", "output_tokens")
    assert last["usage"]["cache_read_input_tokens"] >= sum(map(first["usage"].get, counts)) - 1
