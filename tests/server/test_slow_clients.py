"""One client's slow or heavy request holds up nobody else, nor the server's exit."""

import asyncio
import json
import logging
import socket
import subprocess
import sys
import threading

import pytest

from kapitsa._chat.prompt.sandbox import Sandbox
from kapitsa._http import access
from kapitsa._protocol import endpoint
from kapitsa._protocol import openai_chat as chat_api
from kapitsa._protocol.service import Run
from support.gate import PATIENCE, wait_until
from support.llms import load
from support.serving import ASK, CHAT, GOOD, TEXT, serving


def test_stalled_uploads_take_no_place_among_the_requests(agent):
    with serving(load(agent()), max_requests=2) as server:
        stalled = [server.send(CHAT, b"{", Content_Length="9") for _ in range(64)]
        assert server.ask(CHAT, GOOD).status == 200
        for connection in stalled:
            connection.close()


def test_large_uploads_are_limited_together_and_small_ones_go_on(server, monkeypatch):
    monkeypatch.setattr(access, "MOST_BYTES_IN_UPLOADS", 0)
    assert server.ask(CHAT, GOOD | {"user": "a" * access.SMALL_BODY_BYTES}).status == 429
    assert server.ask(CHAT, GOOD).status == 200


@pytest.mark.parametrize(
    ("owner", "name"), [(Sandbox, "render"), (chat_api.Chat, "whole")], ids=["template", "reply"]
)
def test_slow_work_for_one_route_leaves_the_others_free(server, monkeypatch, owner, name):
    assert server.ask(TEXT, {"prompt": "a", "max_tokens": 1}).status == 200
    work, begun, allowed = getattr(owner, name), threading.Event(), threading.Event()

    def slowly(*arguments):
        begun.set()
        assert allowed.wait(PATIENCE)
        return work(*arguments)

    monkeypatch.setattr(owner, name, slowly)
    waiting = [server.send(CHAT, GOOD) for _ in range(4)]
    assert begun.wait(PATIENCE)
    assert server.ask("/health", method="GET").status == 200
    assert server.ask(TEXT, {"prompt": "a", "max_tokens": 1}).status == 200
    allowed.set()
    assert [connection.getresponse().status for connection in waiting] == [200] * 4


def test_a_log_that_nobody_reads_holds_up_no_caller():
    script = """if True:
        from kapitsa._base.errors import notice
        from kapitsa._http.log import logging_requests
        with logging_requests():
            for _ in range(20_000):
                notice("a line" * 20, 20)
    """
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as child:
        assert child.wait(PATIENCE) == 0
        assert child.stderr.readline().startswith(b"kapitsa: a line")


def test_a_reply_is_encoded_in_small_pieces_and_equals_json():
    entries = [{"token": "é", "top": [n, None]} for n in range(100)]
    pieces = list(endpoint.encode({"choices": [{"content": iter(entries)}, []], "usage": {}}))
    assert json.loads("".join(pieces)) == {"choices": [{"content": entries}, []], "usage": {}}
    assert max(map(len, pieces)) < 50


def test_a_reader_that_has_stalled_does_not_spoil_the_exit(agent, caplog, monkeypatch):
    monkeypatch.setattr("kapitsa._http.runner._CLOSING_SECONDS", 0.5)
    monkeypatch.setattr(logging.getLogger("uvicorn"), "propagate", True)
    body = {"messages": ASK, "max_tokens": 1500, "ignore_eos": True, "stream": True}
    with serving(load(agent())) as server:
        server.gate.hold_after(1400)
        stalled = server.send(CHAT, body | {"logprobs": True, "top_logprobs": 100})
        stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        connections = server.uvicorn.server_state.connections
        wait_until(lambda: any(item.flow.write_paused for item in list(connections)))
    stalled.close()
    assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == []


def test_a_backlog_of_events_is_not_written_to_a_reader_that_has_left(server, caplog, monkeypatch):
    backlog, left, next_events = threading.Event(), threading.Event(), Run.next_events

    async def late(run, patience):
        while not left.is_set() and run._queue.qsize() < 16:
            await asyncio.sleep(0.001)
        backlog.set()
        left.wait(PATIENCE)  # blocks the loop, which therefore has not seen the reader leave
        return await next_events(run, patience)

    monkeypatch.setattr(Run, "next_events", late)
    reader = server.send(TEXT, {"prompt": "a", "n": 16, "max_tokens": 1, "stream": True})
    assert backlog.wait(PATIENCE)
    reader.close()
    left.set()
    server.wait_for_requests(0)
    assert [record.getMessage() for record in caplog.records if record.name == "asyncio"] == []
