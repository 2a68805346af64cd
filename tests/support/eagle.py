"""EAGLE-3 checkpoints for a tiny target, written from the published names and shapes."""

import torch

from support.llms import VOCABULARY
from support.trained import random_tensor, save

_TAPS = "eagle_aux_hidden_state_layer_ids"
# Heads, RoPE base and epsilon all differ from the tiny targets', which must not lend theirs.
_LAYER = {
    "model_type": "llama",
    "hidden_size": 64,
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 1,
    "intermediate_size": 96,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-3,
    "rope_theta": 300.0,
    "max_position_embeddings": 2048,
}
_LAYER_KEYS = {*_LAYER, "attention_bias", "layer_types", "sliding_window"}


def eagle_settings(**changes):
    """As speculators has them. Taps count the embedding as 0."""
    flat = _LAYER | {"draft_vocab_size": 200, "norm_before_residual": False} | changes
    layer = {key: flat.pop(key) for key in _LAYER_KEYS & flat.keys()}
    return flat | {"speculators_model_type": "eagle3", "transformer_layer_config": layer}


def _layer_shapes(layer, inputs):
    hidden, wide, size = layer["hidden_size"], layer["intermediate_size"], layer["head_dim"]
    queries, keys = size * layer["num_attention_heads"], size * layer["num_key_value_heads"]
    shapes = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (wide, hidden),
        "mlp.up_proj.weight": (wide, hidden),
        "mlp.down_proj.weight": (hidden, wide),
    }
    sizes = {"q": (queries, inputs), "k": (keys, inputs), "v": (keys, inputs)}
    for name, shape in (sizes | {"o": (hidden, queries)}).items():
        shapes[f"self_attn.{name}_proj.weight"] = shape
        if layer.get("attention_bias"):
            shapes[f"self_attn.{name}_proj.bias"] = shape[:1]
    if layer["model_type"] == "qwen3":
        shapes |= {"self_attn.q_norm.weight": (size,), "self_attn.k_norm.weight": (size,)}
    return shapes


def eagle_tensors(settings):
    layer, scored = settings["transformer_layer_config"], settings["draft_vocab_size"]
    hidden, vocabulary = layer["hidden_size"], layer["vocab_size"]
    taps, width = len(settings.get(_TAPS, range(3))), settings.get("target_hidden_size", hidden)
    shapes = {
        "fc.weight": (hidden, taps * width),
        "layers.0.hidden_norm.weight": (hidden,),
        "norm.weight": (hidden,),
        "lm_head.weight": (scored, hidden),
    }
    for index in range(layer["num_hidden_layers"]):
        own = _layer_shapes(layer, hidden if index else 2 * hidden)
        shapes |= {f"layers.{index}.{name}": shape for name, shape in own.items()}
    if settings.get("own_embedding"):
        shapes["embed_tokens.weight"] = (vocabulary, hidden)
    if settings.get("norm_before_fc"):
        shapes["input_norm.weight"] = (taps * width,)
    if settings.get("fc_norm"):
        shapes |= {f"fc_norm.{tap}.weight": (width,) for tap in range(taps)}
    random = torch.Generator().manual_seed(0)
    tensors = {name: random_tensor(name, shape, random) for name, shape in shapes.items()}
    if scored < vocabulary:
        ids = torch.randperm(vocabulary, generator=random)[:scored].sort().values
        tensors["d2t"] = ids - torch.arange(scored)
        tensors["t2d"] = torch.isin(torch.arange(vocabulary), ids)
    return tensors


def save_eagle(folder, settings, tensors, packaging="speculators"):
    if packaging == "speculators":
        return save(folder, settings | {"architectures": ["Eagle3Speculator"]}, tensors)
    config = settings["transformer_layer_config"] | {
        "architectures": ["LlamaForCausalLM" + "Eagle3" * (packaging == "SpecForge")],
        "draft_vocab_size": settings["draft_vocab_size"],
    }
    if _TAPS in settings:
        config["eagle_config"] = {_TAPS: [tap - 1 for tap in settings[_TAPS]]}
    return save(folder, config, {n.replace("layers.0", "midlayer"): t for n, t in tensors.items()})
