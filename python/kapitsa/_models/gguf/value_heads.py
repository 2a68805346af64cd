"""Puts a delta layer's value heads back into the order of safetensors.

GGUF reorders them, and so the columns of the output projection. It cannot once those are rotated.
The layer's other tensors have a head in each range of rows, which move without loss.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from kapitsa._models.placed import Placed
from kapitsa._models.spec import DeltaNet, Spec


def regrouped(spec: Spec, placed: Placed, outputs: Collection[str]) -> tuple[Spec, Placed]:
    """For the layers whose output projections have these names in the file."""
    layers, placed = list(spec.layers), dict(placed)
    for index, layer in enumerate(layers):
        net = layer.mixer
        if not isinstance(net, DeltaNet) or f"blk.{index}.ssm_out.weight" not in outputs:
            continue
        heads = np.argsort(np.arange(net.value_heads) % net.key_heads, kind="stable")
        values = np.arange(net.values).reshape(net.value_heads, -1)[heads].ravel()
        first = net.channels - net.values
        channels = np.concatenate([np.arange(first), first + values])
        orders = {
            "mixed": channels,
            "gate": values,
            "convolution": np.arange(net.taps)[:, None] * net.channels + channels,
            **dict.fromkeys(("time", "strength", "log_decay", "time_bias"), heads),
        }
        for own, order in orders.items():
            name = f"layers.{index}.delta.{own}"
            placed[name] = placed[name].pick(order)
        layers[index] = replace(layer, mixer=replace(net, tiled_heads=False))
    return replace(spec, layers=tuple(layers)), placed
