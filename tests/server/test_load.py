"""Many requests, long prompts, and clients that leave."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from support.agent import count_tokens, text_of_length, turns
from support.drafters import Scripted
from support.gate import wait_for_tasks, wait_until
from support.llms import engine_of, load, set_clock
from support.serving import ASK, CHAT, MESSAGES, TEXT, serving
from support.tiny import HYBRID

each_family = pytest.mark.parametrize("family", ["llama", HYBRID])


def scored(reply):
    return [(entry.id, entry.logprob) for entry in reply.choices[0].logprobs.content]


def solo(llm, messages, **options):
    reply = llm.generate(messages, logprobs=0, **options)
    return [(entry.token, entry.logprob) for entry in reply.logprobs]


@each_family
def test_sixteen_staggered_requests_equal_their_solo_runs(agent, family):
    def request(n):
        messages = turns(("system", text_of_length(100)), ("user", text_of_length(1 + 9 * n, n)))
        options = {"max_tokens": 200 + n, "seed": n, "ignore_eos": True}
        options |= [
            {"temperature": 0},
            {"temperature": 1},
            {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
        ][n % 3]
        options |= {"frequency_penalty": 0.7} if n % 4 == 0 else {}
        return messages, options

    def run(n):
        messages, options = request(n)
        drafting = [{}, {"rows": 3}, {"speculate": False}, {"rows": 2}][n % 4]
        ask = server.chat_streamed if n % 3 == 1 else server.chat
        if n == 5:
            return server.chat(messages, stream=True, extra_body=options | {"max_tokens": 8000})
        return ask(messages, logprobs=True, extra_body=options | drafting)

    llm = set_clock(load(agent(family), "context"))
    engine_of(llm).set_cache_capacity(1 << 30)
    with ThreadPoolExecutor(16) as pool, serving(llm) as server:
        futures = []
        for n in range(16):
            server.gate.hold_after(3)
            futures.append(pool.submit(run, n))
            wait_for_tasks(llm, n + 1)
            server.gate.wait()
        server.gate.hold_after(4)
        server.gate.wait()
        assert server.gate.widest == 16
        futures[5].result().close()
        server.wait_for_requests(15)
        server.gate.open()
        replies = {n: future.result() for n, future in enumerate(futures) if n != 5}
        assert server.gate.steps < 300

    cold = load(agent(family), cache_mb=0)
    for n, reply in replies.items():
        messages, options = request(n)
        assert scored(reply) == solo(cold, messages, **options), n
        assert n == 0 or reply.usage.prompt_tokens_details.cached_tokens >= 100
    assert sum(reply.usage.speculation["accepted"] for reply in replies.values()) > 0


@each_family
def test_later_turns_compute_only_what_is_new_after_4000_tokens(agent, family):
    system, asked, new = text_of_length(4000), text_of_length(24, 1), text_of_length(50, 2)
    first = turns(("system", system), ("user", asked))
    cold = load(agent(family), cache_mb=0)
    with serving(load(agent(family), "context")) as server:

        def computed(messages):
            reply = server.chat(messages, logprobs=True, max_tokens=12, seed=0)
            seen.append((messages, scored(reply)))
            return reply.usage.prompt_tokens - reply.usage.prompt_tokens_details.cached_tokens

        with server.saying(f"{text_of_length(90, 3)}\n</think>\n\n{text_of_length(70, 4)}"):
            answer = server.chat(first).choices[0].message.model_dump(exclude_none=True)
        assert count_tokens(answer["reasoning_content"]) == 90
        seen, second = [], [*first, answer, *turns(("user", new))]
        assert computed(second) <= 70 + 50 + 64
        assert computed(second) <= 64  # regenerated
        assert computed([*second[:-1], *turns(("user", new[::-1]))]) <= 50 + 64  # edited
        assert computed(turns(("system", system), ("user", new))) <= 50 + 64  # a new chat
    for messages, tokens in seen:
        assert tokens == solo(cold, messages, max_tokens=12, seed=0)


@each_family
@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
def test_a_disconnect_stops_the_prompt_and_a_retry_goes_on_from_there(agent, family, stream):
    messages = turns(("user", text_of_length(1500)))
    with serving(load(agent(family), "context")) as server:
        server.gate.hold_after(5)
        connection = server.send(CHAT, {"messages": messages, "stream": stream})
        server.gate.wait()
        connection.close()
        server.wait_for_requests(0)
        blocks = server.gate.kv_blocks_in_use
        server.gate.open()
        wait_until(lambda: server.service.health()["cache_bytes"] > 0)
        assert server.gate.steps <= 6
        retry = server.chat(messages, logprobs=True, max_tokens=8, seed=0)
    assert 64 * (blocks - 1) < retry.usage.prompt_tokens_details.cached_tokens < 1500
    assert scored(retry) == solo(load(agent(family), cache_mb=0), messages, max_tokens=8, seed=0)


def test_a_disconnect_stops_a_reply_within_a_round(server):
    server.gate.hold_after(20)
    stream = server.chat(ASK, stream=True, extra_body={"ignore_eos": True})
    server.gate.wait()
    stream.close()
    server.wait_for_requests(0)
    steps = server.gate.steps
    server.gate.open()
    server.chat(ASK, max_tokens=1)
    assert server.gate.steps <= steps + 2  # the one under way, and the next request's


def test_a_full_queue_is_refused_without_waiting_for_the_engine(agent):
    with serving(load(agent()), max_requests=16) as server:
        server.gate.hold_after(0)
        waiting = [server.send(CHAT, {"messages": ASK, "max_tokens": 2}) for _ in range(16)]
        server.wait_for_requests(16)
        with pytest.raises(openai.RateLimitError) as caught:
            server.chat(ASK)
        assert caught.value.response.headers["retry-after"] == "1"
        with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
            server.message(ASK)
        assert server.ask("/health", method="GET").json["requests"] == 16
        server.gate.open()
        assert {connection.getresponse().status for connection in waiting} == {200}
        server.wait_for_requests(0)
        assert server.chat(ASK, max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
def test_a_stream_that_waits_sends_real_events(server, monkeypatch, path):
    monkeypatch.setattr("kapitsa._http.app.KEEP_ALIVE_SECONDS", 0.01)
    server.gate.hold_after(0)
    response = server.send(path, {"messages": ASK, "max_tokens": 1, "stream": True}).getresponse()
    lines = (line for line in response if line.startswith(b"data: "))
    events = [json.loads(next(lines)[6:]) for _ in range(4)]
    server.gate.open()
    for event in events[1:]:
        assert event == {"type": "ping"} or event["choices"][0]["delta"] == {}
    assert list(lines)[-1].strip() in (b"data: [DONE]", b'data: {"type":"message_stop"}')


def test_a_reply_that_fails_tells_its_client_and_the_next_works(agent, monkeypatch):
    drafter = Scripted()
    with serving(load(agent(), drafter), {"rows": 2}) as server:
        monkeypatch.setattr(drafter, "propose", lambda context, path: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="division by zero"):
            server.chat(ASK)
        with pytest.raises(openai.APIError, match="division by zero"):
            server.chat_streamed(ASK)
        with pytest.raises(anthropic.APIStatusError, match="division by zero"):
            server.message_streamed(ASK)
        monkeypatch.undo()
        assert server.chat(ASK, max_tokens=3).usage.completion_tokens == 3


def test_200_different_prompts_stay_under_a_small_cap(agent):
    with serving(load(agent(HYBRID), "context", cache_mb=1)) as server:
        sizes = []
        for n in range(200):
            body = {"prompt": [2 + n] * (20 + n % 90), "max_tokens": 2}
            assert server.ask(TEXT, body).status == 200
            sizes.append(server.service.health()["cache_bytes"])
        assert 2**19 < max(sizes) <= 2**20
        assert server.gate.kv_blocks_in_use == 0
