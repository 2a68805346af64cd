"""Several models behind one server: choosing, loading, unloading, and sharing the cores."""

import json
import platform
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import psutil
import pytest

from kapitsa import KapitsaError
from kapitsa._base.turns import Turns
from kapitsa._cli.serve import name_of
from support.gate import PATIENCE, Gate, wait_until
from support.llms import load
from support.mock_hub import REPO, MockHub
from support.serving import ASK, CHAT, EMBED, GOOD, assert_refused, serving_models, started


class Loader:
    """Of a runtime whose engine has a gate. It keeps the latest."""

    def __init__(self, folder):
        self.folder, self.loads, self.allowed = folder, 0, threading.Event()
        self.allowed.set()

    def __call__(self):
        self.loads += 1
        assert self.allowed.wait(PATIENCE)
        runtime = self.runtime = load(self.folder, "context")._runtime
        self.gate = runtime.worker.engine = Gate(runtime.worker.engine)
        self.engine = self.gate.engine
        runtime.worker.limit_memory = lambda size: setattr(self, "limit", size)
        return runtime


@pytest.fixture
def loaders(agent):
    return {name: Loader(agent("llama", "xml", seed)) for seed, name in enumerate("abc")}


@pytest.fixture
def several(loaders):
    with serving_models(started(loaders)) as server:
        yield server
        for loader in loaders.values():
            loader.gate.open()


def loaded(server):
    return "".join(model.id for model in server.openai.models.list() if model.loaded)


def ask(server, names):
    assert [server.chat(ASK, name, max_tokens=1).model for name in names] == list(names)


def leave_room_for(server, count):
    models = server.service.models
    models.most_weight_bytes = count * models.listings["a"].weight_bytes


def test_each_model_is_listed_loads_when_asked_for_and_gives_its_own_text(several, loaders):
    listed = [(m.id, m.task, m.context_length) for m in several.openai.models.list()]
    assert (listed, loaded(several)) == ([(name, "generate", 8192) for name in "abc"], "")
    replies = {n: several.chat(ASK, n, max_tokens=8, logprobs=True).choices[0] for n in "ca"}
    assert loaded(several) == "ac"
    for name, choice in replies.items():
        alone = load(loaders[name].folder).generate(ASK, max_tokens=8)
        assert [entry.id for entry in choice.logprobs.content] == alone.tokens
    assert replies["a"].logprobs != replies["c"].logprobs
    assert several.ask(CHAT, GOOD).json["model"] == "a"
    assert several.ask("/tokenize", {"prompt": "a", "model": "b"}).json["count"] == 1
    assert loaded(several) == "abc"


def test_an_unknown_name_gets_the_list(several, loaders):
    for path in (CHAT, EMBED, "/v1/messages", "/v1/messages/count_tokens", "/detokenize"):
        response = several.ask(path, GOOD | {"model": str(loaders["a"].folder)})
        assert_refused(several, response, path, 404, "this server has a, b, c")
    with pytest.raises(openai.NotFoundError, match="a, b, c"):
        several.openai.models.retrieve("d")


def test_a_lone_model_takes_any_name_for_its_own_task(server):
    assert server.chat(ASK, "gpt", max_tokens=1).model == "tiny"
    assert_refused(server, server.ask(EMBED, {"input": "a"}), EMBED, 400, "no embedding model")


def test_the_least_recently_used_gives_way(several, loaders):
    leave_room_for(several, 2)
    ask(several, "abac")
    assert loaded(several) == "ac"
    with pytest.raises(KapitsaError, match="closed"):
        loaders["b"].runtime.generate("a", {})
    shared = loaders["a"].limit
    assert 2 * shared < loaders["a"].engine.memory_limit
    leave_room_for(several, 1)
    ask(several, "b")
    assert (loaded(several), loaders["b"].limit) == ("b", loaders["b"].engine.memory_limit)


def test_a_busy_model_stays_while_another_is_idle(several, loaders, monkeypatch):
    ask(several, "a")
    loaders["a"].runtime.worker.turns = Turns()  # so that its gate holds up no other
    loaders["a"].gate.hold_after(0)
    busy = several.send(CHAT, GOOD | {"model": "a"})
    several.wait_for_requests(1)
    ask(several, "b")
    monkeypatch.setattr("kapitsa._protocol.models.free_memory", lambda: 0)
    ask(several, "c")
    assert loaded(several) == "ac"
    loaders["a"].gate.open()
    assert busy.getresponse().status == 200


def test_without_room_for_both_a_load_waits_for_replies_and_is_not_overtaken(several, loaders):
    leave_room_for(several, 1)
    ask(several, "a")
    (gate := loaders["a"].gate).hold_after(0)
    sent = []
    for count, name in enumerate("aba", 1):
        sent.append(several.send(CHAT, GOOD | {"model": name}))
        several.wait_for_requests(count)
        wait_until(lambda count=count: loaded(several) == "a" * (count == 1))
    assert (loaders["a"].loads, loaders["b"].loads) == (2, 1)
    gate.open()
    assert [json.load(each.getresponse())["model"] for each in sent] == list("aba")
    assert (loaders["a"].loads, loaders["b"].loads, loaded(several)) == (3, 2, "a")


def test_requests_share_a_load_which_holds_up_no_other_model(several, loaders):
    ask(several, "a")
    loaders["b"].allowed.clear()
    leaving, staying = (several.send(CHAT, GOOD | {"model": "b"}) for _ in range(2))
    several.wait_for_requests(2)
    leaving.close()
    several.wait_for_requests(1)
    ask(several, "a")
    loaders["b"].allowed.set()
    assert (staying.getresponse().status, loaders["b"].loads) == (200, 2)


def test_an_idle_model_is_unloaded_and_a_busy_one_is_not(several, loaders):
    ask(several, "ab")
    loaders["a"].gate.hold_after(0)
    busy = several.send(CHAT, GOOD | {"model": "a"})
    several.wait_for_requests(1)
    several.service.models.idle_seconds = 0
    wait_until(lambda: loaded(several) == "a")
    loaders["a"].gate.open()
    assert busy.getresponse().status == 200
    wait_until(lambda: loaded(several) == "")
    ask(several, "b")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators keep other memory")
def test_an_unloaded_models_memory_goes_back_to_the_system(several, loaders, monkeypatch):
    ask(several, "a")
    blocks = [b"x" * (50 << 10) for _ in range(4096)]  # 200 MiB, of which a few blocks stay in use
    in_use, close = blocks[::64], loaders["a"].runtime.close
    monkeypatch.setattr(loaders["a"].runtime, "close", lambda: (close(), blocks.clear()))
    before = psutil.Process().memory_info().rss
    several.service.models.idle_seconds = 0
    wait_until(lambda: not blocks)
    ask(several, "b")  # which loads only after that unload
    assert before - psutil.Process().memory_info().rss > 100 << 20
    del in_use


def test_a_missing_model_is_named_as_it_would_be_if_it_were_there(tmp_path):
    given = [str(tmp_path / "gone"), "~/secret/gone.gguf", "./gone/", "owner/model:Q4_0"]
    assert list(map(name_of, given)) == ["gone", "gone.gguf", "gone", "owner/model:Q4_0"]


def test_a_model_that_cannot_load_fails_only_its_own_requests(loaders, tmp_path):
    broken = Loader(tmp_path / "secret" / "gone")
    with pytest.raises(KapitsaError, match="no model at"):
        started({"x": broken, "y": broken})
    with serving_models(started({"x": broken, "a": loaders["a"]})) as server:
        response = server.ask(CHAT, GOOD | {"model": "x"})
        assert_refused(server, response, CHAT, 500, "x cannot be loaded: there is no model at gone")
        broken.folder = loaders["b"].folder
        ask(server, "xa")


def test_a_request_downloads_nothing(loaders, tmp_path, monkeypatch):
    hub = MockHub()
    hub.publish(loaders["b"].folder)
    hub.serve_this_process(monkeypatch, tmp_path / "hub")
    try:
        with serving_models(started({"a": loaders["a"], "b": Loader(REPO)})) as server:
            asked = hub.requests
            leave_room_for(server, 1)
            ask(server, "ba")
            (tmp_path / "hub").rename(tmp_path / "moved")
            response = server.ask(CHAT, GOOD | {"model": "b"})
            assert_refused(server, response, CHAT, 500, "downloads only as it starts")
            assert hub.requests == asked > 0
    finally:
        hub.stop()


def test_models_take_turns_at_the_cores(several, loaders, monkeypatch):
    def step(name, inner):
        assert alone.acquire(blocking=False), "two engines step at once"
        if not order:  # until the other has a step to take too
            wait_until(lambda: turns._tickets == first + 2)
        order.append(name)
        inner()
        alone.release()

    monkeypatch.setattr("kapitsa._engine.worker._TURN_SECONDS", 0)
    ask(several, "ab")
    alone, order, turns = threading.Lock(), [], several.service.models._turns
    first = turns._tickets
    for name in "ab":
        loaders[name].gate.step = partial(step, name, loaders[name].gate.step)
    long = {"max_tokens": 50, "extra_body": {"ignore_eos": True, "speculate": False}}
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda name: several.chat(ASK, name, **long), "ab"))
    assert [reply.usage.completion_tokens for reply in replies] == [50, 50]
    assert set(order[:2]) == {"a", "b"}
