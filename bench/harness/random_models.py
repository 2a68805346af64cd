"""GGUF files of random 4-bit weights, in the shapes of Qwen3.5 models."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

VOCABULARY = 248_320
_HEAD, _DELTA_HEAD, _KEY_HEADS, _TAPS, _INTERVAL = 256, 128, 16, 4, 4


@dataclass(frozen=True)
class Shape:
    name: str
    layers: int
    hidden: int
    heads: int
    value_heads: int
    feed_forward: int  # of each expert, if there are any
    experts: int = 0
    experts_used: int = 0
    kv_heads: int = 2

    @property
    def channels(self) -> int:
        return (2 * _KEY_HEADS + self.value_heads) * _DELTA_HEAD

    @property
    def recurrent_state_bytes(self) -> int:
        per_layer = self.value_heads * _DELTA_HEAD**2 + (_TAPS - 1) * self.channels
        return 4 * per_layer * (self.layers - self.layers // _INTERVAL)


DENSE = Shape("Qwen3.5-0.8B", layers=24, hidden=1024, heads=8, value_heads=16, feed_forward=3584)
# The layers of Qwen3.5-35B-A3B, but 12 of its 40, and 64 of its 256 experts.
MOE = Shape(
    "MoE", 12, hidden=2048, heads=16, value_heads=32, feed_forward=512, experts=64, experts_used=8
)


def _delta_inputs(shape: Shape) -> dict[str, int]:
    """The rows of each projection. llama.cpp's converter joins them in pairs in a dense model."""
    heads, values = shape.value_heads, shape.value_heads * _DELTA_HEAD
    if not shape.experts:
        return {"attn_qkv_gate.weight": shape.channels + values, "ssm_beta_alpha.weight": 2 * heads}
    return {
        "attn_qkv.weight": shape.channels,
        "attn_gate.weight": values,
        "ssm_alpha.weight": heads,
        "ssm_beta.weight": heads,
    }


def _tensors(shape: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, width, values = shape.hidden, shape.feed_forward, shape.value_heads * _DELTA_HEAD
    yield "token_embd.weight", (VOCABULARY, hidden)
    yield "output_norm.weight", (hidden,)
    for layer in range(shape.layers):
        sizes: dict[str, tuple[int, ...]] = {
            "attn_norm.weight": (hidden,),
            "post_attention_norm.weight": (hidden,),
        }
        if (layer + 1) % _INTERVAL:
            sizes |= {name: (rows, hidden) for name, rows in _delta_inputs(shape).items()}
            sizes |= {
                "ssm_conv1d.weight": (shape.channels, _TAPS),
                "ssm_a": (shape.value_heads,),
                "ssm_dt.bias": (shape.value_heads,),
                "ssm_norm.weight": (_DELTA_HEAD,),
                "ssm_out.weight": (hidden, values),
            }
        else:
            sizes |= {
                "attn_q.weight": (2 * shape.heads * _HEAD, hidden),
                "attn_k.weight": (shape.kv_heads * _HEAD, hidden),
                "attn_v.weight": (shape.kv_heads * _HEAD, hidden),
                "attn_output.weight": (hidden, shape.heads * _HEAD),
                "attn_q_norm.weight": (_HEAD,),
                "attn_k_norm.weight": (_HEAD,),
            }
        stacks = {"_exps": (shape.experts,), "_shexp": ()} if shape.experts else {"": ()}
        for kind, count in stacks.items():
            sizes[f"ffn_gate{kind}.weight"] = (*count, width, hidden)
            sizes[f"ffn_up{kind}.weight"] = (*count, width, hidden)
            sizes[f"ffn_down{kind}.weight"] = (*count, hidden, width)
        if shape.experts:
            sizes["ffn_gate_inp.weight"] = (shape.experts, hidden)
            sizes["ffn_gate_inp_shexp.weight"] = (hidden,)
        yield from ((f"blk.{layer}.{name}", size) for name, size in sizes.items())


def _add_metadata(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_block_count(shape.layers)
    writer.add_context_length(4096)
    writer.add_embedding_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(_HEAD)
    writer.add_value_length(_HEAD)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e7)
    writer.add_rope_dimension_count(_HEAD // 4)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(_TAPS)
    writer.add_ssm_state_size(_DELTA_HEAD)
    writer.add_ssm_group_count(_KEY_HEADS)
    writer.add_ssm_time_step_rank(shape.value_heads)
    writer.add_ssm_inner_size(shape.value_heads * _DELTA_HEAD)
    writer.add_uint32(f"{writer.arch}.full_attention_interval", _INTERVAL)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.experts_used)
        writer.add_expert_feed_forward_length(shape.feed_forward)
        writer.add_expert_shared_feed_forward_length(shape.feed_forward)
    else:
        writer.add_feed_forward_length(shape.feed_forward)
    writer.add_vocab_size(VOCABULARY)


def write(shape: Shape, path: Path) -> None:
    """Weights have a mean of zero and keep the size of their input, so that tokens stay distinct
    and rows spread over the experts."""
    random = np.random.default_rng(0)
    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "qwen35moe" if shape.experts else "qwen35")
    _add_metadata(writer, shape)
    writer.add_tokenizer_model("no_vocab")
    for name, size in _tensors(shape):
        spread = size[-1] ** -0.5
        if name.endswith("norm.weight"):
            writer.add_tensor(name, np.ones(size, np.float32))
        elif name.endswith("ssm_a"):
            writer.add_tensor(name, -random.uniform(0.01, 1, size).astype(np.float32))
        elif len(size) == 1 or "conv1d" in name or "gate_inp" in name:
            writer.add_tensor(name, random.normal(0, spread, size).astype(np.float32))
        else:
            blocks = random.integers(0, 256, (*size[:-1], size[-1] // 32, 18), np.uint8)
            scale = (1 if name == "token_embd.weight" else spread) / 4.6  # codes spread by 4.6
            scales = random.choice(np.array([-scale, scale], np.float16), (*blocks.shape[:-1], 1))
            blocks[..., :2] = scales.view(np.uint8)
            data = blocks.reshape(*size[:-1], -1)
            writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(path)
