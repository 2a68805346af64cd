"""GGUF files of tiny models, written with the gguf package."""

import itertools
import json
import re
from dataclasses import dataclass

import gguf
import numpy as np

from support.gguf_layout import ARCHITECTURES, gather, places

Type = gguf.GGMLQuantizationType

# The byte offset of each half in a block, and a value for it that centres the weights.
_HALVES = {
    "Q4_0": {0: 1},
    "Q4_1": {0: 1, 2: -7.5},
    "Q5_0": {0: 1},
    "Q5_1": {0: 1, 2: -15.5},
    "Q8_0": {0: 1},
    "Q4_K": {0: 1, 2: 7.5},
    "Q5_K": {0: 1, 2: 15.5},
    "Q6_K": {208: 1},
    "Q2_K": {80: 1, 82: 1.5},
    "Q3_K": {108: 1},
    **{kind: {0: 1} for kind in ("IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS")},
    **{kind: {0: 1} for kind in ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S")},
    "IQ1_M": {},
    "MXFP4": {},
}
QUANTIZED = tuple(_HALVES)
# Rows of the K types are whole blocks of 256, and those of the others of 32.
BLOCK_SIZES = {
    "hidden_size": 256,
    "intermediate_size": 32,
    "head_dim": 32,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "shortconv.l_cache": "conv_L_cache",
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


@dataclass
class Contents:
    """Change them, and then write them."""

    architecture: str
    metadata: dict  # a GGUFValue keeps its type, and other values get the usual one
    tensors: dict  # by name: the data, its type if that is not f32, and perhaps its shape

    def set(self, key, value):
        self.metadata[f"{self.architecture}.{key}"] = value

    def write(self, path, **options):
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in self.metadata.items():
            if isinstance(value, gguf.GGUFValue):
                writer.add_key_value(key, value.value, value.type, value.sub_type)
            else:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, (data, kind, *shape) in self.tensors.items():
            writer.add_tensor(name, data, *shape, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def random_blocks(random, kind, shape):
    """Every bit is random but the halves, which give the weights the spread of a tiny model's."""
    weights, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = random.integers(0, 256, (np.prod(shape) // weights, size), np.uint8)
    if kind == "MXFP4":  # it has an exponent instead
        blocks[:, 0] = blocks[:, 0] % 2 + round(127 + np.log2(0.33 / shape[-1] ** 0.5))

    def set_halves(scales):
        if kind == "IQ1_M":  # four bits of it are at the top of each of its last words
            bits = scales.astype(np.float16).view(np.uint16) >> np.arange(0, 16, 4) & 15
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | bits << 4
        for offset, value in _HALVES[kind].items():
            blocks[:, offset : offset + 2] = (value * scales).astype(np.float16).view(np.uint8)

    scales = random.uniform(0.5, 1, (len(blocks), 1)) * random.choice([-1, 1], (len(blocks), 1))
    set_halves(scales)
    set_halves(scales * 1.5 / shape[-1] ** 0.5 / gguf.dequantize(blocks, Type[kind]).std())
    return blocks.reshape(*shape[:-1], -1)


def contents_of(model, kinds=("F32",), joined=(), tokenizer=None):
    """Matrices take the `kinds` in turn. Quantised ones are random, for the model to adopt."""
    architecture = gguf.MODEL_ARCH_NAMES[ARCHITECTURES[model.config.model_type]]
    contents = Contents(architecture, {} if tokenizer is None else _vocabulary(tokenizer), {})
    _add_sizes(contents, model.config)
    random, turns = np.random.default_rng(0), itertools.cycle(kinds)
    for name, parts in places(model, joined).items():
        values = gather(model, parts)
        if values.ndim == 1 or re.search(r"conv1d|conv\.conv", name) or "gate_inp" in name:
            contents.tensors[name] = values, None
            continue
        kind = next(turns)
        if values.shape[-1] % gguf.GGML_QUANT_SIZES[Type[kind]][0]:
            kind = "Q8_0"
        if kind in QUANTIZED:
            contents.tensors[name] = random_blocks(random, kind, values.shape), Type[kind]
        else:
            contents.tensors[name] = gguf.quantize(values, Type[kind]), Type[kind]
    return contents


def _add_sizes(contents, config):
    for key, name in _KEYS.items():
        if hasattr(config, name):
            contents.set(key, getattr(config, name))
    if config.model_type.startswith("granitemoe"):
        contents.set("expert_count", config.num_local_experts)
        shared = getattr(config, "shared_intermediate_size", 0)
        contents.set("expert_shared_feed_forward_length", shared)
    if hasattr(config, "norm_eps"):
        contents.set("attention.layer_norm_rms_epsilon", config.norm_eps)
    rope = config.rope_parameters
    if config.model_type == "gemma3_text":
        contents.set("attention.sliding_window", config.sliding_window)
        contents.set("attention.sliding_window_pattern", ["slid" in t for t in config.layer_types])
        rope = rope["full_attention"]
    contents.set("rope.freq_base", float(rope["rope_theta"]))
    contents.set(
        "rope.dimension_count", int(config.head_dim * rope.get("partial_rotary_factor", 1))
    )
    if hasattr(config, "linear_value_head_dim"):
        contents.set("ssm.inner_size", config.linear_num_value_heads * config.linear_value_head_dim)


def _vocabulary(tokenizer):
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    added = {entry["id"]: entry["special"] for entry in definition["added_tokens"]}
    kinds = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.USER_DEFINED}
    ids = range(len(tokenizer))
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokenizer.convert_ids_to_tokens(list(ids)),
        "tokenizer.ggml.token_type": [
            int(kinds.get(added.get(n), gguf.TokenType.NORMAL)) for n in ids
        ],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in definition["model"]["merges"]],
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }
