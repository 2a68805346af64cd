"""Rewrites a saved tiny model in the layout that its family is published in."""

import json

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.checkpoints import edit_json, read_tensors, write_tensors

_TOWERS = {
    **dict.fromkeys(("Lfm2Vl", "Lfm3Vl"), ("model.vision_tower", "model.multi_modal_projector")),
    "Gemma3": ("vision_tower", "multi_modal_projector"),
    "Mistral3": ("vision_tower", "multi_modal_projector"),
    "Gemma4": (
        "model.vision_tower",
        "model.audio_tower",
        "model.embed_vision",
        "model.embed_audio",
    ),
    "Gemma4Unified": ("model.vision_embedder", "model.embed_audio"),
}


def wrap_as_multimodal(folder, wrapper, prefix):
    config, file = folder / "config.json", folder / "model.safetensors"
    text = json.loads(config.read_text())
    del text["architectures"]
    outer = {
        "architectures": [f"{wrapper}ForConditionalGeneration"],
        "model_type": wrapper.replace("Unified", "_unified").replace("Vl", "_vl").lower(),
    }
    config.write_text(json.dumps(outer | {"text_config": text}))
    head = prefix.startswith("language_model") * "language_model."
    tensors = {
        name.replace("model.", prefix, 1) if name.startswith("model.") else head + name: values
        for name, values in read_tensors(file).items()
    }
    write_tensors(file, tensors | {f"{x}.proj.weight": torch.ones(2, 2) for x in _TOWERS[wrapper]})
    return folder


@torch.no_grad()
def pack_experts(folder, model):
    """Gives gpt-oss random MXFP4 experts, and the model the same as transformers unpacks them."""
    tensors = read_tensors(file := folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, columns, rows = tensors.pop(name).shape
        blocks = torch.randint(256, (count, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(122, 125, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales))
    write_tensors(file, tensors)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder
