"""A model from any format, ready to be written as a native file."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from kapitsa._errors import KapitsaError, one_line
from kapitsa._formats.folder import INDEX, read_json, read_text, weight_files
from kapitsa._formats.safetensors_file import list_tensors
from kapitsa._formats.settings import Settings, read_settings
from kapitsa._formats.tensors import Tensor
from kapitsa._formats.weights import Weights
from kapitsa._models import map_model
from kapitsa._models.block.backbone import block_layout, place_block_drafter
from kapitsa._models.block.config import is_block_drafter, read_config
from kapitsa._models.layout import Spec
from kapitsa._models.placement import place_tensors


@dataclass(frozen=True)
class Checkpoint:
    spec: Spec
    constants: dict[str, NDArray[np.float32]]  # these two by native name
    tensors: dict[str, Tensor]
    tokenizer: tokenizers.Tokenizer | None
    settings: Settings
    entries: dict[str, bytes] = field(default_factory=dict)  # only a block drafter has any

    def quantized_bits(self) -> int:
        """What most of its quantised weights have, or 0 if there are none."""
        weights: Counter[int] = Counter()
        for tensor in self.tensors.values():
            if tensor.quantized_bits:
                weights[tensor.quantized_bits] += tensor.rows * tensor.shape[-1]
        return max(weights, key=weights.__getitem__, default=0)


def check_config(config: dict[str, Any]) -> None:
    """Refuses what cannot be loaded, from its config alone."""
    if is_block_drafter(config):
        block_layout(read_config(config))
    else:
        map_model(config)


def read_folder(folder: Path) -> Checkpoint:
    config = read_json(folder / "config.json")
    check_config(config)
    files = weight_files(folder)
    homes = read_json(folder / INDEX).get("weight_map", {}) if len(files) > 1 else {}
    weights = Weights(list_tensors(files, homes).items(), folder, "config.json")
    if is_block_drafter(config):
        drafter = place_block_drafter(read_config(config), weights)
        layout, no_text = drafter.layout, Settings([], {}, None, {}, prefix_space=False)
        return Checkpoint(
            layout.spec, layout.constants, drafter.tensors, None, no_text, drafter.entries
        )

    layout = map_model(config)
    tensors = place_tensors(layout, weights)
    tokenizer = _read_tokenizer(folder)
    settings = read_settings(folder, tokenizer)
    return Checkpoint(layout.spec, layout.constants, tensors, tokenizer, settings)


def _read_tokenizer(folder: Path) -> tokenizers.Tokenizer | None:
    path = folder / "tokenizer.json"
    if (text := read_text(path)) is None:
        return None
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # it raises nothing more specific
        raise KapitsaError(f"{path} is damaged: {one_line(error)}") from None
    tokenizer.no_truncation()  # left over from training, these would alter prompts in silence
    tokenizer.no_padding()
    return tokenizer
