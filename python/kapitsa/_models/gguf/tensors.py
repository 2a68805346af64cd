"""Undoes what llama.cpp's converter does to tensors: it renames, joins and reorders them."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from kapitsa._base.errors import KapitsaError
from kapitsa._formats.tensors import Tensor
from kapitsa._models.family import Gguf
from kapitsa._models.spec import Attention, DeltaNet, Mixer, Spec

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
# A key is a module, or the whole of a name within its layer.
_NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_exps": f"mlp.switch_mlp.{x}_proj" for x in ("gate", "up", "down")},
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
}
_ROPE_TABLES = [f"rope_{x}.weight" for x in ("freqs", "factors_long", "factors_short")]
_MTP = {
    "nextn.eh_proj.weight": "fc.weight",
    "nextn.enorm.weight": "pre_fc_norm_embedding.weight",
    "nextn.hnorm.weight": "pre_fc_norm_hidden.weight",
    "nextn.shared_head_norm.weight": "norm.weight",
    "nextn.hc_head_norm.weight": "hyper_connection_mixer.hc_norm.weight",
    "nextn.hc_head_down.weight": "hyper_connection_mixer.input_mix_weight_down.weight",
    "nextn.hc_head_up.weight": "hyper_connection_mixer.input_mix_weight_up.weight",
}


def translate_tensors(
    stored: dict[str, Tensor], spec: Spec, gguf: Gguf, blocks: int
) -> Iterator[tuple[str, Tensor]]:
    """Under their usual names. Of the file's `blocks`, those after the layers are an MTP head."""
    names, layers = {**_NAMES, **gguf.names}, len(spec.layers)
    for name, tensor in stored.items():
        if match := re.fullmatch(r"blk\.(\d+)\.(.+)", name):
            index = int(match[1])
            layer = spec.layers[index] if index < layers else spec.mtp_layer
            for own, part in _separated(match[2], tensor, layer.mixer if layer else None):
                inner = _usual(own, names)
                usual = f"model.layers.{index}.{inner}"
                if layers <= index < blocks:
                    outer = _MTP.get(own) if index == layers else None
                    usual = f"model.mtp.{outer or f'layers.{index - layers}.{inner}'}"
                yield usual, _restored(own, part, layer.mixer if layer else None, gguf)
        elif name not in _ROPE_TABLES:
            yield _usual(name, {**_OUTER, **gguf.names}), tensor


def _usual(name: str, names: dict[str, str]) -> str:
    module, dot, kind = name.partition(".")
    return names.get(name, names.get(module, module) + dot + kind)


def gguf_names(gguf: Gguf, name: str) -> list[str]:
    """What a file may call a tensor that the translation would have given this name."""
    match = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name)
    prefix, inner, names = (
        (f"blk.{match[1]}.", match[2], {**_NAMES, **gguf.names}) if match else ("", name, _OUTER)
    )
    module, _, kind = inner.rpartition(".")
    found = [own for own, usual in names.items() if usual == inner.removesuffix("_log")]
    found += [f"{own}.{kind}" for own, usual in names.items() if usual == module]
    return [prefix + own for own in found]


def _separated(name: str, tensor: Tensor, mixer: Mixer | None) -> Iterator[tuple[str, Tensor]]:
    """Projections that share an input may be joined. The parts keep GGUF's names."""
    module, _, kind = name.partition(".")
    heights = _heights(module, mixer)
    if not heights:
        yield name, tensor
        return
    if len(tensor.shape) > 2 or tensor.shape[0] != sum(heights.values()):
        raise KapitsaError(
            f"tensor {tensor.name} in {tensor.file} has shape {list(tensor.shape)}, "
            f"but its metadata implies {sum(heights.values())} rows"
        )
    first = 0
    for part, height in heights.items():
        yield f"{part}.{kind}", tensor.pick(np.arange(first, first + height))
        first += height


def _heights(module: str, mixer: Mixer | None) -> dict[str, int]:
    """The rows of each part, in order; nothing for a tensor that is not joined."""
    if isinstance(mixer, DeltaNet):
        return {
            "attn_qkv_gate": {"attn_qkv": mixer.channels, "attn_gate": mixer.values},
            "ssm_beta_alpha": {"ssm_beta": mixer.value_heads, "ssm_alpha": mixer.value_heads},
        }.get(module, {})
    if not isinstance(mixer, Attention) or module != "attn_qkv":
        return {}
    queries, keys = mixer.heads * mixer.head_size, mixer.kv_heads * mixer.head_size
    return {"attn_q": (2 if mixer.gated else 1) * queries, "attn_k": keys, "attn_v": keys}


def _restored(name: str, tensor: Tensor, mixer: Mixer | None, gguf: Gguf) -> Tensor:
    module = name.partition(".")[0]
    if module == "ffn_gate_inp_shexp" and len(tensor.shape) == 1:
        return replace(tensor, shape=(1, *tensor.shape))
    if gguf.interleaved_rope and module in ("attn_q", "attn_k") and isinstance(mixer, Attention):
        size = mixer.head_size
        if len(tensor.shape) > 2 or size % 2 or tensor.shape[0] % size:
            return tensor  # its shape will be refused
        return tensor.pick(np.arange(tensor.shape[0]).reshape(-1, size // 2, 2).swapaxes(1, 2))
    return tensor
