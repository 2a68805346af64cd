"""Gemma 4's assistant: layers of its target's family, which read the target's own cache."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kapitsa._formats.config import Config
from kapitsa._formats.weights import Weights
from kapitsa._models.block.parts import LONGEST_CONTEXT, Parts
from kapitsa._models.placement import Placement
from kapitsa._models.registry import family_of
from kapitsa._models.spec import Attention, Spec

_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
GGUF_TARGETS = {"gemma4-assistant": "gemma4"}  # from its architecture to its target's


def is_assistant(stored: Mapping[str, Any]) -> bool:
    return stored.get("model_type") in _TYPES


def assistant_spec(stored: dict[str, Any]) -> Spec:
    top = Config(stored)
    text = Config(top.section("text_config")).merged(
        {
            "model_type": stored["model_type"].removesuffix("_assistant"),
            "architectures": [],
            "num_kv_shared_layers": 0,
            "hidden_size_per_layer_input": 0,
            "max_position_embeddings": LONGEST_CONTEXT,
        }
    )
    spec = family_of(text).spec(text)
    layers = tuple(
        replace(layer, mixer=replace(layer.mixer, kv_source=0))  # C++ finds the target's
        for layer in spec.layers
        if isinstance(layer.mixer, Attention)
    )
    tied = top.flag("tie_word_embeddings", True)
    return replace(spec, layers=layers, tied=tied, embedding_scale=1, logit_cap=None)


def place_assistant(stored: dict[str, Any], weights: Weights) -> Parts:
    values, spec = Config(stored), assistant_spec(stored)
    tensors = Placement(spec, weights).everything()
    tensors.setdefault("head", tensors.pop("embedding"))  # it embeds with the target's table
    parts = Parts(values, weights, spec, tensors=tensors, data={"drafter_kind": b"assistant"})
    wide = parts.settings["target_hidden"] = values.size("backbone_hidden_size", 1536)
    parts.linear("narrow", "pre_projection", spec.hidden, 2 * wide)
    parts.linear("widen", "post_projection", wide, spec.hidden)
    if values.flag("use_ordered_embeddings"):
        clusters = values.size("num_centroids", 2048, range(1, spec.vocabulary + 1))
        used = values.size("centroid_intermediate_top_k", 32, range(1, clusters + 1))
        parts.settings |= {"clusters": clusters, "clusters_used": used}
        parts.linear("centroids", "masked_embedding.centroids", clusters, spec.hidden)
        no_offsets = np.zeros(spec.vocabulary, np.intp)
        parts.token_ids("clustered", "masked_embedding.token_ordering", no_offsets)
    return parts
