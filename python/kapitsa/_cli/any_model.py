"""For the commands that take an embedding model or a reranker as well as a language model."""

import argparse

from kapitsa._base import checks
from kapitsa._cli import flags
from kapitsa._embedding.encoder import Encoder
from kapitsa._embedding.source import POOLINGS, EncoderSource, find_encoder
from kapitsa._engine.load import THREADS
from kapitsa._engine.runtime import Runtime
from kapitsa._loading.remote import waiting_once


def add_pooling_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pooling", choices=POOLINGS, help="for an embedding model whose files state none"
    )


class Loader:
    """It may load its model many times. An encoder is looked up once, so its vectors stay alike."""

    def __init__(self, arguments: argparse.Namespace, model: str) -> None:
        self._arguments = argparse.Namespace(**vars(arguments) | {"model": model})
        if arguments.threads is not None:
            checks.integer("threads", arguments.threads, THREADS)
        self._encoder: EncoderSource | None = None

    def encoder(self) -> EncoderSource | None:
        name = checks.location("model", self._arguments.model)
        self._encoder = self._encoder or find_encoder(name, self._arguments.pooling)
        return self._encoder

    @waiting_once()
    def load(self, needs_grammars: bool = False) -> Runtime | Encoder:
        if (source := self.encoder()) is None:
            return flags.load(self._arguments, needs_grammars)
        return Encoder(source, self._arguments.threads)
