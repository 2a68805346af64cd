"""Anthropic's route, through Anthropic's client."""

import json

import pytest

from support.agent import agent_tokenizer, text_of_length, turns, xml_call
from support.llms import load
from support.serving import serving

ASK = turns(("user", "Why is the text the same?"))
each_way = pytest.mark.parametrize("way", ["message", "message_streamed"])


@each_way
def test_a_reply_is_the_librarys_and_does_not_think_unasked(server, cold, way):
    sampling = {"temperature": 0.8, "top_k": 9, "seed": 1, "ignore_eos": True}
    expected = cold.generate(ASK, max_tokens=30, enable_thinking=False, **sampling)
    server.message(ASK, 1)
    reply = getattr(server, way)(ASK, 30, extra_body=sampling)
    assert [(block.type, block.text) for block in reply.content] == [("text", expected.text)]
    assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", 30)
    assert reply.usage.input_tokens == 1
    assert reply.usage.cache_read_input_tokens == expected.stats.prompt_tokens - 1
    counted = server.anthropic.messages.count_tokens(model="any", messages=ASK)
    assert counted.input_tokens == expected.stats.prompt_tokens


@each_way
@pytest.mark.parametrize(
    ("stops", "ending"), [(["!"], ("stop_sequence", "!")), (["?"], ("end_turn", None))]
)
def test_thinking_is_a_block_of_its_own(server, way, stops, ending):
    with server.saying("let me see\n</think>\n\nyes!"):
        reply = getattr(server, way)(ASK, thinking={"type": "adaptive"}, stop_sequences=stops)
    thought, answer = reply.content
    assert (thought.thinking, answer.text) == ("let me see", "yes" if ending[1] else "yes!")
    assert (reply.stop_reason, reply.stop_sequence) == ending


def test_thinking_ends_at_its_budget_and_the_schema_starts(server, cold):
    wanted = {"format": {"type": "json_schema", "schema": {"enum": ["north", "south"]}}}
    thinking = {"type": "enabled", "budget_tokens": 12}
    thought, answer = server.message(ASK, thinking=thinking, output_config=wanted).content
    assert thought.thinking == cold.generate(ASK, max_tokens=12).reasoning
    assert json.loads(answer.text) in ("north", "south")


def test_what_agents_send_reaches_the_template(server):
    cached = {"cache_control": {"type": "ephemeral"}}
    system = ["x-anthropic-billing-header: cch=123;", "A", "B"]
    use = {"type": "tool_use", "id": "t1", "name": "f", "input": {"n": 1}}
    result = {"type": "tool_result", "tool_use_id": "t1", "is_error": True}
    server.message(
        turns(
            ("user", [{"type": "text", "text": "C", **cached}]),
            ("assistant", [{"type": "thinking", "thinking": "D", "signature": ""}, use]),
            ("user", [result | {"content": [{"type": "text", "text": "E"}]}]),
        ),
        1,
        system=[{"type": "text", "text": text, **cached} for text in system],
        metadata={"user_id": "me"},
        extra_query={"beta": "true"},
        extra_body={"context_management": {"edits": []}, "output_config": {"effort": "high"}},
    )
    assert agent_tokenizer().decode(server.prompts[-1]) == (
        "<|im_start|>system\nA\n\nB<|im_end|>\n<|im_start|>user\nC<|im_end|>\n"
        "<|im_start|>assistant\n<think>\nD\n</think>\n\n<tool_call>\n<function=f>\n"
        "<parameter=n>\n1\n</parameter>\n</function>\n</tool_call><|im_end|>\n"
        "<|im_start|>user\n<result>Error: E<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


def test_a_last_message_of_the_assistant_is_continued(server, cold):
    reply = server.message([*ASK, *turns(("assistant", "Because"))], 8)
    asked = agent_tokenizer().decode(cold.tokenize(ASK, enable_thinking=False))
    assert server.prompts[-1] == cold.tokenize(asked + "Because")
    assert reply.content[0].text == cold.generate(server.prompts[-1], max_tokens=8).text


@each_way
def test_no_tokens_only_warms_the_cache(server, way):
    asked = turns(("user", text_of_length(90, len(way))))
    reply = getattr(server, way)(asked, 0)
    assert (reply.content, reply.stop_reason, reply.usage.output_tokens) == ([], "max_tokens", 0)
    assert server.message(asked, 1).usage.input_tokens == 1


@each_way
def test_reasoning_that_is_not_displayed_comes_back_in_its_signature(server, way):
    fields = {"thinking": {"type": "adaptive", "display": "omitted"}}
    fields["tools"] = [{"name": "f", "input_schema": {}}]
    with server.saying(said := f"naïve plan\n</think>\n\n{xml_call('f')}"):
        thought, use = getattr(server, way)(ASK, **fields).content
    assert thought.thinking == ""
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "ok"}
    server.message([*ASK, *turns(("assistant", [thought, use]), ("user", [result]))], 1, **fields)
    assert f"<think>\n{said}" in server.prompt


def test_between_tools_is_thinking_turned_off(server, cold):
    server.message(ASK, 1, thinking={"type": "between_tools"})
    assert server.prompts[-1] == cold.tokenize(ASK, enable_thinking=False)


def test_the_end_of_the_context_has_a_reason_of_its_own(agent):
    with serving(load(agent(), max_context=64), {"ignore_eos": True}) as server:
        reply = server.message(ASK, 64)
        assert reply.stop_reason == "model_context_window_exceeded"
        assert server.message(ASK, reply.usage.output_tokens).stop_reason == "max_tokens"
