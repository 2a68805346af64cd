"""OpenAI's routes, through OpenAI's client."""

import json

import anthropic
import openai
import pytest

from support.agent import agent_tokenizer, turns
from support.llms import load
from support.serving import serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of completions

ASK = turns(("user", "Why is the text the same?"))
SAMPLED = {"max_tokens": 40, "temperature": 0.9, "top_p": 0.9, "seed": 7, "presence_penalty": 0.5}
QUICK = {"chat_template_kwargs": {"enable_thinking": False}}
each_way = pytest.mark.parametrize("way", ["chat", "chat_streamed"])


@each_way
def test_a_reply_is_the_librarys_with_its_logprobs(server, cold, way):
    expected = cold.generate(ASK, logprobs=5, top_k=50, enable_thinking=False, **SAMPLED)
    extra = QUICK | {"top_k": 50, "rows": 4}
    reply = getattr(server, way)(ASK, logprobs=True, top_logprobs=5, extra_body=extra, **SAMPLED)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert [
        (entry.id, entry.logprob, [(top.id, top.logprob) for top in entry.top_logprobs])
        for entry in choice.logprobs.content
    ] == [(entry.token, entry.logprob, entry.top) for entry in expected.logprobs]
    spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert spelled.decode(errors="replace") == agent_tokenizer().decode(expected.tokens)
    assert (reply.model, choice.message.role) == ("tiny", "assistant")
    assert reply.usage.prompt_tokens == expected.stats.prompt_tokens
    assert reply.usage.completion_tokens == len(expected.tokens)


def test_usage_counts_cached_drafted_and_accepted_tokens(server):
    messages = turns(("user", "count: " + "12345 " * 20))
    with server.saying("12345 " * 20):
        server.chat(messages)
        options = {"stream_options": {"include_usage": True}, "extra_body": {"rows": 6}}
        *chunks, last = server.chat(messages, stream=True, **options)
    assert (last.choices, {chunk.usage for chunk in chunks}) == ([], {None})
    usage, speculation = last.usage, last.usage.speculation
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1
    assert 50 < speculation["accepted"] <= speculation["drafted"]
    assert usage.completion_tokens == 1 + speculation["rounds"] + speculation["accepted"]
    off = server.chat(messages, max_tokens=4, extra_body={"speculate": False}).usage.speculation
    assert (off["drafted"], off["off_because"]) == (0, "speculation was turned off")


@each_way
def test_reasoning_is_kept_apart_and_stops_apply(server, way):
    with server.saying("let me see\n</think>\n\nnaïve 日本語 END more"):
        (choice,) = getattr(server, way)(ASK, stop=["END", ""]).choices
    assert (choice.message.reasoning_content, choice.message.content) == (
        "let me see",
        "naïve 日本語 ",
    )
    assert choice.finish_reason == "stop"


def test_what_agents_send_reaches_the_template(server):
    parts = [{"type": "text", "text": "D"}, {"type": "text", "text": "E", "cache_control": {}}]
    messages = turns(("system", "A"), ("developer", "B"), ("user", "C"), ("system", parts))
    reply = server.chat(
        [*messages, {"role": "user", "content": "F", "name": "me"}],
        max_completion_tokens=3,
        reasoning_effort="none",
        n=1,
        logit_bias={},
        store=False,
        user="me",
        metadata={"a": "b"},
        seed=-5,
        stop=None,
        tools=[],
        parallel_tool_calls=True,
        response_format={"type": "text"},
        extra_body={"ignore_eos": True, "top_k": -1},
    )
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")
    assert agent_tokenizer().decode(server.prompts[-1]) == (
        "<|im_start|>system\nA\n\nB<|im_end|>\n<|im_start|>user\nC<|im_end|>\n"
        "<|im_start|>user\nD\nE\n\nF<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


@pytest.mark.parametrize("prompt", ["the tree", ["the tree"], [9, 8, 7], [[9, 8, 7]]])
def test_a_completion_continues_text_or_ids(server, cold, prompt):
    only = prompt if isinstance(prompt[0], int) or isinstance(prompt, str) else prompt[0]
    expected = cold.generate(only, max_tokens=16, logprobs=2, ignore_eos=True)
    fields = {"model": "any", "prompt": prompt, "logprobs": 2, "extra_body": {"ignore_eos": True}}
    (choice,) = server.openai.completions.create(**fields).choices
    assert (choice.text, choice.finish_reason) == (expected.text, "length")
    assert choice.logprobs.token_logprobs == [entry.logprob for entry in expected.logprobs]
    assert {len(top) for top in choice.logprobs.top_logprobs} == {2}
    chunks = server.openai.completions.create(stream=True, **fields)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text


def test_logprobs_of_a_completion_say_where_each_token_starts(server):
    with server.saying("the café is 🌲 the"):
        (choice,) = server.openai.completions.create(model="", prompt="a", logprobs=0).choices
    pairs = zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
    whole = [(token, at) for token, at in pairs if not token.startswith(("bytes:", "<|"))]
    assert whole[-1][1] > 10
    assert all(choice.text.startswith(token, at) for token, at in whole)


@each_way
def test_json_mode_and_schemas_hold_a_random_model(server, way):
    fields = {"type": "object", "required": ["fine"], "additionalProperties": False}
    schema = fields | {"properties": {"fine": {"type": "boolean"}}}
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": True}}
    reply = getattr(server, way)(ASK, response_format=wanted, extra_body=QUICK)
    assert json.loads(reply.choices[0].message.content) in ({"fine": True}, {"fine": False})
    wanted = {"type": "json_object"}
    reply = getattr(server, way)(ASK, response_format=wanted, max_tokens=5, extra_body=QUICK)
    assert reply.choices[0].message.content.startswith("{")


def test_the_one_model_is_listed(server):
    assert [(m.id, m.context_length) for m in server.openai.models.list()] == [("tiny", 8192)]
    assert [model.id for model in server.anthropic.models.list()] == ["tiny"]
    assert server.openai.models.retrieve("tiny").owned_by == "kapitsa"
    (listed,) = server.ask("/v1/models", method="GET").json["data"]
    openai.types.Model.model_validate(listed)
    assert anthropic.types.ModelInfo.model_validate(listed).max_input_tokens == 8191
    with pytest.raises(openai.NotFoundError):
        server.openai.models.retrieve("other")


def test_the_command_lines_options_are_defaults(agent, cold):
    defaults = {"temperature": 1.5, "seed": 3, "max_tokens": 9, "enable_thinking": False}
    with serving(load(agent(), "context"), defaults | {"rows": 4}) as server:
        assert server.chat(ASK).choices[0].message.content == cold.generate(ASK, **defaults).text
        reply = server.chat(ASK, seed=4, reasoning_effort="low", extra_body={"speculate": False})
        expected = cold.generate(ASK, **defaults | {"seed": 4, "enable_thinking": True})
        assert reply.choices[0].message.reasoning_content == expected.reasoning


def test_only_the_allowed_tools_are_offered(server):
    tools = [{"type": "function", "function": {"name": name}} for name in ("near", "far")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[1:]}}
    server.chat(ASK, tools=tools, tool_choice=choice, max_tokens=1)
    assert ("near" in server.prompt, "far" in server.prompt) == (False, True)
    with pytest.raises(openai.BadRequestError, match="'far', which is not among the tools"):
        server.chat(ASK, tools=tools[:1], tool_choice=choice)
