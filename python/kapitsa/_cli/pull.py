"""Download and convert a model and its drafters, so that they load at once and offline."""

import argparse

from kapitsa._base.terminal import say
from kapitsa._cli import flags
from kapitsa._cli.any_model import Loader, add_pooling_flag
from kapitsa._cli.list import listing
from kapitsa._loading.inventory import find
from kapitsa._loading.loader import open_model
from kapitsa._loading.remote import waiting_once
from kapitsa._loading.source import Source, native_path
from kapitsa._loading.stored import stored_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    add_pooling_flag(parser)


@waiting_once()
def main(arguments: argparse.Namespace) -> int:
    loader = Loader(arguments, arguments.model)
    if not loader.encoder() and _is_trained_drafter(arguments):  # which needs its target to load
        open_model(arguments.model, arguments.quantize, lambda *_: None, drafting=True)
    else:
        loader.load().close()
    if model := find(arguments.model):
        say(listing([model]))
    return 0


def _is_trained_drafter(arguments: argparse.Namespace) -> bool:
    name, quantize = arguments.model, arguments.quantize
    if not name or native_path(name) or stored_model(name, quantize):
        return False
    return Source(name, quantize, adapter=arguments.adapter).is_trained_drafter
