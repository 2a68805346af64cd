"""Checkpoints of the trained drafters for a tiny target, with every parameter random.

They are written from the published names and shapes, and need none of the authors' packages.
"""

import json

import torch

from support.checkpoints import edit_json, edit_tensors, read_tensors, write_tensors

KINDS = ("dflash", "dflash2", "dspark", "lilicorr")
WINDOW = 12
CONVOLUTIONS = {"conv_kernel_size": 3, "conv_group_size": 8}

_ARCHITECTURES = {
    "dflash": "DFlashDraftModel",
    "dflash2": "DFlash2DraftModel",
    "dspark": "Qwen3DSparkModel",
    "lilicorr": "LiLiCorrDraftModel",
}
# Heads, RoPE base and epsilon all differ from the tiny targets', which must not lend theirs.
_BACKBONE = {
    "model_type": "qwen3",
    "num_hidden_layers": 2,
    "intermediate_size": 96,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "rms_norm_eps": 1e-3,
    "rope_theta": 300.0,
    "max_position_embeddings": 2048,
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": WINDOW,
}
_OWN = {
    "dflash": {},
    "dflash2": CONVOLUTIONS | {"selector_rank": 24, "selector_top_k": 6},
    "dspark": {
        "markov_rank": 24,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    },
    "lilicorr": {
        "lilicorr_candidate_topk": 4,
        "lilicorr_hidden_size": 48,
        "lilicorr_num_layers": 2,
        "lilicorr_num_heads": 3,
        "lilicorr_mlp_ratio": 1.5,
        "lilicorr_factor_dim": 40,
        "lilicorr_vector_eps": 1e-4,
        "lilicorr_logit_scale": 8.0,
    },
}
_TOP_LEVEL = {*_BACKBONE, "hidden_size", "vocab_size", "num_target_layers", "architectures"}
_TOP_LEVEL |= {"is_causal", "attention_bias", "rope_parameters", "rope_scaling"}


def save_drafter(folder, target, kind="dflash", **changes):
    """A block drafter for the target in the folder `target`. Returns its own folder.

    DSpark is packaged as DeepSpec does it, and the others as z-lab does.
    """
    settings = settings_for(target, kind, **changes)
    config = settings if kind == "dspark" else nested(settings)
    return save(folder, config, random_tensors(settings))


def save(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_tensors(folder / "model.safetensors", tensors)
    return folder


def settings_for(target, kind, **changes):
    """A config with all keys at one level. A value of `...` removes its key."""
    sizes = _text_config(target)
    layers = sizes["num_hidden_layers"]
    settings = _BACKBONE | _OWN[kind]
    settings |= {
        "architectures": [_ARCHITECTURES[kind]],
        "hidden_size": sizes["hidden_size"],
        "vocab_size": sizes["vocab_size"],
        "num_target_layers": layers,
        "target_layer_ids": [*range(max(layers - 1, 1))][::-1],
        "block_size": 6,
        "mask_token_id": 3,
    }
    return {key: value for key, value in (settings | changes).items() if value is not ...}


def nested(settings):
    own = {key: value for key, value in settings.items() if key not in _TOP_LEVEL}
    return {key: settings[key] for key in settings.keys() - own} | {"dflash_config": own}


def random_tensors(settings):
    shapes = _backbone_shapes(settings)
    hidden, vocabulary = settings["hidden_size"], settings["vocab_size"]
    if rank := settings.get("selector_rank"):
        shapes["candidate_selector.hidden_projection.weight"] = (rank, hidden)
        for table in ("predecessor", "successor"):
            shapes[f"candidate_selector.{table}_codebook"] = (vocabulary, rank)
    if rank := settings.get("markov_rank", 0):
        shapes["markov_head.markov_w1.weight"] = (vocabulary, rank)
        shapes["markov_head.markov_w2.weight"] = (
            settings.get("draft_vocab_size", vocabulary),
            rank,
        )
        if settings["markov_head_type"] == "gated":
            shapes |= _biased("markov_head.gate_proj", rank, hidden + rank)
        if settings["markov_head_type"] == "rnn":
            shapes |= _biased("markov_head.joint_proj", 3 * rank, 2 * rank + hidden)
    if settings.get("enable_confidence_head"):
        width = hidden + rank * settings["confidence_head_with_markov"]
        shapes |= _biased("confidence_head.proj", 1, width)
    if "lilicorr_num_layers" in settings:
        shapes |= {f"lilicorr.{name}": shape for name, shape in _lattice_shapes(settings).items()}
    random = torch.Generator().manual_seed(0)
    return {name: random_tensor(name, shape, random) for name, shape in shapes.items()}


def add_mtp_head(target):
    """Adds one to the tiny Qwen3.5 in this folder, dense or not as it is. Returns the folder."""
    sizes = _text_config(target)
    hidden, layer = sizes["hidden_size"], f".layers.{sizes['layer_types'].index('full_attention')}."
    shapes = {
        f"layers.0.{name.partition(layer)[2]}": tensor.shape
        for name, tensor in read_tensors(target / "model.safetensors").items()
        if layer in name
    }
    shapes["fc.weight"] = (hidden, 2 * hidden)
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        shapes[f"{norm}.weight"] = (hidden,)
    random = torch.Generator().manual_seed(0)
    head = {
        f"mtp.{name}": random_tensor(name, shape, random, gain=0) for name, shape in shapes.items()
    }
    edit_tensors(target, head)
    edit_json(target / "config.json", mtp_num_hidden_layers=1)
    return target


def _text_config(folder):
    config = json.loads((folder / "config.json").read_text())
    return config.get("text_config", config)


def random_tensor(name, shape, random, gain=1):
    """Each is large enough that leaving it out would change the scores plainly."""
    values = torch.randn(tuple(shape), generator=random)
    if len(shape) == 1:
        return 0.25 * values + gain * ("norm" in name and name.endswith("weight"))
    if name.endswith(("base_kernel", "_embedding", "slot_bias", "_codebook", "markov_w1.weight")):
        return 0.5 * values
    return values * (0.4 if "kernel_projection" in name else 1.5) / shape[-1] ** 0.5


def _biased(module, rows, columns):
    return {f"{module}.weight": (rows, columns), f"{module}.bias": (rows,)}


def _backbone_shapes(settings):
    hidden, wide, size = (settings[k] for k in ("hidden_size", "intermediate_size", "head_dim"))
    queries, keys = size * settings["num_attention_heads"], size * settings["num_key_value_heads"]
    layer = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.q_norm.weight": (size,),
        "self_attn.k_norm.weight": (size,),
        "mlp.gate_proj.weight": (wide, hidden),
        "mlp.up_proj.weight": (wide, hidden),
        "mlp.down_proj.weight": (hidden, wide),
    }
    sizes = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden)}
    for name, shape in (sizes | {"o": (hidden, queries)}).items():
        layer |= _biased(f"self_attn.{name}_proj", *shape)
        if not settings.get("attention_bias"):
            del layer[f"self_attn.{name}_proj.bias"]
    if taps := settings.get("conv_kernel_size"):
        groups = hidden // settings["conv_group_size"]
        for module in ("attention_conv", "mlp_conv"):
            layer[f"{module}.base_kernel"] = (2, taps, hidden)
            layer[f"{module}.kernel_projection.weight"] = (2 * taps * groups, hidden)
    layers = range(settings["num_hidden_layers"])
    return {
        "fc.weight": (hidden, len(settings.get("target_layer_ids", layers)) * hidden),
        "hidden_norm.weight": (hidden,),
        "norm.weight": (hidden,),
        **{f"layers.{index}.{name}": shape for index in layers for name, shape in layer.items()},
    }


def _lattice_shapes(settings):
    hidden, block = settings["hidden_size"], settings["block_size"]
    width, heads = settings["lilicorr_hidden_size"] or hidden, settings["lilicorr_num_heads"]
    wide = int(width * settings["lilicorr_mlp_ratio"])
    shapes = {
        **(_biased("token_proj", width, hidden) if width != hidden else {}),
        **_biased("pass_hidden_proj", width, hidden),
        **_biased("context_proj", width, hidden),
        **_biased("feature_mlp.up_proj", width, 5),
        **_biased("feature_mlp.down_proj", width, width),
        **_biased("factor_input_proj", width, 3 * width),
        "feature_norm.weight": (5,),
        "feature_norm.bias": (5,),
        "slot_embedding": (1, 1, block - 1, 1, width),
        "rank_embedding": (1, 1, 1, settings["lilicorr_candidate_topk"], width),
        "relative_slot_bias": (heads, 2 * block - 1),
        "same_slot_bias": (heads,),
        "output_norm.weight": (width,),
        "anchor_norm.weight": (width,),
    }
    for head in ("out_head", "in_head", "anchor_out_head"):
        shapes |= _biased(head, settings["lilicorr_factor_dim"], width)
    for index in range(settings["lilicorr_num_layers"]):
        at = f"layers.{index}"
        shapes |= {
            f"{at}.attn_norm.weight": (width,),
            f"{at}.mlp_norm.weight": (width,),
            f"{at}.attn.in_proj_weight": (3 * width, width),
            f"{at}.attn.in_proj_bias": (3 * width,),
            **_biased(f"{at}.attn.out_proj", width, width),
            **_biased(f"{at}.mlp.up_proj", wide, width),
            **_biased(f"{at}.mlp.down_proj", width, wide),
        }
    return shapes
