"""Answer OpenAI's and Anthropic's APIs over HTTP."""

import argparse
import gc
import importlib.util
import itertools
import os
import sys
import threading
from pathlib import Path

from kapitsa import KapitsaError
from kapitsa._base import checks
from kapitsa._base.home import expand
from kapitsa._base.terminal import say
from kapitsa._cli import flags
from kapitsa._cli.any_model import Loader, add_pooling_flag
from kapitsa._loading.source import hub_name

_EXIT_SECONDS = 3
_NEEDED = ("fastapi", "uvicorn", "prometheus_client", "psutil")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    parser.add_argument(
        "more", nargs="*", metavar="MODEL", help="further ones, also for embedding or reranking"
    )
    add_pooling_flag(parser)
    add = parser.add_argument_group("the server").add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1, for this machine only")
    add("--port", type=int, default=8000, metavar="N", help="default: 8000; 0 takes a free one")
    add("--api-key", metavar="KEY", help="that requests must bring; default: $KAPITSA_API_KEY")
    add("--no-api-key", action="store_true", help="serve other machines without a key")
    add("--allow-origin", action="append", metavar="URL", help="a web page's, or *; may repeat")
    add("--max-requests", type=int, default=64, metavar="N", help="running or waiting; default: 64")
    add("--name", action="append", help="what clients call the model; may repeat, in their order")
    add("--idle-unload", type=float, metavar="SECONDS", help="free a model unused for this long")
    add("--strict", action="store_true", help="refuse unknown fields instead of ignoring them")
    flags.add_sampling_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    if not all(map(importlib.util.find_spec, _NEEDED)):
        raise KapitsaError(f"the server needs {', '.join(_NEEDED)}: install kapitsa[serve]")
    from kapitsa._http.access import Access, is_loopback
    from kapitsa._http.log import logging_requests
    from kapitsa._http.runner import Server, listen, url_of
    from kapitsa._protocol.models import Listing, Models
    from kapitsa._protocol.service import Service

    # A search of the modules' objects for garbage would stop all replies for tens of milliseconds.
    # This comes before the models, which must be freed when they are unloaded.
    gc.freeze()
    port = checks.integer("--port", arguments.port, range(2**16))
    max_requests = checks.integer("--max-requests", arguments.max_requests, range(1, 4097))
    key = os.environ.get("KAPITSA_API_KEY") if arguments.api_key is None else arguments.api_key
    if key is not None and not (key and key.isascii() and key == key.strip()):
        raise KapitsaError("the API key must be ASCII, not empty, and without spaces at its ends")
    if key is not None and arguments.no_api_key:
        raise KapitsaError("--no-api-key contradicts --api-key and KAPITSA_API_KEY: drop one")
    origins = tuple(origin.rstrip("/") for origin in arguments.allow_origin or ())
    if arguments.idle_unload is not None and not arguments.idle_unload >= 0:
        raise checks.wrong_type("--idle-unload", "0 or more seconds", arguments.idle_unload)
    named = _named(arguments)

    with listen(arguments.host, port) as listener:  # first, so that a port in use fails at once
        access = Access(key, origins, is_loopback(listener.getsockname()[0]))
        if key is None and not access.loopback and not arguments.no_api_key:
            raise KapitsaError(
                f"anyone who can reach {url_of(listener)} could use the model: set --api-key or "
                "KAPITSA_API_KEY, or allow that with --no-api-key"
            )
        loaders = {name: Loader(arguments, model) for name, model in named.items()}
        if arguments.adapter or arguments.chat_template:
            _check_single(arguments, sum(not each.encoder() for each in loaders.values()))
        listings = [Listing(name, loader.load) for name, loader in loaders.items()]
        models = Models(
            listings, flags.options(arguments), arguments.idle_unload, arguments.threads
        )
        models.start()
        server = Server(Service(models, max_requests, arguments.strict), access)
        say(f"kapitsa: serving {', '.join(named)} at {url_of(listener)}", file=sys.stderr)
        with logging_requests():
            server.run([listener])
    last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [0])  # Python waits for a stuck thread
    last_resort.daemon = True
    last_resort.start()
    return 0


def _named(arguments: argparse.Namespace) -> dict[str, str]:
    """Each model, by what clients call it."""
    models, given = [arguments.model, *arguments.more], arguments.name or []
    if len(given) > len(models):
        raise KapitsaError(f"--name is given {len(given)} times, for {len(models)} models")
    named: dict[str, str] = {}
    for model, own in itertools.zip_longest(models, given):
        if (name := own or name_of(model)) in named:
            raise KapitsaError(f"two models would be called {name}: give each a --name")
        named[name] = model
    return named


def _check_single(arguments: argparse.Namespace, language_models: int) -> None:
    for name in ("adapter", "chat_template"):
        if language_models > 1 and getattr(arguments, name) not in (None, "none"):
            raise KapitsaError(
                f"--{name.replace('_', '-')} is for one language model, and there are "
                f"{language_models}: put it into that model's folder, or use `kapitsa convert`"
            )


def name_of(model: str) -> str:
    """Clients are not told where a file lies."""
    return model if hub_name(model) else Path(os.path.normpath(expand(model).absolute())).name
