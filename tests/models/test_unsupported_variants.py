"""What would load and then give the wrong text is refused by name."""

import re

import pytest
from numpy.testing import assert_array_equal

from support.checkpoints import edit_json, logits, refusal
from support.tiny import (
    GEMMA3,
    GEMMA4,
    GRANITE,
    GRANITE_4,
    GRANITE_MOE,
    HYBRID,
    HYBRID_MOE,
    MOE,
    SMOLLM3,
    make_model,
    save_model,
)

SLIDING = {"layer_types": ..., "use_sliding_window": True, "sliding_window": 8}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}, "GemmaFor"),
        ("llama", {"model_type": "mixtral", "architectures": ...}, "mixtral"),
        ("llama", {"model_type": "two\nlines", "architectures": ...}, "two lines"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", {"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, "factor"),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ("llama", {"rope_scaling": LLAMA3}, "original_max_position_embeddings"),
        ("llama", {"rope_scaling": LLAMA3 | {"high_freq_factor": 1}}, "high_freq_factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"num_key_value_heads": 3}, "3 key and value heads"),
        ("qwen2", SLIDING | {"max_window_layers": 1}, "sliding_attention"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("qwen3", {"layer_types": [None, "sliding_attention"]}, "layer_types"),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "full_attention"),
        ("qwen3", {"quantization": {"mode": "nvfp4", "bits": 4}}, "nvfp4"),
        ("qwen3", {"quantization_config": {"quant_method": "hqq"}}, "hqq .* use the original"),
        (GRANITE_4, {"layer_types": ["attention", "mamba"]}, "type mamba"),
        (MOE, {"use_sliding_window": True}, "use_sliding_window"),
        (MOE, {"num_experts_per_tok": 7}, "7"),
        (HYBRID, {"model_type": "qwen3_next", "architectures": ...}, "qwen3_next.*qwen3_5"),
        (HYBRID, {"rope_scaling": {"rope_type": "dynamic", "factor": 4}}, "dynamic.*default"),
        (HYBRID, {"rope_parameters": {"rope_type": "default"}}, "rope_theta"),
        (HYBRID, {"layer_types": ["linear_attention"] * 3}, "3 layers"),
        (HYBRID, {"layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
        (HYBRID, {"layer_types": ["linear_attention"] * 4}, "layers.2.linear_attn"),
        (HYBRID, {"linear_num_key_heads": 4}, "4"),
        (HYBRID, {"linear_key_head_dim": ...}, "linear_key_head_dim"),
        (HYBRID, {"linear_conv_kernel_dim": 3}, "conv1d.weight"),
        (SMOLLM3, SLIDING, "sliding_window"),
        (SMOLLM3, {"layer_types": ["sliding_attention"] * 5}, "sliding_attention"),
        (SMOLLM3, {"no_rope_layers": [1, 0]}, "no_rope_layers.* 5 layers"),
        (GRANITE, {"logits_scaling": 0}, "logits_scaling"),
        (GRANITE_MOE, {"shared_intermediate_size": 8}, "shared_mlp.input_linear.weight is missing"),
        (GEMMA3, {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        (GEMMA3, {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (GEMMA3, {"hidden_activation": "gelu"}, "hidden_activation 'gelu'"),
        (GEMMA4, {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (GEMMA4, {"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        (GEMMA4, {"per_layer_config": {"1": 5}}, "must be an object"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1]}}, "short_factor.* 8 "),
        (HYBRID_MOE, {"moe_intermediate_size": 32}, "experts"),
    ],
)
def test_a_variant_is_refused_by_name(tmp_path, family, changes, cause):
    save_model(tmp_path, make_model(family), tokenizer=False)
    edit_json(tmp_path / "config.json", **changes)
    assert re.search(cause, refusal(tmp_path).replace(str(tmp_path), ""))


@pytest.mark.parametrize("unused", [{"max_window_layers": 2}, {"use_sliding_window": False}])
def test_a_window_that_no_layer_uses_is_accepted(tmp_path, unused):
    before = logits(save_model(tmp_path, make_model("qwen2"), tokenizer=False))
    edit_json(tmp_path / "config.json", **(SLIDING | {"max_window_layers": 0} | unused))
    assert_array_equal(logits(tmp_path), before)
