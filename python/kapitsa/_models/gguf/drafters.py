"""Drafters in GGUF files of their own."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config
from kapitsa._formats.gguf.metadata import OwnMetadata
from kapitsa._formats.tensors import Tensor
from kapitsa._formats.weights import Weights
from kapitsa._models.block.assistant import GGUF_TARGETS, assistant_spec
from kapitsa._models.block.backbone import block_spec
from kapitsa._models.block.config import read_config
from kapitsa._models.block.from_gguf import BLOCK_GGUF
from kapitsa._models.block.kinds import place_drafter
from kapitsa._models.block.parts import Parts
from kapitsa._models.family import Gguf
from kapitsa._models.gguf.config import translate_config
from kapitsa._models.gguf.tensors import gguf_names, translate_tensors
from kapitsa._models.placement import Placement
from kapitsa._models.registry import gguf_family
from kapitsa._models.spec import Spec


class TrainedDrafter(NamedTuple):
    config: dict[str, Any]  # as in its checkpoint's config.json
    spec: Spec
    gguf: Gguf
    ignored_keys: list[str]


def describe_drafter(metadata: Config, stored: dict[str, Tensor]) -> TrainedDrafter | None:
    """If it is a block drafter or an assistant."""
    architecture = str(metadata.values.get("general.architecture"))
    if architecture == BLOCK_GGUF.architecture:
        return _block_drafter(metadata, stored)
    return _assistant(metadata, stored) if architecture in GGUF_TARGETS else None


def _block_drafter(metadata: Config, stored: dict[str, Tensor]) -> TrainedDrafter:
    """The file has its target's tokenizer, with the mask token."""
    own = OwnMetadata(metadata, BLOCK_GGUF.architecture)
    tokens = checks.items("tokenizer.ggml.tokens", metadata.get("tokenizer.ggml.tokens"))
    config = translate_config(own, stored, BLOCK_GGUF, vocabulary=len(tokens)).values
    config["mask_token_id"] = metadata.get("tokenizer.ggml.mask_token_id")
    return TrainedDrafter(config, block_spec(read_config(config)), BLOCK_GGUF, own.check_unread())


def _assistant(metadata: Config, stored: dict[str, Tensor]) -> TrainedDrafter:
    """It is written like its target's family. The file counts all its layers as an MTP head's,
    and leaves out the clusters of its vocabulary."""
    architecture = metadata.get("general.architecture")
    own = OwnMetadata(metadata.merged({f"{architecture}.nextn_predict_layers": 0}), architecture)
    family, gguf = gguf_family(GGUF_TARGETS[architecture])
    text = translate_config(own, stored, gguf).values
    config = {
        "model_type": f"{family.model_type}_assistant",
        "text_config": text,
        "backbone_hidden_size": own.size("embedding_length_out"),
        "tie_word_embeddings": text["tie_word_embeddings"],
    }
    joints = {f"nextn.{x}_projection.weight": f"{x}_projection.weight" for x in ("pre", "post")}
    gguf = replace(gguf, names={**gguf.names, **joints})
    return TrainedDrafter(config, assistant_spec(config), gguf, own.check_unread())


def read_drafter(path: Path, drafter: TrainedDrafter, stored: dict[str, Tensor]) -> Parts:
    config, spec, gguf, _ = drafter
    renamed = translate_tensors(stored, spec, gguf, blocks=len(spec.layers))
    return place_drafter(config, Weights(renamed, path, "its metadata", partial(gguf_names, gguf)))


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
