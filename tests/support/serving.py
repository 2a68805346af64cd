"""A real server on loopback, in a thread, with the official clients."""

import http.client
import json
import threading
from contextlib import contextmanager
from functools import partial

import anthropic
import openai
import openai.lib.streaming.chat

from kapitsa import _core
from kapitsa._http.access import Access
from kapitsa._http.runner import Server, listen, url_of
from kapitsa._protocol.models import Listing, Models
from kapitsa._protocol.service import Service
from support.gate import PATIENCE, gated, wait_until
from support.tiny import END_TOKEN

CHAT, TEXT, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
RESPONSES, EMBED, RERANK = "/v1/responses", "/v1/embeddings", "/v1/rerank"
ASK = [{"role": "user", "content": "hi"}]
GOOD = {"messages": ASK, "max_tokens": 1}


class _Dictation:
    """Gives the reply's own constraint each token, and ends the reply at one that it forbids."""

    def __init__(self, tokens, inner):
        self.tokens, self.inner = tokens, inner

    def mask(self):
        own = self.inner and self.inner.mask()
        if own is not None and not int.from_bytes(own, "little") >> self.tokens[0] & 1:
            self.tokens = [END_TOKEN]
        return (1 << self.tokens[0]).to_bytes(64, "little")

    def advance(self, token):
        del self.tokens[0]
        if self.inner:
            self.inner.advance(token)


class Clients:
    def __init__(self, service, listener, key):
        self.service, self.port, self.url = service, listener.getsockname()[1], url_of(listener)
        self._settings = {"api_key": key or "unused", "max_retries": 0, "timeout": PATIENCE}
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1",
            http_client=openai.DefaultHttpxClient(trust_env=False),
            **self._settings,
        )
        self.anthropic = anthropic.Anthropic(
            base_url=self.url,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
            **self._settings,
        )

    def chat(self, messages, model="any", **fields):
        return self.openai.chat.completions.create(model=model, messages=messages, **fields)

    def chat_streamed(self, messages, **fields):
        """The same, as the client puts it together from the chunks."""
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in self.chat(messages, stream=True, **fields):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    def message(self, messages, max_tokens=1000, **fields):
        create = self.anthropic.messages.create
        return create(model="any", messages=messages, max_tokens=max_tokens, **fields)

    def message_streamed(self, messages, max_tokens=1000, **fields):
        start = self.anthropic.messages.stream
        with start(model="any", messages=messages, max_tokens=max_tokens, **fields) as stream:
            return stream.get_final_message()

    def respond(self, given, **fields):
        return self.openai.responses.create(model="any", input=given, **fields)

    def respond_streamed(self, given, **fields):
        """The last event's response, after the client has put the events together."""
        with self.openai.responses.stream(model="any", input=given, **fields) as stream:
            return list(stream)[-1].response

    def events(self, path, body):
        """The data of a stream's events."""
        connection = self.send(path, body | {"stream": True})
        lines = connection.getresponse().read().splitlines()
        connection.close()
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]

    def send(self, path, body=None, method="POST", **headers):
        """For what the clients would not send. Returns the connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method, path, data, {"Content-Type": "application/json"} | named)
        return connection

    def ask(self, path, body=None, method="POST", **headers):
        """The response, with its body as `json`."""
        connection = self.send(path, body, method, **headers)
        response = connection.getresponse()
        data = response.read()
        connection.close()
        response.json = json.loads(data) if data.startswith(b"{") else None
        return response

    def wait_for_requests(self, count):
        wait_until(lambda: self.service.health()["requests"] == count)


class Serving(Clients):
    """Of one language model, which the test can steer."""

    def __init__(self, llm, *server):
        super().__init__(*server)
        self.llm, self.gate = llm, gated(llm)
        self.prompts = []
        self._script = None
        make_job = llm._runtime.preparer.job

        def dictated_job(*arguments):
            job = make_job(*arguments)
            self.prompts.append(job.request.prompt)
            if self._script is not None:
                text = self._script(self.prompt) if callable(self._script) else self._script
                dictation = _Dictation([*llm.tokenize(text), END_TOKEN], job.constraint)
                job.request.constraint = _core.python_constraint(dictation)
            return job

        llm._runtime.preparer.job = dictated_job

    @contextmanager
    def saying(self, text):
        """Makes the random model write this, through the engine, a token at a time. It may be
        a function of the prompt."""
        self._script = text
        try:
            yield
        finally:
            self._script = None

    @property
    def prompt(self):
        """The text of the latest."""
        return self.llm.detokenize(self.prompts[-1])


@contextmanager
def serving_models(models, max_requests=64, strict=False, clients=Clients, **access):
    with listen("127.0.0.1", 0) as listener:
        service = Service(models, max_requests, strict)
        server = Server(service, Access(**access))
        thread = threading.Thread(target=server.run, args=([listener],))
        handle = clients(service, listener, access.get("api_key"))
        handle.uvicorn = server
        thread.start()
        try:
            yield handle
        finally:
            handle.openai.close()
            handle.anthropic.close()
            server.should_exit = True
            thread.join()


@contextmanager
def serving(llm, defaults=None, **settings):
    models = Models.of("tiny", llm._runtime, defaults or {})
    with serving_models(models, clients=partial(Serving, llm), **settings) as handle:
        try:
            yield handle
        finally:
            handle.gate.open()


def started(loaders, **settings):
    """Models, from a function for each name."""
    models = Models([Listing(*item) for item in loaders.items()], {}, **settings)
    models.start()
    return models


def assert_refused(server, response, path, status, cause):
    """In the shape of the path's API, and without harm to the next request."""
    error = response.json["error"]
    assert (response.status, cause in error["message"]) == (status, True), error
    if path.startswith(MESSAGES):
        assert (response.json["type"], error.keys()) == ("error", {"type", "message"})
    else:
        assert error.keys() == {"message", "type", "param", "code"}
    assert server.ask(CHAT, GOOD).status == 200
