import pytest
import torch

from support.bonsai import KINDS, bonsai_gguf, make_bonsai
from support.gguf_files import BLOCK_SIZES, QUANTIZED, contents_of
from support.mlx_files import save_mlx
from support.tiny import (
    GEMMA4,
    GEMMA4_MOE,
    GPT_OSS,
    HYBRID,
    HYBRID_MOE,
    LFM2_MOE,
    LFM3,
    MOE,
    QWEN4_MOE,
    SMOLLM3,
    make_model,
    save_model,
)

WEIGHTS = {
    "f32": (torch.float32, "none"),
    "f16": (torch.float16, "none"),
    "bf16": (torch.bfloat16, "none"),
    "q8": (torch.float32, "q8"),
    "q4": (torch.float32, "q4"),
}
SHAPES = {
    "grouped": ("llama", {}),
    "awkward": (
        "qwen2",
        {
            "vocab_size": 331,
            "hidden_size": 70,
            "intermediate_size": 101,
            "num_attention_heads": 7,
            "num_key_value_heads": 1,
            "head_dim": 10,
        },
    ),
    "ungrouped": (
        "qwen3",
        {"hidden_size": 96, "num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 64},
    ),
    "moe": (MOE, {}),
    "hybrid": (HYBRID, {}),
    "hybrid_moe": (HYBRID_MOE, {}),
    "partly_without_rope": (SMOLLM3, {"num_hidden_layers": 2, "no_rope_layers": [0, 1]}),
    "multipliers": ("granitemoeshared", {}),
    "shared_keys": (GEMMA4, GEMMA4_MOE),
    "sinks": (GPT_OSS, {"sliding_window": 2}),
    "wide_window": ("ministral", {}),
    "streams": (QWEN4_MOE, {}),
    "convolutions": (LFM3, {}),
    "sigmoid_router": (LFM2_MOE, {}),
}
CHECKPOINTS = [("awkward", weights) for weights in WEIGHTS]
CHECKPOINTS += [("grouped", "f32"), ("grouped", "q8"), ("ungrouped", "q4")]
CHECKPOINTS += [("moe", "q8"), ("hybrid", "f32"), ("hybrid_moe", "q4")]
CHECKPOINTS += [("partly_without_rope", "q4"), ("multipliers", "q8")]
CHECKPOINTS += [("shared_keys", "q8"), ("sinks", "q4"), ("wide_window", "f32")]
CHECKPOINTS += [("convolutions", "f32"), ("sigmoid_router", "q8"), ("streams", "q8")]
# Each of these has matrices of every type that its format brings.
CHECKPOINTS += [("hybrid_moe", "gguf"), ("hybrid_moe", "mlx"), ("hybrid", "ternary")]

_TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_MLX_FORMATS = [(4, 64), (6, 32), (8, 128), (3, 32), (5, 64), (8, 32), (2, 128)]


@pytest.fixture(scope="session", params=CHECKPOINTS, ids="-".join)
def checkpoint(request, tmp_path_factory):
    """A model's path, and how to quantise it."""
    (family, sizes), weights = SHAPES[request.param[0]], request.param[1]
    folder = tmp_path_factory.mktemp("model")
    if weights == "gguf":
        model = make_model(family, **BLOCK_SIZES | _TWO_LAYERS)
        return contents_of(model, QUANTIZED).write(folder / "model.gguf"), "none"
    if weights == "ternary":
        contents, _ = bonsai_gguf(make_bonsai(**_TWO_LAYERS), KINDS)
        return contents.write(folder / "model.gguf"), "none"
    if weights == "mlx":
        model = make_model(family, **BLOCK_SIZES | _TWO_LAYERS | {"hidden_size": 128})
        save_mlx(folder, model, _MLX_FORMATS)
        return folder, "none"
    dtype, quantize = WEIGHTS[weights]
    return save_model(folder, make_model(family, **sizes), dtype, tokenizer=False), quantize
