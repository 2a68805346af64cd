"""Servers on this machine: calling one, starting ours, and timing streams."""

import http.client
import json
import queue
import re
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

Group = Sequence[list[int]]  # prompts that run together

_SENDING_GAP = 0.02  # seconds, so that requests arrive in order


@dataclass(frozen=True)
class Server:
    port: int

    def call(self, route: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{route}", data, {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response)


@contextmanager
def our_server(model: str, *flags: object) -> Iterator[tuple[Server, int]]:
    """The server and its process id."""
    command = [sys.executable, "-m", "kapitsa", "serve", model, "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        try:
            for line in child.stderr or ():
                if address := re.search(r"serving .* at http://127.0.0.1:(\d+)", line):
                    yield Server(int(address[1])), child.pid
                    return
                print(line, end="", file=sys.stderr)
            sys.exit("kapitsa serve did not start")
        finally:
            child.terminate()


@dataclass(frozen=True)
class Client:
    """Greedy streams from one route."""

    port: int
    route: str
    fields: dict[str, Any]
    tokens_in: Callable[[Any], int]  # an event

    def decode(self, group: Group, tokens_each: int) -> tuple[int, float]:
        """From the last stream's first token, until a stream ends or there are enough tokens."""
        arrivals: queue.SimpleQueue[tuple[int, int | None, float]] = queue.SimpleQueue()
        with ExitStack() as streams:
            # A long prompt at the end would let a short reply finish before it starts.
            for index, ids in enumerate(sorted(group, key=len, reverse=True)):
                streams.enter_context(self._stream(ids, partial(_stamp, arrivals, index)))
                time.sleep(_SENDING_GAP)
            waiting, total, start, now = set(range(len(group))), 0, 0.0, 0.0
            while total < tokens_each * len(group):
                index, count, moment = arrivals.get()
                if count is None:
                    break
                now = moment
                if waiting:
                    waiting.discard(index)
                    start = now
                else:
                    total += count
        return total, now - start

    @contextmanager
    def _stream(self, ids: list[int], report: Callable[[int | None], None]) -> Iterator[None]:
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        body = self.fields | {"prompt": ids, "stream": True, "temperature": 0}
        connection.request(
            "POST", self.route, json.dumps(body), {"Content-Type": "application/json"}
        )
        line_to_server = connection.sock

        def read() -> None:
            with suppress(OSError, http.client.HTTPException, ValueError):
                response = connection.getresponse()
                if response.status != 200:
                    print(response.read().decode(), file=sys.stderr)
                for line in response:
                    if line.startswith(b"data: {") and (n := self.tokens_in(json.loads(line[6:]))):
                        report(n)
            report(None)

        reader = threading.Thread(target=read)
        reader.start()
        try:
            yield
        finally:
            with suppress(OSError):
                line_to_server.shutdown(socket.SHUT_RDWR)
            reader.join()
            connection.close()


def _stamp(
    arrivals: "queue.SimpleQueue[tuple[int, int | None, float]]", index: int, count: int | None
) -> None:
    arrivals.put((index, count, time.perf_counter()))
