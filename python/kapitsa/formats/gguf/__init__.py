"""GGUF files, translated to the config and tensor names of the checkpoints they were made from."""

from pathlib import Path

from kapitsa.formats.checkpoint import Checkpoint
from kapitsa.formats.gguf.container import read_container
from kapitsa.formats.gguf.translate import translate
from kapitsa.formats.gguf.vocabulary import read_settings, read_tokenizer
from kapitsa.formats.weights import Weights
from kapitsa.models import map_model
from kapitsa.models.placement import place_tensors


def read_gguf(path: Path) -> Checkpoint:
    metadata, stored = read_container(path)
    config, renamed = translate(metadata, stored)
    layout = map_model(config, "the GGUF metadata")
    tensors = place_tensors(layout, Weights(renamed.items(), path, "its metadata"))
    tokenizer = read_tokenizer(metadata)
    settings = read_settings(metadata, tokenizer)
    return Checkpoint(layout.spec, layout.constants, tensors, tokenizer, settings)
