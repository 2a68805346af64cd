"""Download and convert a model and its drafters, so that they load at once and offline."""

import argparse

from kapitsa._base.terminal import say
from kapitsa._cli import flags
from kapitsa._cli.list import listing
from kapitsa._loading.inventory import find
from kapitsa._loading.loader import open_model
from kapitsa._loading.source import Source, native_path
from kapitsa._loading.stored import stored_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    if _is_trained_drafter(arguments):  # which cannot be loaded without its target
        open_model(arguments.model, arguments.quantize, lambda *_: None, drafting=True)
    else:
        flags.load(arguments).close()
    if model := find(arguments.model):
        say(listing([model]))
    return 0


def _is_trained_drafter(arguments: argparse.Namespace) -> bool:
    name, quantize = arguments.model, arguments.quantize
    if not name or native_path(name) or stored_model(name, quantize):
        return False
    return Source(name, quantize, adapter=arguments.adapter).is_trained_drafter
