"""The Qwen3 backbone that the block drafters share, whatever their target's family."""

from dataclasses import replace

import numpy as np

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config
from kapitsa._formats.weights import Weights
from kapitsa._models import common
from kapitsa._models.block.config import KINDS, BlockConfig
from kapitsa._models.block.parts import LONGEST_CONTEXT, Parts
from kapitsa._models.block.read_outs import READ_OUTS
from kapitsa._models.placed import scaled, under
from kapitsa._models.placement import Placement
from kapitsa._models.rope import rope_kind, rope_settings
from kapitsa._models.spec import Dense, Layer, Spec


def block_spec(config: BlockConfig) -> Spec:
    values = config.values
    rope_settings(values).positive("rope_theta")  # it is never guessed
    if rope_kind(values) == "longrope":
        raise KapitsaError("block drafters with RoPE type longrope are not supported")
    # A config copied from a Qwen3.5 target keeps its partial rotation, which does not apply.
    scaling = values.section("rope_scaling") or values.section("rope_parameters")
    values = values.merged({"rope_scaling": scaling | {"partial_rotary_factor": 1.0}})
    attention = replace(common.attention(values), head_norms=True)
    layer = Layer(attention, Dense(values.size("intermediate_size")))
    values = values.merged({"max_position_embeddings": LONGEST_CONTEXT})
    return common.decoder(values, [layer for _ in common.layer_indices(values)])


def place_block_drafter(config: BlockConfig, weights: Weights) -> Parts:
    spec = block_spec(config)
    values = config.values
    parts = Parts(values, weights, spec, config.block, config.block - (not config.from_anchor))
    parts.settings |= {
        "read_out": KINDS.index(config.kind),
        "block": config.block,
        "slots": parts.slots,
        "mask_token": checks.integer(
            "mask_token_id", values.get("mask_token_id"), range(spec.vocabulary)
        ),
        "target_layers": values.size("num_target_layers")
        if "num_target_layers" in values.values
        else 0,
    }
    parts.taps(config.target_layers)
    parts.linear("context", "fc", spec.hidden, len(config.target_layers) * spec.hidden)
    parts.vector("context_norm", "hidden_norm.weight", spec.hidden)
    placement = Placement(spec, weights)
    for index, (window, causal) in enumerate(zip(config.windows, config.causal, strict=True)):
        at = f"layers.{index}"
        parts.tensors |= under(at, placement.layer(f"model.{at}", spec.layers[index]))
        parts.settings |= {f"{at}.window": window, f"{at}.bidirectional": int(not causal)}
        _place_convolutions(parts, at)
    parts.vector("final_norm", "norm.weight", spec.hidden)
    _place_scales(parts, values)

    parts.tables()
    READ_OUTS[config.kind](parts)
    return parts


def _place_convolutions(parts: Parts, at: str) -> None:
    if not parts.values.values.get("conv_kernel_size"):
        return
    taps, group = parts.values.size("conv_kernel_size"), parts.values.size("conv_group_size")
    hidden = parts.spec.hidden
    parts.settings |= {"convolution_taps": taps, "convolution_group": group}
    for native, module in (("mixer", "attention_conv"), ("feed_forward", "mlp_conv")):
        name = f"{at}.{native}_convolution"
        parts.vector(f"{name}.base", f"{at}.{module}.base_kernel", 2, taps, hidden)
        parts.linear(name, f"{at}.{module}.kernel_projection", 2 * taps * (hidden // group), hidden)


def _place_scales(parts: Parts, values: Config) -> None:
    gain = parts.tensors["final_norm"]
    if (scale := values.positive("input_embedding_scale", 1.0)) != 1:
        parts.tensors["embedding_scale"] = gain.with_values(np.full(gain.shape, scale))
    if (scale := values.positive("output_multiplier", 1.0)) != 1:
        parts.tensors["head_norm"] = scaled(gain, scale)
