"""From a GGUF file's metadata to the config.json that it was made from."""

from typing import Any

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config
from kapitsa._formats.tensors import Tensor
from kapitsa._models.family import Gguf

_KEYS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_YARN_KEYS = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
    "yarn_ext_factor": "extrapolation_factor",
    "yarn_log_multiplier": "mscale_all_dim",
}


def translate_config(
    own: Config, stored: dict[str, Tensor], gguf: Gguf, vocabulary: int | None = None
) -> Config:
    """`vocabulary` is for a drafter, which may have no embedding to tell it."""
    if vocabulary is None:
        if (embedding := stored.get("token_embd.weight")) is None:
            raise KapitsaError(f"tensor token_embd.weight is missing from {own.source}")
        vocabulary = embedding.shape[0]
    mtp_layers = checks.integer("nextn_predict_layers", own.get("nextn_predict_layers", 0))
    layers = own.size("block_count") - mtp_layers
    if layers > len(stored):
        raise KapitsaError(f"{own.source} has too few tensors for a block_count of {layers}")
    usual_head = own.size("embedding_length") // own.size("attention.head_count")
    head_size = own.size("attention.key_length", usual_head)
    config = {name: own.values[key] for key, name in {**_KEYS, **gguf.keys}.items() if key in own}
    config |= {
        "num_hidden_layers": layers,
        "head_dim": head_size,
        "vocab_size": vocabulary,
        "tie_word_embeddings": "output.weight" not in stored,
        "attention_bias": any(name.endswith("attn_output.bias") for name in stored),
        "mlp_bias": "blk.0.ffn_up.bias" in stored,
        "partial_rotary_factor": own.size("rope.dimension_count", head_size) / head_size,
        "rope_scaling": _rope_scaling(own, stored),
    }
    return Config(config | gguf.config(own, stored), "the GGUF metadata")


def _rope_scaling(own: Config, stored: dict[str, Tensor]) -> dict[str, Any]:
    def table(name: str) -> list[float] | None:
        tensor = stored.get(f"rope_{name}.weight")
        return None if tensor is None else tensor.floats().ravel().tolist()

    if long := table("factors_long"):
        return {
            "rope_type": "longrope",
            "long_factor": long,
            "short_factor": table("factors_short"),
            "original_max_position_embeddings": own.size("rope.scaling.original_context_length"),
            "attention_factor": own.values.get("rope.scaling.attn_factor"),
        }
    # As in llama.cpp, a factor without a type is linear. Older files have only the second key.
    factor = own.values.get("rope.scaling.factor") or own.values.get("rope.scale_linear")
    kind = own.get("rope.scaling.type", "none" if factor is None else "linear")
    scaling = {} if kind == "none" else {"rope_type": kind, "factor": factor}
    return scaling | {"rope_freqs": table("freqs")} | (_yarn(own) if kind == "yarn" else {})


def _yarn(own: Config) -> dict[str, Any]:
    values = {name: own.values.get(f"rope.scaling.{key}") for key, name in _YARN_KEYS.items()}
    values |= {"mscale": 1, "attn_factor": own.values.get("rope.scaling.attn_factor")}
    # Some writers keep the names of config.json.
    for name in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim"):
        values[name] = own.values.get(f"rope.scaling.{name}", values[name])
    # Two keys of config.json are stored under this one. An amplitude is never below 1.
    if (key := "rope.scaling.yarn_attn_factor") in own:
        values["attn_factor" if own.positive(key) < 1 else "attention_factor"] = own.get(key)
    return values
