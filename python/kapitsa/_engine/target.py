"""The model that decides, loaded on a backend."""

import os
from dataclasses import dataclass, replace
from functools import cached_property

from kapitsa import _core
from kapitsa._base.home import digest, expand
from kapitsa._chat.reply.constraint import ModelGrammars
from kapitsa._engine.device import BackendFor
from kapitsa._formats.settings import Settings
from kapitsa._loading.loader import open_model
from kapitsa._loading.native import read_tokenizer
from kapitsa._loading.source import NO_ADAPTER, hub_name


@dataclass(frozen=True)
class Target:
    name: str  # the same from any working directory
    has_adapter: bool
    builder: _core.EngineBuilder
    file: _core.NativeFile
    settings: Settings
    sizes: dict[str, int]  # the lines of its spec
    grammars: ModelGrammars  # and with them the tokenizer

    @cached_property
    def weights_digest(self) -> str:
        """The same on every machine, unlike the fingerprint in the settings and unlike the bytes
        that a compressor makes of the tokenizer."""
        packed = self.file.read("tokenizer") if self.file.has("tokenizer") else b""
        unpacked = packed[-4:].hex()  # zlib ends with the text's checksum
        return digest(self.file.checksums() | {"settings": 0, "tokenizer": unpacked})


def _full_name(name: str) -> str:
    """Links stay, since one may lead to a file that is named by its hash."""
    path = expand(name)
    if os.path.exists(path):  # noqa: PTH110
        return os.path.abspath(path)  # noqa: PTH100
    return str(hub_name(name) or name)


def load_target(
    name: str,
    quantize: str,
    backend: _core.Backend | BackendFor,
    adapter: str | None = None,
    template: str | None = None,  # in place of its own
    needs_grammars: bool = False,
) -> Target:
    def build(file: _core.NativeFile, settings: Settings) -> Target:
        if template is not None:
            settings = replace(settings, chat_template=template)
        # Before the weights, so that the processes of templates and grammars start meanwhile.
        grammars = ModelGrammars(read_tokenizer(file, settings), settings.end_tokens)
        chosen = backend(file) if callable(backend) else backend
        if needs_grammars and file.has("tokenizer"):  # after the devices have been timed
            grammars.start_early()
        builder = _core.EngineBuilder(file, chosen, _core.usable_memory("/"))
        lines = (line.split("=") for line in file.read("spec").decode().splitlines())
        return Target(
            _full_name(name),
            adapter not in (None, NO_ADAPTER),
            builder,
            file,
            settings,
            {k: int(v) for k, v in lines},
            grammars,
        )

    return open_model(name, quantize, build, adapter=adapter)
