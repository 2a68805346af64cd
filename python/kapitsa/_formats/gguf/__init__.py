"""GGUF files, translated to the config and tensor names of the checkpoints they were made from."""

from pathlib import Path

from kapitsa._errors import KapitsaError
from kapitsa._formats.checkpoint import Checkpoint
from kapitsa._formats.gguf.container import read_container
from kapitsa._formats.gguf.translate import gguf_names, translate
from kapitsa._formats.gguf.vocabulary import read_settings, read_tokenizer
from kapitsa._formats.tensors import Tensor
from kapitsa._formats.weights import Weights
from kapitsa._models import map_model
from kapitsa._models.placement import place_tensors


class _GgufWeights(Weights):
    """Calls a missing tensor what the file would have called it."""

    def take(self, name: str, *shape: int) -> Tensor:
        if self.peek(name) is None and (names := gguf_names(name)):
            raise KapitsaError(f"tensor {' or '.join(names)} is missing from {self._source}")
        return super().take(name, *shape)


def read_gguf(path: Path) -> Checkpoint:
    metadata, stored = read_container(path)
    config, renamed = translate(metadata, stored)
    layout = map_model(config, "the GGUF metadata")
    tensors = place_tensors(layout, _GgufWeights(renamed, path, "its metadata"))
    tokenizer = read_tokenizer(metadata)
    settings = read_settings(metadata, tokenizer)
    return Checkpoint(layout.spec, layout.constants, tensors, tokenizer, settings)
