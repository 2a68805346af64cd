"""A tiny assistant for Gemma 4, written by transformers."""

import torch
import transformers

from support.llms import VOCABULARY
from support.trained import random_tensor

CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 16, "centroid_intermediate_top_k": 5}


@torch.no_grad()
def make_assistant(target, text_changes=None, **changes):
    text = {
        "model_type": target.config.model_type,
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 24,
        "global_head_dim": 48,
        "sliding_window": target.config.sliding_window,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
    } | (text_changes or {})
    kind = target.config.model_type.replace("_text", "_assistant")
    settings = {"text_config": text, "backbone_hidden_size": 64} | changes
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    random = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith("token_ordering"):
            tensor.copy_(torch.randperm(VOCABULARY, generator=random))
        else:
            tensor.copy_(random_tensor(name, tensor.shape, random) + name.endswith("scalar"))
            if name.endswith("q_norm.weight"):
                tensor *= 0.2  # scores are not scaled, and a sharp softmax magnifies rounding
    return model
