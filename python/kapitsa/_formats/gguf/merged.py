"""Separates the projections that llama.cpp's converter joins because they share an input."""

import re
from collections.abc import Iterator

import numpy as np

from kapitsa._errors import KapitsaError
from kapitsa._formats.tensors import Tensor
from kapitsa._models.config import Config


def separate(stored: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """`config` is the translated one. The names stay GGUF's."""
    separated: dict[str, Tensor] = {}
    for name, tensor in stored.items():
        for part_name, part in _parts(name, tensor, config):
            if (first := separated.setdefault(part_name, part)) is not part:
                raise KapitsaError(
                    f"{tensor.file} holds {part_name} twice: in {first.name} and in {part.name}"
                )
    return separated


def _parts(name: str, tensor: Tensor, config: Config) -> Iterator[tuple[str, Tensor]]:
    match = re.fullmatch(r"blk\.(\d+)\.(\w+)\.(weight|bias)", name)
    heights = {} if match is None else _heights(match[2], int(match[1]), config)
    if match is None or not heights:
        yield name, tensor
        return
    if len(tensor.shape) > 2 or tensor.shape[0] != sum(heights.values()):
        raise KapitsaError(
            f"tensor {name} in {tensor.file} has shape {list(tensor.shape)}, "
            f"but its metadata implies {sum(heights.values())} rows"
        )
    first = 0
    for module, height in heights.items():
        yield f"blk.{match[1]}.{module}.{match[3]}", tensor.pick(np.arange(first, first + height))
        first += height


def _heights(module: str, layer: int, config: Config) -> dict[str, int]:
    """The rows of each part, in order; nothing for a tensor that is not joined."""
    kinds = config.get("layer_types", [])
    if kinds[layer : layer + 1] == ["linear_attention"]:
        heads = config.size("linear_num_value_heads")
        values = heads * config.size("linear_value_head_dim")
        keys = config.size("linear_num_key_heads") * config.size("linear_key_head_dim")
        return {
            "attn_qkv_gate": {"attn_qkv": 2 * keys + values, "attn_gate": values},
            "ssm_beta_alpha": {"ssm_beta": heads, "ssm_alpha": heads},
        }.get(module, {})
    if module != "attn_qkv":
        return {}
    heads, size = config.size("num_attention_heads"), config.size("head_dim")
    keys = config.size("num_key_value_heads", heads) * size
    gated = 2 if kinds else 1
    return {"attn_q": gated * heads * size, "attn_k": keys, "attn_v": keys}
