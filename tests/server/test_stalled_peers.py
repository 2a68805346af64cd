"""A peer that neither sends nor reads loses its place and its socket."""

import contextlib
import json
import logging
import select
import socket

import pytest

from kapitsa._http import runner
from support.gate import PATIENCE, wait_until
from support.llms import load
from support.serving import ASK, CHAT, GOOD, serving

HEAD = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n".encode()
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture
def hasty(agent, monkeypatch):
    monkeypatch.setattr("kapitsa._http.runner._TICKS_PER_SWEEP", 1)
    with serving(load(agent())) as server:
        monkeypatch.setattr(runner, "STALL_SECONDS", 0.2)
        yield server


def connect(server, data=b""):
    peer = socket.socket()
    peer.settimeout(PATIENCE)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    peer.connect(("127.0.0.1", server.port))
    peer.sendall(data)
    return peer


def read_to_the_end(peer):
    with peer, contextlib.suppress(ConnectionResetError):
        while peer.recv(1 << 16):
            pass


def test_a_peer_that_stops_sending_is_dropped_without_a_word(hasty, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("uvicorn"), "propagate", True)
    starts = [b"", HEAD, HEAD + b"Content-Length: 9\r\n\r\n{", HEALTH, HEALTH + HEAD, b"\0\r\n\r\n"]
    for peer in [connect(hasty, start) for start in starts]:
        read_to_the_end(peer)
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_a_trickle_of_headers_does_not_keep_a_connection(hasty):
    with connect(hasty, HEAD + b"A: ") as peer, contextlib.suppress(ConnectionError):
        for _ in range(1000):
            if select.select([peer], [], [], 0.02)[0]:
                return
            peer.sendall(b"a")
        pytest.fail("it is still open")


def test_a_stream_that_is_not_read_loses_its_place(hasty):
    options = {"max_tokens": 1500, "ignore_eos": True, "stream": True, "logprobs": True}
    body = json.dumps({"messages": ASK, "top_logprobs": 100} | options).encode()
    hasty.gate.hold_after(200)
    with connect(hasty, HEAD + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)):
        hasty.wait_for_requests(1)
        hasty.wait_for_requests(0)
        wait_until(lambda: not hasty.uvicorn.server_state.connections)


def test_the_time_that_the_server_needs_does_not_count(hasty):
    hasty.gate.hold_after(0)
    patient = hasty.send(CHAT, GOOD)
    hasty.wait_for_requests(1)
    read_to_the_end(connect(hasty))
    hasty.gate.open()
    assert patient.getresponse().status == 200
    patient.close()


def test_idle_peers_make_room_for_others(agent, monkeypatch):
    monkeypatch.setattr(runner, "MOST_CONNECTIONS", 4)
    with serving(load(agent())) as server, contextlib.ExitStack() as peers:
        for _ in range(40):
            peers.enter_context(connect(server))
        assert server.ask(CHAT, GOOD).status == 200
        assert len(server.uvicorn.server_state.connections) <= 4
