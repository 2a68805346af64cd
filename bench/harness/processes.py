"""Other processes on this machine: programs that answer lines, and servers."""

import http.client
import json
import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any


def run(*command: object, **options: Any) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, **options)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stderr.decode(errors='replace')[-2000:]}")
    return str(done.stdout.decode(errors="replace"))


@dataclass(frozen=True)
class Child:
    process: subprocess.Popen[str]

    def ask(self, line: str) -> Any:
        """The next line of output that is a JSON list. Others may be reports of progress."""
        print(line, file=self.process.stdin, flush=True)
        for answer in self.process.stdout or ():
            with suppress(ValueError):
                if isinstance(value := json.loads(answer), list):
                    return value
        raise ConnectionError(f"this has stopped: {self.process.args!r}")

    def call(self, *arguments: object) -> Any:
        return self.ask(json.dumps(arguments))

    def resident_bytes(self) -> int:
        return 1024 * int(run("ps", "-o", "rss=", "-p", self.process.pid))


@contextmanager
def started(*command: object, **options: Any) -> Iterator[Child]:
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE} | options
    with subprocess.Popen(list(map(str, command)), text=True, **pipes) as process:
        try:
            yield Child(process)
        finally:
            process.kill()  # when asked politely, llama-server first finishes its prompt


@dataclass(frozen=True)
class Server:
    port: int
    child: Child

    def request(self, route: str, body: object = None) -> bytes:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, route, data, {"Content-Type": "application/json"})
            answer = (response := connection.getresponse()).read()
        if response.status != 200:
            raise ConnectionError(f"{route} answered {response.status}: {answer[:500]!r}")
        return answer

    def call(self, route: str, body: object = None) -> Any:
        return json.loads(self.request(route, body))


@contextmanager
def our_server(model: object, *flags: object, launch: Sequence[object] = ()) -> Iterator[Server]:
    command = (sys.executable, *launch, "-m", "kapitsa", "serve", model, "--port", 0, *flags)
    with started(*command, stderr=subprocess.PIPE) as child:
        log = child.process.stderr or ()
        for line in log:
            if address := re.search(r"serving .* at http://127.0.0.1:(\d+)", line):
                (reader := threading.Thread(target=list, args=[log])).start()  # or it would fill
                try:
                    yield Server(int(address[1]), child)
                finally:
                    child.process.kill()
                    reader.join()  # before its pipe is closed
                return
            print(line, end="", file=sys.stderr)
        sys.exit("kapitsa serve did not start")
