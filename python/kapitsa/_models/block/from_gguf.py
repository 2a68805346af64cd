"""DFlash, DFlash2 and DSpark, as llama.cpp's converter writes them."""

from collections.abc import Mapping
from typing import Any

from kapitsa._base import checks
from kapitsa._formats.config import Config
from kapitsa._formats.tensors import Tensor
from kapitsa._models.family import Gguf


def _config(own: Config, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    own.refuse("attention.value_scale")
    own.flag("has_confidence_head")  # the tensors show it too
    markov = tensors.get("markov_w1.weight")
    dspark = markov is not None or "sample_from_anchor" in own
    layers = checks.integers(f"target_layers in {own.source}", own.get("target_layers"))
    sliding = [False] * own.size("block_count")
    if "attention.sliding_window" in own:
        sliding = own.flags("attention.sliding_window_pattern", len(sliding))
    return {
        "architectures": ["DSparkDraftModel" if dspark else "DFlashDraftModel"],
        "aux_hidden_state_layer_ids": layers,
        "layer_types": [f"{'sliding' if slides else 'full'}_attention" for slides in sliding],
        "markov_rank": 0 if markov is None else markov.shape[-1],
    }


_SAME_KEYS = (
    "block_size conv_kernel_size conv_group_size selector_rank selector_top_k sample_from_anchor "
    "final_logit_softcapping"
)
BLOCK_GGUF = Gguf(
    "dflash",
    keys={key: key for key in _SAME_KEYS.split()}
    | {
        "attention.sliding_window": "sliding_window",
        "attention.causal": "is_causal",
        "logit_scale": "output_multiplier",
        "embedding_scale": "input_embedding_scale",
    },
    names={
        "enc.output_norm.weight": "hidden_norm.weight",
        "attn_conv_base": "attention_conv.base_kernel",
        "attn_conv_proj": "attention_conv.kernel_projection",
        "ffn_conv_base": "mlp_conv.base_kernel",
        "ffn_conv_proj": "mlp_conv.kernel_projection",
        "selector_predecessor": "candidate_selector.predecessor_codebook",
        "selector_successor": "candidate_selector.successor_codebook",
        "selector_hidden": "candidate_selector.hidden_projection",
        "conf_proj": "confidence_head.proj",
    },
    config=_config,
)
