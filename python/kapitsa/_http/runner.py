"""The listening socket, and the server's start and end."""

import asyncio
import math
import socket
from types import FrameType

import uvicorn

from kapitsa import KapitsaError
from kapitsa._base.errors import one_line
from kapitsa._http import connections
from kapitsa._http.access import Access
from kapitsa._http.app import make_app
from kapitsa._protocol.service import Service

_CLOSING_SECONDS = 3  # for clients that do not read their last event
_BACKLOG = 2048
_TICKS_PER_SWEEP = 5  # uvicorn ticks ten times a second


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise KapitsaError(f"cannot listen on {host} port {port}: {one_line(error)}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """SIGTERM and SIGINT end the replies in progress, and `run` then returns."""

    def __init__(self, service: Service, access: Access) -> None:
        config = uvicorn.Config(
            make_app(service, access),
            interface="asgi3",
            loop="asyncio",
            ws="none",
            lifespan="off",
            http=connections.Connection,
            backlog=connections.ACCEPTED_AT_ONCE,
            log_level="error",  # it warns of each malformed request
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=math.ceil(connections.STALL_SECONDS),
            timeout_graceful_shutdown=2 * _CLOSING_SECONDS,
        )
        super().__init__(config)
        self._service = service

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)  # asyncio has one number for this and for each accept

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SWEEP == 0:
            for connection in list(self.server_state.connections):
                assert isinstance(connection, connections.Connection)
                connection.drop_if_stalled()
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.force_exit = self.should_exit
        self.should_exit = True

    async def _drop_connections_later(self) -> None:
        await asyncio.sleep(_CLOSING_SECONDS)
        self._drop_connections()

    def _drop_connections(self) -> None:
        """Their requests then end by themselves. uvicorn would cancel them, with a traceback."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.stop()
        closing = asyncio.ensure_future(self._drop_connections_later())
        await super().shutdown(sockets)
        closing.cancel()
        self._drop_connections()  # after a second signal, uvicorn has not waited for them
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_CLOSING_SECONDS)
        self._service.close()
