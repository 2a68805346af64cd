"""GGUF files, translated to the config and tensor names of the checkpoints they were made from."""

from functools import partial
from pathlib import Path

from tokenizers import Tokenizer

from kapitsa._base import checks
from kapitsa._formats.config import Config
from kapitsa._formats.gguf import vocabulary
from kapitsa._formats.gguf.container import read_container
from kapitsa._formats.gguf.pre_tokenizers import COMMON
from kapitsa._formats.weights import Weights
from kapitsa._models.checkpoint import Checkpoint
from kapitsa._models.family import Gguf
from kapitsa._models.gguf.config import own_metadata, translate_config
from kapitsa._models.gguf.tensors import gguf_names, translate_tensors
from kapitsa._models.placement import place_tensors
from kapitsa._models.registry import all_families, gguf_family


def read_gguf(path: Path) -> Checkpoint:
    metadata, stored = read_container(path)
    architecture = checks.text("general.architecture", metadata.get("general.architecture"))
    family, gguf = gguf_family(architecture)
    own = own_metadata(metadata, gguf)
    spec = family.spec(translate_config(own, stored, gguf))
    renamed = translate_tensors(stored, spec, gguf, blocks=own.size("block_count"))
    tensors = place_tensors(spec, Weights(renamed, path, "its metadata", partial(gguf_names, gguf)))
    tokenizer = read_tokenizer(metadata, gguf)
    settings = vocabulary.read_settings(metadata, tokenizer, gguf.end_tokens)
    return Checkpoint(spec, tensors, tokenizer, settings)


def read_tokenizer(metadata: Config, gguf: Gguf) -> Tokenizer | None:
    """A model may borrow any family's pre-tokenizer, but its own family's has precedence."""
    mappings = [*(family.gguf for family in all_families() if family.gguf), gguf]
    known = {name: rule for each in mappings for name, rule in each.pre_tokenizers.items()}
    return vocabulary.read_tokenizer(metadata, COMMON | known)
