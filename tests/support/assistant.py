"""A tiny assistant for Gemma 4, written by transformers."""

import gguf
import torch
import transformers

from support.gguf_files import Contents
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


def assistant_contents(assistant):
    """As llama.cpp's converter writes it, to which `make test-peers` holds the reader too."""
    text, contents = assistant.config.text_config, Contents("gemma4-assistant", {}, {})
    for key, value in {
        "block_count": 3,
        "nextn_predict_layers": 3,
        "context_length": 2048,
        "embedding_length": 32,
        "embedding_length_out": 64,
        "feed_forward_length": 48,
        "attention.head_count": 6,
        "attention.head_count_kv": 2,
        "attention.key_length": 48,
        "attention.key_length_swa": 24,
        "attention.shared_kv_layers": 3,
        "attention.sliding_window": text.sliding_window,
        "attention.sliding_window_pattern": [True, True, False],
    }.items():
        contents.set(key, value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, 3)
    for name, tensor in assistant.state_dict().items():
        own = names.get_name(name + ".weight" * name.endswith("scalar"), (".weight",))
        if name != "lm_head.weight":
            contents.tensors[own or f"nextn.{name}"] = tensor.numpy(), None
    return contents
