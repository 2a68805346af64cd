"""Where llama.cpp's converter puts each weight of a transformers model.

`make test-peers` holds this to the converter itself.
"""

import gguf
import numpy as np
import torch

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
    "qwen3_5_moe_text": gguf.MODEL_ARCH.QWEN35MOE,
    "qwen4_exp_text": gguf.MODEL_ARCH.QWEN35MOE,  # for the names that they share
    "smollm3": gguf.MODEL_ARCH.SMOLLM3,
    "granite": gguf.MODEL_ARCH.GRANITE,
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
    "granitemoeshared": gguf.MODEL_ARCH.GRANITE_MOE,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "gemma4_text": gguf.MODEL_ARCH.GEMMA4,
    "gemma4_unified_text": gguf.MODEL_ARCH.GEMMA4,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "ministral3": gguf.MODEL_ARCH.MISTRAL3,
    "phi3": gguf.MODEL_ARCH.PHI3,
    "lfm2": gguf.MODEL_ARCH.LFM2,
}
_PARTS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    **{f"hc_{x}_down_inject": (f"hc_{x}_down", f"hc_{x}_inject") for x in ("attn", "ffn")},
}
_GRANITE_NAMES = {
    "block_sparse_moe.router": "mlp.gate",
    "block_sparse_moe": "mlp",
    "shared_mlp": "mlp.shared_expert",
    "output_linear": "down_proj",
}
JOINED = (*_PARTS, "ffn_gate_up_exps")


def places(model, joined=()):
    """For each GGUF tensor, its parts: a parameter's name and the flat indices of its values.

    `joined` names the tensors that hold several projections.
    """
    config = model.config
    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    fused = "ffn_gate_up_exps" in joined and config.model_type in (
        "qwen3_5_moe_text",
        "gemma4_text",
    )
    found = {}
    for name, parameter in model.named_parameters():
        at = _reordered(
            name, np.arange(parameter.numel(), dtype=np.int32).reshape(parameter.shape), config
        )
        if config.model_type.startswith("qwen4") and (own := _qwen4_places(name, at, config)):
            found |= own
            continue
        pieces = {name: at}
        if name.endswith("experts.gate_up_proj") and not fused:
            halves = zip(("gate", "up"), np.split(at, 2, axis=1), strict=True)
            pieces = {name.replace("gate_up", half): part for half, part in halves}
        if name.endswith("shared_mlp.input_linear.weight"):
            halves = zip(("gate", "up"), np.split(at, 2), strict=True)
            pieces = {name.replace("input_linear", f"{half}_proj"): part for half, part in halves}
        for piece, part in pieces.items():
            for granites, usual in _GRANITE_NAMES.items():
                piece = piece.replace(granites, usual)
            piece = piece.replace("dt_bias", "dt_proj.bias") + ".weight" * (".experts." in piece)
            found[names.get_name(piece, (".weight", ".bias"))] = [(name, part)]
    for whole in _PARTS.keys() & set(joined):
        for layer in range(config.num_hidden_layers):
            for kind in ("weight", "bias"):
                parts = [f"blk.{layer}.{module}.{kind}" for module in _PARTS[whole]]
                if set(parts) <= found.keys():
                    found[f"blk.{layer}.{whole}.{kind}"] = [found.pop(part)[0] for part in parts]
    return found


def _qwen4_places(name, at, config):
    """Of the matrices that the gguf package has no names for."""
    layer, module = name.removeprefix("model.layers.").split(".")[0], name.split(".")[-2]
    kind = module.removeprefix("input_mix_weight_").replace("block_inject_weight", "inject")
    pieces = {}
    if module == "ngram_embedding":
        pieces = {"per_layer_token_embd": at}
    elif module == "index_qk_proj":
        parts = zip("qk", np.split(at, [-config.indexer_head_dim]), strict=True)
        pieces = {f"blk.{layer}.indexer.{x}_proj": part for x, part in parts}
    elif "hyper_connection_mixer" in name:
        pieces = {f"output_hc_{kind}": at}
    elif "hyper_connection" in name:
        pieces = {f"blk.{layer}.hc_{'attn' if '.attn_' in name else 'ffn'}_{kind}": at}
    elif ".ple." in name:
        pieces = {f"blk.{layer}.ple_{module.removesuffix('_proj')}": at.squeeze()}
    return {f"{piece}.weight": [(name, part)] for piece, part in pieces.items()}


def _reordered(name, at, config):
    interleaved = not config.model_type.startswith(("qwen", "gemma", "lfm"))
    if interleaved and (".q_proj" in name or ".k_proj" in name):
        return (
            at.reshape(-1, 2, config.head_dim // 2, *at.shape[1:]).swapaxes(1, 2).reshape(at.shape)
        )
    if "shared_expert_gate" in name:
        return at[0]
    if "linear_attn" not in name or "norm" in name:
        return at
    keys, heads = config.linear_num_key_heads, config.linear_num_value_heads

    def tiled(rows):
        grouped = rows.reshape(keys, heads // keys, -1, *rows.shape[1:])
        return grouped.swapaxes(0, 1).reshape(rows.shape)

    if "out_proj" in name:
        return tiled(at.T).T
    if "conv1d" in name or "qkv" in name:
        at, first = at.reshape(len(at), -1), 2 * keys * config.linear_key_head_dim
        return np.concatenate([at[:first], tiled(at[first:])])
    return tiled(at)


def gather(model, parts):
    """The values that the file holds for a tensor."""
    values = np.concatenate(
        [model.get_parameter(n).detach().numpy().ravel()[at] for n, at in parts]
    )
    name = parts[0][0]
    if name.endswith("A_log"):
        return -np.exp(values)
    zero_centred = (
        model.config.model_type.startswith(("qwen3_5", "gemma3")) and "linear_attn" not in name
    )
    return values + 1 if zero_centred and name.endswith("norm.weight") else values


@torch.no_grad()
def adopt(model, path):
    """Gives the model the file's matrices, as the gguf package reads them.

    Returns the names of the parameters that are quantised.
    """
    tensors = gguf.GGUFReader(path).tensors
    layout = places(model) | places(model, JOINED)
    quantized = set()
    for tensor in tensors:
        mtp = tensor.name.startswith(f"blk.{model.config.num_hidden_layers}.")
        if mtp or tensor.tensor_type == gguf.GGMLQuantizationType.F32:
            continue
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        for name, at in layout[tensor.name]:
            model.get_parameter(name).detach().numpy().ravel()[at] = values[: len(at)]
            values = values[len(at) :]
            if gguf.GGML_QUANT_SIZES[tensor.tensor_type][0] > 1:
                quantized.add(name)
    return quantized
