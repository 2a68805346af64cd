"""Tool calls, in both of Qwen's forms and through both APIs."""

import json
import threading

import pytest

from kapitsa._chat.grammar.matcher import Grammar
from support.agent import agent_tokenizer, turns
from support.llms import load
from support.serving import serving

ASK = turns(("user", "Save it."))
KINDS = {"day": "string", "code": "string", "agent": "string", "count": "integer", "env": "object"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in KINDS.items()}}
ARGUMENTS = {
    "day": "2026-01-02",
    "code": 'if [ -n "$A" ]; then\n  echo "</parameter> and </tool_call>" é\nfi\n',
    "agent": "007",
    "count": 7,
    "env": {"A": [1, None]},
}
SWITCH = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}, "room": {"$ref": "#/$defs/room"}},
    "required": ["on", "room"],
    "additionalProperties": False,
    "$defs": {"room": {"enum": ["hall", "attic"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "save", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "switch", "parameters": SWITCH}},
]
THEIR_TOOLS = [{"name": "save", "input_schema": SCHEMA}, {"name": "switch", "input_schema": SWITCH}]


@pytest.fixture(scope="module", params=["xml", "json"])
def server(request, agent):
    with serving(load(agent("llama", request.param), "context")) as running:
        running.form = request.param
        yield running


def written(form, name, arguments):
    if form == "json":
        body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    else:
        values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
        parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
        body = f"<function={name}>\n{parameters}</function>"
    return f"<tool_call>\n{body}\n</tool_call>"


def two_calls(form):
    return f"On it.\n\n{written(form, 'save', ARGUMENTS)}\n{written(form, 'save', {})}"


def calls_of(reply):
    calls = reply.choices[0].message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


@pytest.mark.parametrize("way", ["chat", "chat_streamed"])
def test_calls_reach_an_openai_client_intact(server, way):
    with server.saying("hm\n</think>\n\n" + two_calls(server.form)):
        reply = getattr(server, way)(ASK, tools=TOOLS)
    (choice,) = reply.choices
    assert calls_of(reply) == [("save", ARGUMENTS), ("save", {})]
    assert (choice.message.content, choice.finish_reason) == ("On it.", "tool_calls")
    assert len({call.id for call in choice.message.tool_calls}) == 2


@pytest.mark.parametrize("way", ["message", "message_streamed"])
def test_calls_reach_an_anthropic_client_intact(server, way):
    with server.saying(two_calls(server.form)):
        reply = getattr(server, way)(ASK, tools=THEIR_TOOLS)
    text, *uses = reply.content
    assert [(use.name, use.input) for use in uses] == [("save", ARGUMENTS), ("save", {})]
    assert (text.text, reply.stop_reason) == ("On it.", "tool_use")


def test_a_call_sent_back_with_its_result_continues_the_cache(server):
    said = "hm\n</think>\n\n" + written(server.form, "save", ARGUMENTS)
    with server.saying(said):
        first = server.chat(ASK, tools=TOOLS)
    message = first.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "saved"}
    second = server.chat([*ASK, message, result], tools=TOOLS, max_tokens=1)
    assert f"{said}<|im_end|>\n<|im_start|>user\n<result>saved" in agent_tokenizer().decode(
        server.prompts[-1]
    )
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


def test_a_demanded_call_fits_its_schema_whatever_the_model_would_say(server):
    named = {"type": "function", "function": {"name": "switch"}}
    common = {"reasoning_effort": "none", "temperature": 1, "parallel_tool_calls": False}
    replies = [
        server.chat(ASK, tools=TOOLS, tool_choice=named, seed=1, **common),
        server.chat(ASK, tools=TOOLS[1:], tool_choice="required", seed=2, **common),
    ]
    (use,) = server.message(
        ASK, tools=THEIR_TOOLS, tool_choice={"type": "tool", "name": "switch"}
    ).content
    for ((name, arguments),) in [*map(calls_of, replies), [(use.name, use.input)]]:
        assert name == "switch"
        assert arguments in [{"on": o, "room": r} for o in (True, False) for r in ("hall", "attic")]


def test_tool_choice_none_hides_the_tools_and_one_call_can_be_the_limit(server):
    server.chat(ASK, tools=TOOLS, tool_choice="none", max_tokens=1)
    assert server.prompts[-1] == server.llm.tokenize(ASK)
    with server.saying(two_calls(server.form)):
        reply = server.chat(ASK, tools=TOOLS, parallel_tool_calls=False, reasoning_effort="none")
    assert calls_of(reply) == [("save", ARGUMENTS)]


def test_a_template_without_tools_gets_the_generic_form(tiny):
    with serving(load(tiny)) as server:
        with server.saying(written("json", "save", {"count": 7})):
            first = server.chat(ASK, tools=TOOLS[:1])
        assert calls_of(first) == [("save", {"count": 7})]
        message = first.choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "saved"}
        second = server.chat([*ASK, message, result], tools=TOOLS[:1], max_tokens=1)
        prompt = server.llm.detokenize(server.prompts[-1])
    assert f"<tools>\n{json.dumps(TOOLS[0])}\n</tools>" in prompt
    assert "user\nThe tool returned: saved\n" in prompt
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


def test_the_engine_does_not_wait_for_a_loose_tools_grammar(server, monkeypatch):
    def noted(grammar, lark):
        threads.append(threading.current_thread().name)
        compile_(grammar, lark)

    threads, compile_ = [], Grammar.compile
    monkeypatch.setattr(Grammar, "compile", noted)
    tools = [{"type": "function", "function": {"name": "loose", "parameters": {"type": "object"}}}]
    with server.saying(written(server.form, "loose", {})):
        reply = server.chat(ASK, tools=tools, reasoning_effort="none")
    assert reply.choices[0].message.tool_calls[0].function.name == "loose"
    assert [name.startswith("kapitsa-server") for name in threads] == [True]
