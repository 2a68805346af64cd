"""What would load and then give the wrong text is refused by name."""

import pytest
from numpy.testing import assert_array_equal

from support.checkpoints import edit_json, logits, refusal
from support.tiny import make_model, save_model

SLIDING = {"layer_types": ..., "use_sliding_window": True, "sliding_window": 8}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}, "GemmaFor"),
        ("llama", {"model_type": "mistral", "architectures": ...}, "mistral"),
        ("llama", {"model_type": "two\nlines", "architectures": ...}, "two lines"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "awq"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2}}, "yarn"),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ("llama", {"rope_scaling": LLAMA3}, "original_max_position_embeddings"),
        ("llama", {"rope_scaling": LLAMA3 | {"high_freq_factor": 1}}, "high_freq_factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"num_key_value_heads": 3}, "3 key and value heads"),
        ("qwen2", SLIDING | {"max_window_layers": 1}, "sliding_attention"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("qwen3", {"layer_types": [None, "sliding_attention"]}, "layer_types"),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "full_attention"),
    ],
)
def test_a_variant_is_refused_by_name(tmp_path, family, changes, cause):
    save_model(tmp_path, make_model(family), tokenizer=False)
    edit_json(tmp_path / "config.json", **changes)
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize("unused", [{"max_window_layers": 2}, {"use_sliding_window": False}])
def test_a_window_that_no_layer_uses_is_accepted(tmp_path, unused):
    before = logits(save_model(tmp_path, make_model("qwen2"), tokenizer=False))
    edit_json(tmp_path / "config.json", **(SLIDING | {"max_window_layers": 0} | unused))
    assert_array_equal(logits(tmp_path), before)
