"""The routes, and a request's way from its bytes to its reply."""

import asyncio
import json
import time
from collections.abc import Awaitable, Iterator
from datetime import UTC, datetime
from functools import partial

from fastapi import Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from kapitsa import KapitsaError
from kapitsa._base.errors import PromptTooLongError, one_line
from kapitsa._engine.requests import Job
from kapitsa._server import anthropic_api, bodies, openai_api
from kapitsa._server.access import Access
from kapitsa._server.exchange import End, Event, Exchange, Json
from kapitsa._server.fields import ApiError, parse_body, shown
from kapitsa._server.service import Run, Service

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

    def __init__(self, service: Service, uploads: bodies.Uploads, api: type[Exchange]) -> None:
        super().__init__()
        self._uploads = uploads
        self._service = service
        self._api = api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await self._uploads.read(Request(scope, receive))
        with self._service.admitted():
            await _while_connected(self._answer(body, scope, receive, send), receive)

    def _prepare(self, body: bytes) -> tuple[Exchange, Job]:
        exchange = self._api(self._service.served, parse_body(body))
        return exchange, self._service.preparer.prepare(exchange.request)

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, job = await self._service.in_thread(scope["path"], partial(self._prepare, body))
        with self._service.running(job, exchange.request.tools) as run:
            if exchange.request.stream:
                return await _stream(exchange, run, len(job.request.prompt), send)
            events: list[Event] = []
            while not (events and isinstance(end := events[-1], End)):
                events += await run.next_events(KEEP_ALIVE_SECONDS)
        reply = await self._service.in_thread(
            f"replies to {scope['path']}",
            lambda: "".join(bodies.encode(exchange.whole(events[:-1], end))).encode(),
        )
        return await Response(reply, media_type="application/json")(scope, receive, send)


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
    uploads = bodies.Uploads()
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
        return _Generated(service, uploads, openai_api.Chat)

    @app.post("/v1/completions")
    async def text() -> Response:
        return _Generated(service, uploads, openai_api.Text)

    @app.post("/v1/messages")
    async def messages() -> Response:
        return _Generated(service, uploads, anthropic_api.Messages)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        def counts(body: bytes) -> Iterator[int]:
            exchange = anthropic_api.Messages(service.served, parse_body(body))
            try:
                yield len(service.preparer.encode(exchange.request).ids)
            except PromptTooLongError as error:
                yield from error.counts

        slices, tokens = counts(await uploads.read(request)), 0
        with service.admitted():  # slice by slice, so that a huge prompt takes turns with others
            while (
                count := await service.in_thread("counts", partial(next, slices, None))
            ) is not None:
                tokens += count
        return _json({"input_tokens": tokens})

    return app
