"""One request, sent through each of Kapitsa's interfaces, and timed beside the engine's steps."""

import json
import os
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

from harness.processes import our_server, run, started
from harness.results import ROOT
from harness.setting import Setting
from harness.sides import KAPITSA_SIDE
from kapitsa._base.home import model_file

Options = dict[str, Any]  # those of `generate`, and "stream"
Times = tuple[float, float]  # seconds: the caller's wait, and the engine's share of it

ROUTES = {
    "Chat": "/v1/chat/completions",
    "Completions": "/v1/completions",
    "Responses": "/v1/responses",
    "Messages": "/v1/messages",
}
BATCH_ROWS = 4


@dataclass
class Client:
    """`send` gives None for a request that its interface has no way to make."""

    send: Callable[[str, Options], Times | None]
    start_s: float = 0  # from the start of its process until the model is loaded


class _Clock:
    """The reading side of engine_clock.py."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "clock"
        self._file.write_bytes(bytes(16))
        self.launch = ("-P", Path(__file__).with_name("engine_clock.py"), self._file)

    def read(self) -> tuple[float, ...]:
        return struct.unpack("dd", self._file.read_bytes())

    def time(self, action: Callable[..., object], *arguments: object) -> Times:
        before, start = self.read()[1], time.monotonic()
        action(*arguments)
        return time.monotonic() - start, self.read()[1] - before


def _flags(options: Options) -> list[str]:
    named = {f"--{name.replace('_', '-')}": value for name, value in options.items()}
    return [
        flag
        if value is True
        else f"{flag}={json.dumps(value) if isinstance(value, dict) else value}"
        for flag, value in named.items()
    ]


def _body(api: str, text: str, options: Options) -> Options | None:
    body, messages = dict(options), [{"role": "user", "content": text}]
    schema, tools, top = (body.pop(name, None) for name in ("json_schema", "tools", "logprobs"))
    form = {"type": "json_schema", "name": "answer", "schema": schema}
    wrapped = schema and {
        "type": "json_schema",
        "json_schema": {"name": "answer", "schema": schema},
    }
    if api == "Completions":
        return (
            None if tools else body | {"prompt": text, "logprobs": top, "response_format": wrapped}
        )
    if api == "Chat":
        body |= {"messages": messages, "response_format": wrapped, "top_logprobs": top}
        tools = tools and [{"type": "function", "function": tool} for tool in tools]
        return body | {"tools": tools, "logprobs": bool(top)}
    if api == "Responses":
        body |= {"input": text, "text": schema and {"format": form}, "top_logprobs": top}
        return body | {"tools": tools and [{"type": "function", **tool} for tool in tools]}
    tools = tools and [{"name": t["name"], "input_schema": t["parameters"]} for t in tools]
    body |= {"messages": messages, "output_config": schema and {"format": form}, "tools": tools}
    return None if top else body


def _python(stack: ExitStack, setting: Setting, model: str, clock: _Clock) -> Client:
    start = time.monotonic()
    loading = json.dumps({"model": model, **setting.loading(model), "quantize": "q8"})
    child = stack.enter_context(started(sys.executable, *clock.launch, KAPITSA_SIDE, loading))
    child.call("memory")

    def send(text: str, options: Options) -> Times:
        verb = "stream" if (options := dict(options)).pop("stream", False) else "reply"
        return clock.time(child.call, verb, [{"role": "user", "content": text}], options)

    return Client(send, clock.read()[0] - start)


def _http(stack: ExitStack, api: str, model: str, flags: list[str], clock: _Clock) -> Client:
    start = time.monotonic()
    server = stack.enter_context(our_server(model, *flags, launch=clock.launch))
    server.call("/health")

    def send(text: str, options: Options) -> Times | None:
        body = _body(api, text, options)
        return None if body is None else clock.time(server.request, ROUTES[api], body)

    return Client(send, time.monotonic() - start)


def _command(name: str, model: str, flags: list[str], clock: _Clock, folder: Path) -> Client:
    """A process for each request, which is timed from when the model is loaded to its exit."""
    source, out = folder / "in", folder / "out"

    def send(text: str, options: Options) -> Times | None:
        if "stream" in options or (name == "run" and "tools" in options):
            return None
        if name == "run":
            source.write_text(text)
            if "prediction" in options:
                out.write_text(options["prediction"])
                options = options | {"prediction": out}
            words = ["--file", source, *_flags(options)]
        else:
            bodies = (_body("Chat", f"{text} ({row})", options) for row in range(BATCH_ROWS))
            source.write_text("\n".join(map(json.dumps, bodies)))
            out.unlink(missing_ok=True)
            words = [source, out]
        command = (sys.executable, *clock.launch, "-m", "kapitsa", name, model, *flags, *words)
        start = time.monotonic()
        whole, engine = clock.time(partial(run, *command, stdin=DEVNULL))
        client.start_s = clock.read()[0] - start
        return whole - client.start_s, engine

    client = Client(send)
    return client


def _c(stack: ExitStack, setting: Setting, model: str, prediction: str, folder: Path) -> Client:
    source, program = Path(__file__).with_name("c_host.cpp"), folder / "c_host"
    flags = [f"-I{ROOT}/csrc/include", ROOT / "build/native/csrc/libkapitsa.a", "-pthread"]
    flags += ["-std=c++20", "-Wl,--wrap=_ZN7kapitsa6Engine4stepEv", "-o", program]
    run(os.environ.get("CXX", "c++"), source, *flags)
    with closing(setting.load(model, quantize="q8")) as runtime:
        words = (model_file(model, "q8"), setting.threads, runtime.builder.kv, prediction)
    start = time.monotonic()
    child = stack.enter_context(started(program, *words))
    child.ask("0 0 0 0")

    def send(text: str, options: Options) -> Times | None:
        if options.keys() & {"stream", "logprobs", "json_schema", "tools"}:
            return None
        ids = runtime.tokenizer.encode_chat([{"role": "user", "content": text}], {}).ids
        kinds = (int(name in options) for name in ("top_p", "prediction"))
        whole, engine = child.ask(
            " ".join(map(str, [options["max_tokens"], *kinds, len(ids), *ids]))
        )
        return whole, engine

    return Client(send, time.monotonic() - start)


def opened(stack: ExitStack, name: str, setting: Setting, model: str, prediction: str) -> Client:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    clock, flags = _Clock(folder), _flags(setting.loading(model) | {"quantize": "q8"})
    if name == "Python":
        return _python(stack, setting, model, clock)
    if name == "C":
        return _c(stack, setting, model, prediction, folder)
    if name in ROUTES:
        return _http(stack, name, model, flags, clock)
    return _command(name, model, flags, clock, folder)
