"""Drafters in GGUF files of their own."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config
from kapitsa._formats.gguf.metadata import OwnMetadata
from kapitsa._formats.tensors import Tensor
from kapitsa._formats.weights import Weights
from kapitsa._models.block.backbone import block_spec
from kapitsa._models.block.config import read_config
from kapitsa._models.block.from_gguf import BLOCK_GGUF
from kapitsa._models.block.kinds import place_drafter
from kapitsa._models.block.parts import Parts
from kapitsa._models.gguf.config import translate_config
from kapitsa._models.gguf.tensors import gguf_names, translate_tensors
from kapitsa._models.placement import Placement
from kapitsa._models.spec import Spec


class BlockConfig(NamedTuple):
    config: dict[str, Any]
    ignored_keys: list[str]


def block_config(metadata: Config, stored: dict[str, Tensor]) -> BlockConfig | None:
    """If it is a block drafter. The file has its target's tokenizer, with the mask token."""
    if metadata.values.get("general.architecture") != BLOCK_GGUF.architecture:
        return None
    own = OwnMetadata(metadata, BLOCK_GGUF.architecture)
    tokens = checks.items("tokenizer.ggml.tokens", metadata.get("tokenizer.ggml.tokens"))
    config = translate_config(own, stored, BLOCK_GGUF, vocabulary=len(tokens)).values
    mask = metadata.get("tokenizer.ggml.mask_token_id")
    return BlockConfig(config | {"mask_token_id": mask}, own.check_unread())


def read_block_drafter(path: Path, config: dict[str, Any], stored: dict[str, Tensor]) -> Parts:
    spec = block_spec(read_config(config))
    renamed = translate_tensors(stored, spec, BLOCK_GGUF, blocks=len(spec.layers))
    weights = Weights(renamed, path, "its metadata", partial(gguf_names, BLOCK_GGUF))
    return place_drafter(config, weights)


def without_absent_layers(
    metadata: Config, stored: dict[str, Tensor]
) -> tuple[Config, dict[str, Tensor], int]:
    """An MTP head's file has the whole model's metadata, but none of its layers. It is read as the
    head of a model with one layer. Also returns how many the model has, or 0 for any other file."""
    prefix = f"{metadata.values.get('general.architecture')}."
    heads_key, blocks_key = f"{prefix}nextn_predict_layers", f"{prefix}block_count"
    if not metadata.values.get(heads_key) or any(name.startswith("blk.0.") for name in stored):
        return metadata, stored, 0
    heads = metadata.size(heads_key)
    layers = metadata.size(blocks_key, allowed=range(heads + 1, 2**16)) - heads
    kept = {
        name.replace(f"blk.{layers}.", "blk.1."): tensor
        for name, tensor in stored.items()
        if name.startswith(f"blk.{layers}.") or not name.startswith("blk.")
    }
    return metadata.merged({blocks_key: 2, heads_key: 1}), kept, layers


def read_mtp_head(path: Path, spec: Spec, weights: Weights, target_layers: int) -> Parts:
    if not (tensors := Placement(spec, weights).mtp_head()):
        raise KapitsaError(f"{path} has neither a model's layers nor an MTP head that Kapitsa runs")
    settings, data = {"target_layers": target_layers}, {"drafter_kind": b"mtp"}
    return Parts(Config({}), weights, spec, tensors=tensors, settings=settings, data=data)
