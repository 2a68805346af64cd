"""Answer OpenAI's and Anthropic's APIs over HTTP."""

import argparse
import importlib.util
import os
import sys
import threading
from pathlib import Path

from kapitsa import KapitsaError
from kapitsa._base import checks
from kapitsa._base.home import expand
from kapitsa._base.terminal import say
from kapitsa._cli import flags

_EXIT_SECONDS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    add = parser.add_argument_group("the server").add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1, for this machine only")
    add("--port", type=int, default=8000, metavar="N", help="default: 8000; 0 takes a free one")
    add("--api-key", metavar="KEY", help="that requests must bring; default: $KAPITSA_API_KEY")
    add("--no-api-key", action="store_true", help="serve other machines without a key")
    add("--allow-origin", action="append", metavar="URL", help="a web page's, or *; may repeat")
    add("--max-requests", type=int, default=64, metavar="N", help="running or waiting; default: 64")
    add("--name", help="what replies call the model")
    add("--strict", action="store_true", help="refuse unknown fields instead of ignoring them")
    flags.add_sampling_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise KapitsaError(
            "the server needs FastAPI, uvicorn and prometheus_client: install kapitsa[serve]"
        )
    from kapitsa._http.access import Access, is_loopback
    from kapitsa._http.log import logging_requests
    from kapitsa._http.runner import Server, listen, url_of
    from kapitsa._protocol.service import Service

    port = checks.integer("--port", arguments.port, range(2**16))
    max_requests = checks.integer("--max-requests", arguments.max_requests, range(1, 4097))
    key = os.environ.get("KAPITSA_API_KEY") if arguments.api_key is None else arguments.api_key
    if key is not None and not (key and key.isascii() and key == key.strip()):
        raise KapitsaError("the API key must be ASCII, not empty, and without spaces at its ends")
    if key is not None and arguments.no_api_key:
        raise KapitsaError("--no-api-key contradicts --api-key and KAPITSA_API_KEY: drop one")
    origins = tuple(origin.rstrip("/") for origin in arguments.allow_origin or ())

    with listen(arguments.host, port) as listener:  # first, so that a port in use fails at once
        access = Access(key, origins, is_loopback(listener.getsockname()[0]))
        if key is None and not access.loopback and not arguments.no_api_key:
            raise KapitsaError(
                f"anyone who can reach {url_of(listener)} could use the model: set --api-key or "
                "KAPITSA_API_KEY, or allow that with --no-api-key"
            )
        name = arguments.name or name_of(arguments.model)
        runtime, defaults = flags.load(arguments), flags.options(arguments)
        service = Service(runtime, name, defaults, max_requests, arguments.strict)
        server = Server(service, access)
        say(f"kapitsa: serving {name} at {url_of(listener)}", file=sys.stderr)
        with logging_requests():
            server.run([listener])
    last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [0])  # Python waits for a stuck thread
    last_resort.daemon = True
    last_resort.start()
    return 0


def name_of(model: str) -> str:
    """Clients are not told where a file lies."""
    path = expand(model)
    return Path(os.path.normpath(path.absolute())).name if os.path.lexists(path) else model
