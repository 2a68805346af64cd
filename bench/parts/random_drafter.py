"""A checkpoint of random weights, in the shape of z-lab/Qwen3.5-4B-DFlash."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from parts.random_models import DENSE_4B, VOCABULARY

_LAYERS, _HEADS, _KV_HEADS, _HEAD, _FEED_FORWARD = 6, 32, 8, 128, 9216
_TAPS = list(range(1, DENSE_4B.layers, 4))
_CONFIG = {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "vocab_size": VOCABULARY,
    "hidden_size": DENSE_4B.hidden,
    "intermediate_size": _FEED_FORWARD,
    "num_hidden_layers": _LAYERS,
    "num_attention_heads": _HEADS,
    "num_key_value_heads": _KV_HEADS,
    "head_dim": _HEAD,
    "rope_theta": 1e7,
    "layer_types": ["sliding_attention"] * (_LAYERS - 1) + ["full_attention"],
    "sliding_window": 4096,
    "num_target_layers": DENSE_4B.layers,
    "dflash_config": {"block_size": 16, "mask_token_id": 248_077, "target_layer_ids": _TAPS},
}


def _shapes() -> dict[str, tuple[int, ...]]:
    hidden = DENSE_4B.hidden
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_norm": (_HEAD,),
        "self_attn.k_norm": (_HEAD,),
        "self_attn.q_proj": (_HEADS * _HEAD, hidden),
        "self_attn.k_proj": (_KV_HEADS * _HEAD, hidden),
        "self_attn.v_proj": (_KV_HEADS * _HEAD, hidden),
        "self_attn.o_proj": (hidden, _HEADS * _HEAD),
        "mlp.gate_proj": (_FEED_FORWARD, hidden),
        "mlp.up_proj": (_FEED_FORWARD, hidden),
        "mlp.down_proj": (hidden, _FEED_FORWARD),
    }
    return {
        "fc": (hidden, len(_TAPS) * hidden),
        "hidden_norm": (hidden,),
        "norm": (hidden,),
        **{f"layers.{n}.{name}": shape for n in range(_LAYERS) for name, shape in layer.items()},
    }


def write(folder: Path) -> None:
    """The matrices repeat one run of values, which changes no cost and is quick to make."""
    values = np.random.default_rng(0).normal(0, DENSE_4B.hidden**-0.5, 999_983).astype(np.float16)
    tensors = {
        f"{name}.weight": np.resize(values, shape) if len(shape) > 1 else np.ones(shape, np.float16)
        for name, shape in _shapes().items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(_CONFIG))
