"""GGUF files, translated to the config and tensor names of the checkpoints they were made from."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from kapitsa._base import checks
from kapitsa._base.errors import notice
from kapitsa._formats.config import Config
from kapitsa._formats.gguf import vocabulary
from kapitsa._formats.gguf.container import read_container
from kapitsa._formats.gguf.metadata import (
    WatchedValues,
    check_general,
    check_unread,
    in_usual_form,
)
from kapitsa._formats.gguf.pre_tokenizers import COMMON
from kapitsa._formats.tensors import Tensor
from kapitsa._formats.weights import Weights
from kapitsa._models.block.kinds import check_drafter
from kapitsa._models.checkpoint import Checkpoint
from kapitsa._models.family import Gguf
from kapitsa._models.gguf import drafters
from kapitsa._models.gguf.config import own_metadata, translate_config
from kapitsa._models.gguf.tensors import gguf_names, translate_tensors
from kapitsa._models.placement import place_tensors
from kapitsa._models.registry import all_families, gguf_family
from kapitsa._models.spec import Spec


def check_gguf(metadata: Config, stored: dict[str, Tensor]) -> None:
    """Refuses what cannot be loaded, from its header alone."""
    metadata, stored = in_usual_form(metadata, stored)
    if config := drafters.block_config(metadata, stored):
        check_drafter(config)
    else:
        metadata, stored, _ = drafters.without_absent_layers(metadata, stored)
        read_tokenizer(metadata, _describe(metadata, stored).gguf)


class _Description(NamedTuple):
    gguf: Gguf
    spec: Spec
    blocks: int
    unknown_keys: list[str]


def _describe(metadata: Config, stored: dict[str, Tensor]) -> _Description:
    check_general(metadata)
    architecture = checks.text("general.architecture", metadata.get("general.architecture"))
    family, gguf = gguf_family(architecture)
    own = own_metadata(metadata, gguf)
    own.values = watched = WatchedValues(own.values)
    spec = family.spec(translate_config(own, stored, gguf))
    unknown = check_unread(watched.unread, architecture, metadata.source)
    return _Description(gguf, spec, own.size("block_count"), unknown)


def read_gguf(path: Path) -> Checkpoint:
    metadata, stored = in_usual_form(*read_container(path))
    if config := drafters.block_config(metadata, stored):
        return Checkpoint.of_drafter(drafters.read_block_drafter(path, config, stored))
    metadata, stored, absent_layers = drafters.without_absent_layers(metadata, stored)
    gguf, spec, blocks, unknown_keys = _describe(metadata, stored)
    if unknown_keys:
        notice(f"ignoring unknown metadata in {path.name}: {', '.join(unknown_keys[:8])}")
    renamed = translate_tensors(stored, spec, gguf, blocks)
    weights = Weights(renamed, path, "its metadata", partial(gguf_names, gguf))
    if absent_layers:
        return Checkpoint.of_drafter(drafters.read_mtp_head(path, spec, weights, absent_layers))
    tensors = place_tensors(spec, weights)
    tokenizer = read_tokenizer(metadata, gguf)
    settings = vocabulary.read_settings(metadata, tokenizer, gguf.end_tokens)
    return Checkpoint(spec, tensors, tokenizer, settings)


def read_tokenizer(metadata: Config, gguf: Gguf) -> Tokenizer | None:
    """A model may borrow any family's pre-tokenizer, but its own family's has precedence."""
    mappings = [*(family.gguf for family in all_families() if family.gguf), gguf]
    known = {name: rule for each in mappings for name, rule in each.pre_tokenizers.items()}
    return vocabulary.read_tokenizer(metadata, COMMON | known)
