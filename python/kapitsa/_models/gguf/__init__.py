"""GGUF files, translated to the config and tensor names of the checkpoints they were made from."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from kapitsa._base import checks
from kapitsa._formats.config import Config
from kapitsa._formats.conventions import Conventions
from kapitsa._formats.gguf import vocabulary
from kapitsa._formats.gguf.container import read_container
from kapitsa._formats.gguf.metadata import OwnMetadata, check_general, in_usual_form
from kapitsa._formats.gguf.pre_tokenizers import COMMON
from kapitsa._formats.gguf.rotations import read_rotations
from kapitsa._formats.tensors import Tensor
from kapitsa._formats.weights import Weights
from kapitsa._models.checkpoint import Checkpoint
from kapitsa._models.family import Gguf
from kapitsa._models.gguf import drafters
from kapitsa._models.gguf.config import translate_config
from kapitsa._models.gguf.tensors import gguf_names, translate_tensors
from kapitsa._models.gguf.value_heads import regrouped
from kapitsa._models.ngram_table import take_tables
from kapitsa._models.placement import place_tensors
from kapitsa._models.registry import all_families, gguf_family
from kapitsa._models.spec import Spec

IGNORED_KEYS_ENTRY = "ignored_keys"


def check_gguf(metadata: Config, stored: dict[str, Tensor]) -> None:
    """Refuses what cannot be loaded, from its header alone."""
    metadata, stored, _ = read_rotations(metadata, stored)
    metadata, stored = in_usual_form(metadata, stored)
    if drafters.describe_drafter(metadata, stored) is None:
        metadata, stored, _ = drafters.without_absent_layers(metadata, stored)
        model = _describe(metadata, stored)
        read_tokenizer(model.metadata, model.gguf, model.text)


class _Description(NamedTuple):
    metadata: Config  # as the family has mended it
    gguf: Gguf
    text: Conventions
    spec: Spec
    blocks: int
    ignored_keys: list[str]


def _describe(metadata: Config, stored: dict[str, Tensor]) -> _Description:
    check_general(metadata)
    architecture = checks.text("general.architecture", metadata.get("general.architecture"))
    family, gguf = gguf_family(architecture)
    metadata = metadata.merged(gguf.mend(metadata))
    own = OwnMetadata(metadata, architecture)
    spec = family.spec(translate_config(own, stored, gguf))
    text = replace(family.text, end_tokens=(*family.text.end_tokens, *gguf.end_tokens))
    return _Description(metadata, gguf, text, spec, own.size("block_count"), own.check_unread())


def read_gguf(path: Path) -> Checkpoint:
    metadata, stored, grouped = read_rotations(*read_container(path))
    metadata, stored = in_usual_form(metadata, stored)
    if drafter := drafters.describe_drafter(metadata, stored):
        parts = drafters.read_drafter(path, drafter, stored)
        return _noting(drafter.ignored_keys, Checkpoint.of_drafter(parts))
    metadata, stored, absent_layers = drafters.without_absent_layers(metadata, stored)
    metadata, gguf, text, spec, blocks, ignored_keys = _describe(metadata, stored)
    renamed = translate_tensors(stored, spec, gguf, blocks)
    weights = Weights(renamed, path, "its metadata", partial(gguf_names, gguf))
    if absent_layers:
        parts = drafters.read_mtp_head(path, spec, weights, absent_layers)
        return _noting(ignored_keys, Checkpoint.of_drafter(parts))
    tables = take_tables(spec, weights)
    spec, tensors = regrouped(spec, place_tensors(spec, weights), grouped)
    tokenizer = read_tokenizer(metadata, gguf, text)
    settings = vocabulary.read_settings(metadata, tokenizer, text)
    return _noting(ignored_keys, Checkpoint(spec, tensors, tokenizer, settings, tables=tables))


def _noting(ignored_keys: list[str], checkpoint: Checkpoint) -> Checkpoint:
    """So that the cached conversion is refused whenever its source would be."""
    note = {IGNORED_KEYS_ENTRY: " ".join(ignored_keys).encode()} if ignored_keys else {}
    return replace(checkpoint, entries=checkpoint.entries | note)


def read_tokenizer(metadata: Config, gguf: Gguf, text: Conventions) -> Tokenizer | None:
    """A model may borrow any family's pre-tokenizer, but its own family's has precedence."""
    mappings = [*(family.gguf for family in all_families() if family.gguf), gguf]
    known = {name: rule for each in mappings for name, rule in each.pre_tokenizers.items()}
    return vocabulary.read_tokenizer(metadata, COMMON | known, text)
