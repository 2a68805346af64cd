"""The routes, and a request's way from its bytes to its reply."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from functools import partial

from fastapi import Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from kapitsa import KapitsaError
from kapitsa._http.access import Access, Uploads
from kapitsa._http.monitor import Monitor, Record
from kapitsa._http.page import chat_page
from kapitsa._protocol import tokens as token_routes
from kapitsa._protocol.endpoint import Event, Served
from kapitsa._protocol.fields import ApiError, Fields, Json, shown
from kapitsa._protocol.models import Listing
from kapitsa._protocol.service import APIS, ENCODER_APIS, Run, Service, as_api_error, error_body

KEEP_ALIVE_SECONDS = 5.0

_WITHOUT_KEY = ("/", "/health")  # the page holds nothing of the server's, and asks for the key
_CONVERSIONS = {"/tokenize": token_routes.tokenize, "/detokenize": token_routes.detokenize}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def _json(body: Json, status: int = 200) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(status)
    return Response(json.dumps(body), status, headers, "application/json")


def _base_url(request: Request) -> str:
    """As the client reached it."""
    return f"http://{request.headers.get('host', 'localhost')[:300]}"


async def _error_response(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        message = f"there is no route {shown(f'{request.method} {path}')}"
        if path.startswith("/api/"):
            message += (
                ": Kapitsa does not speak Ollama's API. Choose an OpenAI-compatible provider in "
                f"your client, with the base URL {_base_url(request)}/v1"
            )
        error = ApiError(message, error.status_code)
    error = as_api_error(error)
    api = "/v1/messages" if "anthropic-version" in request.headers else path
    return _json(error_body(api, error), error.status)


async def _while_connected(work: Awaitable[None], receive: Receive) -> None:
    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(disconnect())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        watching.cancel()
        await asyncio.wait([working, watching])
    if not working.cancelled():
        working.result()


class _Generated(Response):
    """Does all of its work while it is sent, so that the work cannot outlive the connection."""

    def __init__(self, service: Service, uploads: Uploads) -> None:
        super().__init__()
        self._uploads = uploads
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await self._uploads.read(Request(scope, receive))
        with self._service.admitted():
            await _while_connected(self._answer(body, scope, receive, send), receive)

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        service, path = self._service, scope["path"]
        if path in ENCODER_APIS:
            reply = await service.answer(path, body)
        else:
            record: Record = scope["record"]
            async with service.prepared(path, body) as run:
                record.usage = run.usage
                if run.endpoint.stream:
                    async with service.running(run):
                        return await _stream(service, run, record, send)
                reply = await service.whole(run)
        return await Response(reply, media_type="application/json")(scope, receive, send)


async def _stream(service: Service, run: Run, record: Record, send: Send) -> None:
    def worded(choice: int, events: list[Event]) -> str:
        return "".join(endpoint.stream_event(choice, event, run.usage) for event in events)

    endpoint = run.endpoint
    # Their events may hold the logprobs of a whole prompt or message.
    heavy = endpoint.request.logprobs is not None and (endpoint.echo or endpoint.repeats)
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    text, more, due = endpoint.begin(record.usage), True, time.monotonic() + KEEP_ALIVE_SECONDS
    while True:
        if text:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
            due = time.monotonic() + KEEP_ALIVE_SECONDS
        if not more:
            return
        try:
            choice, events = await run.next_events(due - time.monotonic())
        except ApiError as error:
            text, more, record.failure = endpoint.fail(error), False, error.status
            continue
        more = run.unfinished > 0
        work = partial(worded, choice, events)
        text = await service.in_thread("events", work) if heavy else work()
        if not text and time.monotonic() >= due:  # in a long prompt, a queue or a tool call
            text = endpoint.keep_alive()


def make_app(service: Service, access: Access) -> ASGIApp:
    async def check_access(request: Request) -> None:
        access.check(request.headers, needs_key=request.scope["path"] not in _WITHOUT_KEY)

    app = FastAPI(openapi_url=None, redirect_slashes=False, dependencies=[Depends(check_access)])
    for kind in (ApiError, KapitsaError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    if access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
        )
    uploads, monitor = Uploads(), Monitor(service)
    started, page = datetime.now(UTC).replace(microsecond=0), chat_page()

    def described(listing: Listing) -> Json:
        name, context = listing.name, listing.context
        model: Json = {"id": name, "task": listing.task, "context_length": context}
        model |= {"object": "model", "created": int(started.timestamp()), "owned_by": "kapitsa"}
        model |= {"type": "model", "created_at": started.isoformat(), "display_name": name}
        most = context and context - (listing.task == "generate")
        model |= {"lifecycle": "active", "max_input_tokens": most, "max_tokens": most}
        return model | {"max_model_len": context, "loaded": listing in service.models.loaded()}

    @app.get("/")
    async def chat() -> Response:
        return Response(page.html, headers=page.headers, media_type="text/html")

    @app.get("/health")
    async def health() -> Response:
        report = service.health()
        return _json(report, 200 if report["status"] == "ok" else 503)

    @app.get("/tokenizer_info")
    async def tokenizer_info(model: str | None = None) -> Response:
        """lm-eval uses /tokenize only on a server that has this route of vLLM's."""
        async with service.language_model(model) as served:
            settings = served.runtime.settings
        return _json(settings.special_tokens | {"chat_template": settings.chat_template})

    @app.get("/metrics")
    async def metrics() -> Response:
        text, kind = monitor.metrics()
        return Response(text, media_type=kind)

    @app.get("/v1/models")
    async def models() -> Response:
        data = list(map(described, service.models.listings.values()))
        ends = {"has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}
        return _json({"object": "list", "data": data, **ends})

    @app.get("/v1/models/{asked:path}")
    async def one_model(asked: str) -> Response:
        return _json(described(service.models.named(asked)))

    async def generate() -> Response:
        return _Generated(service, uploads)

    @asynccontextmanager
    async def reading(request: Request) -> AsyncIterator[tuple[Served, Fields]]:
        body = await uploads.read(request)
        with service.admitted():
            fields = await service.parse("counts", body)
            async with service.language_model(fields.get("model", str)) as served:
                yield served, fields

    async def count(request: Request) -> Response:
        path, tokens = request.scope["path"], 0
        async with reading(request) as (served, fields):
            # Slice by slice, so that a huge prompt takes turns with others.
            one_more = partial(next, token_routes.counts(served, path, fields), None)
            while (counted := await service.in_thread("counts", one_more)) is not None:
                tokens += counted
        kind = {"object": "response.input_tokens"} if path.startswith("/v1/responses") else {}
        return _json({**kind, "input_tokens": tokens})

    async def convert(request: Request) -> Response:
        work = _CONVERSIONS[request.scope["path"]]
        async with reading(request) as (served, fields):
            return await service.in_thread("counts", lambda: _json(work(served, fields)))

    for paths, handler in (
        (APIS | ENCODER_APIS, generate),
        (token_routes.COUNTED, count),
        (_CONVERSIONS, convert),
    ):
        for path in paths:
            app.post(path)(handler)

    async def with_preflight(scope: Scope, receive: Receive, send: Send) -> None:
        """A browser's preflight reaches no route, so its origin is checked here."""
        request = Request(scope)
        try:
            if scope["method"] == "OPTIONS":
                access.check_origin(request.headers)
        except ApiError as error:
            return await (await _error_response(request, error))(scope, receive, send)
        return await app(scope, receive, send)

    return monitor.watching(with_preflight)
