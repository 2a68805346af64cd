"""Several choices, the sampling fields, scoring, infill and tokens."""

import asyncio
import json

import numpy as np
import pytest
import scipy.special

from kapitsa._protocol.models import Models
from kapitsa._protocol.service import Service
from support.agent import agent_tokenizer, text_of_length, turns, xml_call
from support.distributions import SOFTMAX_ROUNDING
from support.llms import load
from support.serving import ASK, CHAT, TEXT, assert_refused, serving
from support.tiny import END, END_TOKEN, HYBRID, make_tokenizer, save_model

SAMPLED = {"temperature": 1.0, "max_tokens": 12, "ignore_eos": True}
SEED_STEP = 0x9E3779B97F4A7C15


def tokens_of(choice):
    return [entry.id for entry in choice.logprobs.content]


@pytest.mark.parametrize("way", ["chat", "chat_streamed"])
def test_each_choice_is_the_reply_of_its_own_seed(server, cold, way):
    reply = getattr(server, way)(ASK, n=3, seed=5, logprobs=True, extra_body=SAMPLED)
    seeds = [(5 + at * SEED_STEP) % 2**64 for at in range(3)]
    expected = [cold.generate(ASK, seed=seed, **SAMPLED).tokens for seed in seeds]
    assert [tokens_of(choice) for choice in reply.choices] == expected
    assert len(set(map(tuple, expected))) == 3
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        len(cold.tokenize(ASK)),
        36,
    )


@pytest.mark.parametrize("family", ["llama", HYBRID])
@pytest.mark.parametrize("length", [30, 300])
def test_choices_share_the_pass_over_their_prompt(agent, family, length):
    async def answer():
        body = {"prompt": text_of_length(length), "n": 4, **SAMPLED}
        async with service.prepared(TEXT, json.dumps(body).encode()) as run:
            await service.whole(run)
        return run.usage

    service = Service(Models.of("tiny", load(agent(family), "context")._runtime, {}), 1)
    usage = asyncio.run(answer())
    assert sorted(length - stats.cached_tokens for stats in usage.stats) == [1, 1, 1, length]


def test_each_streamed_choice_numbers_its_own_calls(server):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    with server.saying(xml_call("f", n="a") + xml_call("f", n="b")):
        reply = server.chat_streamed(ASK, n=2, tools=tools, reasoning_effort="none")
    assert [
        [json.loads(call.function.arguments)["n"] for call in choice.message.tool_calls]
        for choice in reply.choices
    ] == [["a", "b"]] * 2


def test_a_long_list_of_prompts_is_answered_in_order(server, cold):
    prompts = [[2 + at, 9] for at in range(40)]
    body = {"prompt": prompts, "n": 2, "max_tokens": 3, "ignore_eos": True}
    reply = server.ask(TEXT, body).json
    texts = [r.text for r in cold.generate_batch(prompts, max_tokens=3, ignore_eos=True)]
    expected = [text for text in texts for _ in range(2)]
    assert [(c["index"], c["text"]) for c in reply["choices"]] == list(enumerate(expected))
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (80, 240)


def test_the_sampling_fields_reach_the_engine(server):
    body = {"prompt": "a", "logit_bias": {"44": 100}, "stop_token_ids": [44], "min_tokens": 20}
    reply = server.ask(TEXT, body | {"max_tokens": 30}).json
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (
        21,
        "stop",
    )
    assert server.ask(TEXT, body).json["usage"]["completion_tokens"] == 20


def test_a_prediction_is_drafted_and_counted(server):
    with server.saying(said := "8 3 1 4 9 2 7 5 0 6"):
        prediction = {"type": "content", "content": [{"type": "text", "text": said}]}
        usage = server.chat(ASK, prediction=prediction, extra_body={"rows": 8}).usage
    assert usage.completion_tokens_details.accepted_prediction_tokens > 10


def test_a_last_message_is_continued_as_in_the_other_api(server):
    history = [*ASK, *turns(("assistant", "So far"))]
    server.message(history, 1)
    theirs = server.prompt
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    server.chat(history, max_tokens=1, extra_body=fields)
    assert server.prompt == theirs
    assert theirs.endswith("So far")


@pytest.mark.parametrize("new", [0, 3])
def test_echo_scores_each_prompt_before_its_reply(server, cold, new):
    prompts = [f"naïve 日本語{END} the tree", text_of_length(150), "a"]
    body = {"prompt": prompts, "echo": True, "logprobs": 2, "max_tokens": new, "ignore_eos": True}
    reply, chunks = server.ask(TEXT, body).json, server.events(TEXT, body)
    assert reply["usage"]["completion_tokens"] == 3 * new
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        more = cold.generate(prompt, max_tokens=new, ignore_eos=True) if new else None
        ids, scores = cold.tokenize(prompt) + (more.tokens if more else []), choice["logprobs"]
        table = scipy.special.log_softmax(cold.logits(ids).astype(np.float64), axis=1)[:-1]
        assert choice["text"] == prompt + (more.text if more else "")
        assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
        close = {"abs": SOFTMAX_ROUNDING}
        wanted = table[range(len(table)), ids[1:]]
        assert scores["token_logprobs"][1:] == pytest.approx(wanted, **close)
        best = [max(top.values()) for top in scores["top_logprobs"][1:]]
        assert best == pytest.approx(table.max(axis=1), **close)
        places = list(zip(scores["tokens"], scores["text_offset"], strict=True))[: len(ids) - new]
        assert all(prompt.startswith(t, at) for t, at in places if not t.startswith("bytes:"))

        own = [c for chunk in chunks for c in chunk["choices"] if c["index"] == choice["index"]]
        assert "".join(piece["text"] for piece in own) == choice["text"]
        for key, values in scores.items():
            assert [v for piece in own for v in (piece["logprobs"] or {key: []})[key]] == values


def test_a_prompt_that_fills_the_context_can_still_be_scored(agent):
    with serving(load(agent(), max_context=64)) as server:
        body = {"prompt": [5] * 64, "echo": True, "logprobs": 0, "max_tokens": 0}
        assert len(server.ask(TEXT, body).json["choices"][0]["logprobs"]["tokens"]) == 64
        assert_refused(server, server.ask(TEXT, body | {"prompt": [5] * 65}), TEXT, 400, "too long")


def test_text_becomes_tokens_and_text_again(server, cold):
    text = f"naïve 日本語{END} " * 2000  # beyond the context
    ids = agent_tokenizer().encode(text)
    for body in ({"prompt": text, "add_special_tokens": False}, {"content": text}):
        assert server.ask("/tokenize", body).json["tokens"] == ids
    assert server.ask("/detokenize", {"tokens": ids}).json == {"prompt": text, "content": text}
    info = server.ask("/tokenizer_info", method="GET").json
    assert (info["eos_token"], "messages" in info["chat_template"]) == (END, True)
    assert server.ask("/tokenize", {"messages": ASK}).json["tokens"] == cold.tokenize(ASK)
    assert_refused(server, server.ask("/detokenize", {"tokens": [-1]}), CHAT, 400, "token id")
    assert_refused(server, server.ask("/tokenize", {"prompt": "1" * 10**6}), CHAT, 400, "too long")


@pytest.mark.parametrize("special", [True, False])
def test_a_suffix_makes_a_prompt_for_the_middle_in_which_names_stay_text(tmp_path, special):
    names = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
    tokenizer = make_tokenizer(size=316)
    tokenizer.add_tokens(names, special_tokens=special)
    *marks, end = tokenizer.convert_tokens_to_ids(names)
    with serving(load(save_model(tmp_path, tokenizer=tokenizer))) as server:
        body = {"prompt": f"a = '{names[2]}{END}", "suffix": "'\n", "logit_bias": {end: 100}}
        (choice,) = server.ask(TEXT, body).json["choices"]
    assert server.prompt == f"{names[0]}{body['prompt']}{names[1]}'\n{names[2]}"
    assert [token for token in server.prompts[-1] if token in (*marks, END_TOKEN)] == marks
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")


def test_llama_cpps_infill_is_the_completion_with_that_suffix(tmp_path):
    tokenizer = make_tokenizer(size=317)
    tokenizer.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"])
    body = {"input_extra": [{"filename": "a", "text": "b"}], "input_prefix": "c\n", "prompt": "d"}
    body |= {"input_suffix": "e", "n_predict": 5}
    with serving(load(save_model(tmp_path, tokenizer=tokenizer))) as server:
        completion = server.ask(TEXT, {"prompt": "b\nc\nd", "suffix": "e", "max_tokens": 5}).json
        reply, events = server.ask("/infill", body).json, server.events("/infill", body)
        warming = server.ask("/infill", body | {"n_predict": 0, "input_suffix": ""}).json
    assert (
        reply["content"]
        == "".join(e["content"] for e in events)
        == completion["choices"][0]["text"]
    )
    assert (reply["tokens_predicted"], events[-1]["stop"], warming["content"]) == (5, True, "")
