"""The routes, and a request's way from its bytes to its reply."""

import asyncio
import json
import time
from collections.abc import Awaitable
from datetime import UTC, datetime
from functools import partial

from fastapi import Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from kapitsa import KapitsaError
from kapitsa._base.errors import one_line
from kapitsa._engine.requests import Job
from kapitsa._server import anthropic_api, openai_api
from kapitsa._server.access import Access
from kapitsa._server.exchange import End, Event, Exchange, Json
from kapitsa._server.fields import ApiError, parse_body, shown
from kapitsa._server.service import Run, Service

MOST_BODY_BYTES = 8 << 20
BODY_SECONDS = 60
KEEP_ALIVE_SECONDS = 5.0

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def _json(body: Json, status: int = 200) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(status)
    return Response(json.dumps(body), status, headers, "application/json")


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, KapitsaError):
        error = ApiError(str(error))
    elif isinstance(error, HTTPException):
        route = shown(f"{request.method} {request.scope['path']}")
        error = ApiError(f"there is no route {route}", error.status_code)
    elif not isinstance(error, ApiError):
        error = ApiError(f"the server failed: {one_line(error)}", 500)
    theirs = (
        request.scope["path"].startswith("/v1/messages") or "anthropic-version" in request.headers
    )
    body = anthropic_api.error_body(error) if theirs else openai_api.error_body(error)
    return _json(body, error.status)


async def _read_body(request: Request) -> bytes:
    if (
        request.headers.get("content-type", "").partition(";")[0].strip().lower()
        != "application/json"
    ):
        raise ApiError("the Content-Type must be application/json", 415)
    too_large = ApiError(f"the body is larger than {MOST_BODY_BYTES >> 20} MiB", 413)
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > MOST_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(f"the whole body did not come within {BODY_SECONDS} s", 408) from None
    return bytes(body)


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

    def __init__(self, service: Service, api: type[Exchange]) -> None:
        super().__init__()
        self._service = service
        self._api = api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.admitted():
            body = await _read_body(Request(scope, receive))
            await _while_connected(self._answer(body, scope, receive, send), receive)

    def _prepare(self, body: bytes) -> tuple[Exchange, Job]:
        exchange = self._api(self._service.served, parse_body(body))
        return exchange, self._service.preparer.prepare(exchange.request)

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, job = await self._service.in_thread(partial(self._prepare, body))
        with self._service.running(job, exchange.request.tools) as run:
            if exchange.request.stream:
                return await _stream(exchange, run, len(job.request.prompt), send)
            events: list[Event] = []
            while not (events and isinstance(end := events[-1], End)):
                events += await run.next_events(KEEP_ALIVE_SECONDS)
        return await _json(exchange.whole(events[:-1], end))(scope, receive, send)


async def _stream(exchange: Exchange, run: Run, prompt_tokens: int, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    text, more, due = exchange.begin(prompt_tokens), True, time.monotonic() + KEEP_ALIVE_SECONDS
    while True:
        if text:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
            due = time.monotonic() + KEEP_ALIVE_SECONDS
        if not more:
            return
        try:
            events = await run.next_events(due - time.monotonic())
        except ApiError as error:
            text, more = exchange.fail(error), False
            continue
        more = not any(isinstance(event, End) for event in events)
        text = "".join(map(exchange.tell, events))
        if not text and time.monotonic() >= due:  # in a long prompt, a queue or a tool call
            text = exchange.keep_alive()


def make_app(service: Service, access: Access) -> FastAPI:
    async def check_access(request: Request) -> None:
        access.check(request.headers, needs_key=request.scope["path"] != "/health")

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
    name, started = service.served.name, datetime.now(UTC).replace(microsecond=0)
    model = {"id": name, "context_length": service.context}
    model |= {"object": "model", "created": int(started.timestamp()), "owned_by": "kapitsa"}
    model |= {"type": "model", "created_at": started.isoformat(), "display_name": name}

    @app.get("/health")
    async def health() -> Response:
        report = service.health()
        return _json(report, 200 if report["status"] == "ok" else 503)

    @app.get("/v1/models")
    async def models() -> Response:
        page = {"has_more": False, "first_id": name, "last_id": name}
        return _json({"object": "list", "data": [model], **page})

    @app.get("/v1/models/{asked:path}")
    async def one_model(asked: str) -> Response:
        if asked != name:
            raise ApiError(f"this server has only {name}", 404, code="model_not_found")
        return _json(model)

    @app.post("/v1/chat/completions")
    async def chat() -> Response:
        return _Generated(service, openai_api.Chat)

    @app.post("/v1/completions")
    async def text() -> Response:
        return _Generated(service, openai_api.Text)

    @app.post("/v1/messages")
    async def messages() -> Response:
        return _Generated(service, anthropic_api.Messages)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        def count(body: bytes) -> int:
            exchange = anthropic_api.Messages(service.served, parse_body(body))
            return len(service.preparer.encode(exchange.request).ids)

        with service.admitted():
            tokens = await service.in_thread(partial(count, await _read_body(request)))
        return _json({"input_tokens": tokens})

    return app
