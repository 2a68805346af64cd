"""Tiny checkpoints as GPTQ, AWQ and compressed-tensors store them.

`make test-peers` holds the first and the last to llama.cpp's reader of them.
"""

import torch

from support.checkpoints import edit_json, edit_tensors
from support.tiny import save_model


def _words(codes, bits, order=None):
    """Along the last axis."""
    fields = codes.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).int().contiguous()


def _stored(method, bits, codes, scales, zeros, groups, symmetric, shuffled):
    middle = 1 << bits - 1
    if method == "awq":
        order = [*range(0, 32 // bits, 2), *range(1, 32 // bits, 2)]
        packed = {"qweight": _words(codes.T, bits, order), "qzeros": _words(zeros.T, bits, order)}
        return packed | {"scales": scales.T}
    if method.startswith("gptq"):
        return {
            "qweight": _words(codes, bits).T,
            "qzeros": _words(zeros.T - (method == "gptq") * 1, bits),
            "scales": scales.T,
            "g_idx": groups.int(),
            "bias": torch.zeros(len(codes)),
        }
    if method == "int-quantized":
        parts = {"weight": (codes - middle).char(), "input_scale": torch.ones(1)}
        zeros = (zeros - middle).char()
    else:
        parts = {"weight_packed": _words(codes, bits), "weight_shape": torch.tensor(codes.shape)}
        zeros = _words(zeros.T, bits).T
    parts |= {} if symmetric else {"weight_zero_point": zeros}
    return parts | {"weight_scale": scales} | ({"weight_g_idx": groups.int()} if shuffled else {})


@torch.no_grad()
def save_integers(folder, model, method, bits, group, symmetric, scale_type, shuffled=False):
    """The projections get random codes, which the model adopts. Returns their names."""
    save_model(folder, model)
    changes, names = {}, [name for name in model.state_dict() if name.endswith("_proj.weight")]
    for name in names:
        weight = model.get_parameter(name)
        rows, columns = weight.shape
        groups = (torch.randperm if shuffled else torch.arange)(columns) // (group or columns)
        shape = rows, columns // (group or columns)
        scales = ((1 + torch.rand(shape)) * 3 / 2**bits / columns**0.5).to(scale_type)
        zeros = 2 ** (bits - 1) + torch.randint(-3, 4, shape) * (not symmetric)
        codes = torch.randint(2**bits, weight.shape)
        weight.copy_(scales.float()[:, groups] * (codes - zeros[:, groups]))
        parts = _stored(method, bits, codes, scales, zeros, groups, symmetric, shuffled)
        changes[name] = None
        changes |= {name.removesuffix("weight") + kind: t.contiguous() for kind, t in parts.items()}
    edit_tensors(folder, changes)

    scheme = {"quant_method": method[:4], "bits": bits, "checkpoint_format": method}
    if method.endswith("quantized"):
        weights = {"num_bits": bits, "group_size": group, "type": "int", "strategy": "group"}
        scheme = {"quant_method": "compressed-tensors", "format": method}
        scheme["config_groups"] = {"group_0": {"weights": weights}}
    edit_json(folder / "config.json", quantization_config=scheme)
    return names
