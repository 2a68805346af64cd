"""Undoes what llama.cpp's converter does to a config and its tensors."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from kapitsa import _checks
from kapitsa._errors import KapitsaError
from kapitsa._formats.gguf.merged import separate
from kapitsa._formats.tensors import Tensor
from kapitsa._models.config import Config

_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen35": "qwen3_5",
    "qwen35moe": "qwen3_5_moe",
}
_KEYS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_MODULES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_exps": f"mlp.switch_mlp.{x}_proj" for x in ("gate", "up", "down")},
}
_MTP = {
    "nextn.eh_proj.weight": "fc.weight",
    "nextn.enorm.weight": "pre_fc_norm_embedding.weight",
    "nextn.hnorm.weight": "pre_fc_norm_hidden.weight",
    "nextn.shared_head_norm.weight": "norm.weight",
}
_WHOLE_NAMES = {
    "ssm_a": "linear_attn.A",  # -exp(A_log)
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
}


def translate(
    metadata: Config, stored: dict[str, Tensor]
) -> tuple[dict[str, Any], list[tuple[str, Tensor]]]:
    architecture = _checks.text("general.architecture", metadata.get("general.architecture"))
    if architecture not in _MODEL_TYPES:
        raise KapitsaError(
            f"unknown GGUF architecture {architecture}: Kapitsa runs {', '.join(_MODEL_TYPES)}"
        )
    prefix = f"{architecture}."
    own = {k.removeprefix(prefix): v for k, v in metadata.values.items() if k.startswith(prefix)}
    config = _config(architecture, Config(own, metadata.source), stored)

    if architecture.endswith("moe"):
        _require_experts(stored, config["num_hidden_layers"], metadata.source)

    renamed = []
    for name, tensor in separate(stored, Config(config, metadata.source)).items():
        match = re.fullmatch(r"blk\.(\d+)\.(.+)", name)
        if match is None and name != "rope_freqs.weight":
            module, dot, kind = name.partition(".")
            renamed.append((_OUTER.get(module, module) + dot + kind, tensor))
        elif match:
            module, dot, kind = match[2].partition(".")
            inner = _WHOLE_NAMES.get(match[2], _MODULES.get(module, module) + dot + kind)
            index, layers = int(match[1]), config["num_hidden_layers"]
            usual = f"model.layers.{index}.{inner}"
            if layers <= index < own["block_count"]:  # the MTP head follows the real layers
                outer = _MTP.get(match[2]) if index == layers else None
                usual = f"model.mtp.{outer or f'layers.{index - layers}.{inner}'}"
            renamed.append((usual, _restore(module, tensor, config)))
    return config, renamed


def gguf_names(name: str) -> list[str]:
    """What a file may call a tensor that the translation would have given this name."""
    match = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name)
    prefix, inner, modules = (
        (f"blk.{match[1]}.", match[2], _MODULES) if match else ("", name, _OUTER)
    )
    module, _, kind = inner.rpartition(".")
    names = [own for own, usual in _WHOLE_NAMES.items() if usual == inner.removesuffix("_log")]
    names += [f"{own}.{kind}" for own, usual in modules.items() if usual == module]
    return [prefix + own for own in names]


def _require_experts(stored: dict[str, Tensor], layers: int, source: str) -> None:
    """Placement would look for them under several names, none of which is the file's."""
    for layer in range(layers):
        fused = f"blk.{layer}.ffn_gate_up_exps.weight" in stored
        for kind in ("gate_up", "down") if fused else ("gate", "up", "down"):
            if (name := f"blk.{layer}.ffn_{kind}_exps.weight") not in stored:
                raise KapitsaError(f"tensor {name} is missing from {source}")


def _config(architecture: str, own: Config, stored: dict[str, Tensor]) -> dict[str, Any]:
    embedding = stored.get("token_embd.weight")
    if embedding is None:
        raise KapitsaError(f"tensor token_embd.weight is missing from {own.source}")
    if architecture == "llama" and own.values.get("expert_count"):
        raise KapitsaError("Llama models with experts are not supported: use a dense one")
    mtp_layers = _checks.integer("nextn_predict_layers", own.get("nextn_predict_layers", 0))
    layers = own.size("block_count") - mtp_layers
    usual_head = own.size("embedding_length") // own.size("attention.head_count")
    head_size = own.size("attention.key_length", usual_head)
    config = {name: own.values[key] for key, name in _KEYS.items() if key in own.values} | {
        "model_type": _MODEL_TYPES[architecture],
        "num_hidden_layers": layers,
        "head_dim": head_size,
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in stored,
        "attention_bias": any(name.endswith("attn_output.bias") for name in stored),
        "mlp_bias": "blk.0.ffn_up.bias" in stored,
        "norm_topk_prob": True,  # the file does not say, and llama.cpp always does it
        "partial_rotary_factor": own.size("rope.dimension_count", head_size) / head_size,
        "rope_scaling": _rope_scaling(own, stored),
    }
    if layers > len(stored):
        raise KapitsaError(f"{own.source} has too few tensors for a block_count of {layers}")
    if architecture.startswith("qwen35"):
        config["linear_value_head_dim"] = own.size("ssm.inner_size") // own.size(
            "ssm.time_step_rank"
        )
        config["tiled_value_heads"] = True  # undoing that would split the blocks of ssm_out
        config["shifted_norms"] = True
        recurrent = {name.partition(".ssm_")[0] for name in stored}
        config["layer_types"] = [
            "linear_attention" if f"blk.{n}" in recurrent else "full_attention"
            for n in range(layers)
        ]
    return config


def _rope_scaling(own: Config, stored: dict[str, Tensor]) -> dict[str, Any]:
    # As in llama.cpp, a factor without a type is linear. Older files have only the second key.
    factor = own.values.get("rope.scaling.factor") or own.values.get("rope.scale_linear")
    if (kind := own.get("rope.scaling.type", "none" if factor is None else "linear")) != "none":
        return {"rope_type": kind, "factor": factor}
    if (divisors := stored.get("rope_freqs.weight")) is not None:
        return {"rope_type": "divided", "divisors": divisors.floats().ravel().tolist()}
    return {}


def _restore(module: str, tensor: Tensor, config: dict[str, Any]) -> Tensor:
    if module == "ffn_gate_inp_shexp" and len(tensor.shape) == 1:
        return replace(tensor, shape=(1, *tensor.shape))
    if module == "ssm_conv1d" and len(tensor.shape) == 2:
        # Placement takes the kernel in MLX's shape, as from any converted checkpoint.
        return replace(tensor.with_values(tensor.floats()), shape=(*tensor.shape, 1))
    size = config["head_dim"]
    if config["model_type"] == "llama" and module in ("attn_q", "attn_k"):
        if len(tensor.shape) > 2 or size % 2 or tensor.shape[0] % size:
            return tensor  # its shape will be refused
        # The converter interleaves the two halves of each head.
        return tensor.pick(np.arange(tensor.shape[0]).reshape(-1, size // 2, 2).swapaxes(1, 2))
    return tensor
