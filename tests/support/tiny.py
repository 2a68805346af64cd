"""Tiny models with every parameter random, written by transformers."""

import copy
import itertools
import re

import tokenizers
import torch
import transformers

from support.llms import VOCABULARY

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

START, END = "<|im_start|>", "<|im_end|>"
END_TOKEN = 1
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CORPUS = [
    "the tree of guesses is checked in one pass, and the text is the same either way",
    "a small model guesses the next words and the large one keeps those that are right",
    "naïve café 日本語 🌲 — rows, paths and anchors",
]
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "eos_token_id": END_TOKEN,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
# With as many value heads as key heads, a wrong pairing of the two would go unseen.
_HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_GAINS = r"(norm(_\d)?\.weight|scale)$"
MOE, HYBRID, HYBRID_MOE = "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"
SMOLLM3, GRANITE, GRANITE_MOE = "smollm3", "granite", "granitemoe"
# llama.cpp's converter drops Granite's head_dim. No multiplier is 1, or could stand for another.
_GRANITE = {
    "head_dim": 16,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.11,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
}
_GRANITE_MOE = _GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 2}
GRANITE_4 = "granitemoehybrid"
GEMMA3, GEMMA4, GPT_OSS = "gemma3_text", "gemma4_text", "gpt_oss"
QWEN4, QWEN4_MOE, QWEN4_EXP = "qwen4_text", "qwen4_moe_text", "qwen4_exp_text"
LFM2, LFM2_MOE, LFM3 = "lfm2", "lfm2_moe", "lfm3"
# Windows are shorter than most trees are deep, and every table and limit is reached in 100 tokens.
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA = {"sliding_window": 5, "final_logit_softcapping": 9.0, "pad_token_id": None}
_GEMMA4 = _GEMMA | {
    "num_hidden_layers": 5,
    "layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING, _FULL],
    "global_head_dim": 48,
    "num_kv_shared_layers": 2,
}
_LFM2 = {
    "num_hidden_layers": 4,
    "layer_types": ["conv", "conv", _FULL, "conv"],
    "head_dim": 16,
    "pad_token_id": None,
}
# The budget is far below the length of a text, and some tokens of a text are the end token.
_QWEN4 = _HYBRID | {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "hc_lowrank": 32,
    "indexer_n_heads": 3,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 24,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "output_gate_type": "sigmoid",
}
_QWEN4_MOE = (
    _QWEN4
    | _EXPERTS
    | {
        "shared_expert_intermediate_size": 48,
        "ple_layer_ids": [3],
        "ple_embed_dim": 128,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 500,
        "split_ngram_parts": 4,
        "eos_token_id": 12,
    }
)
GEMMA4_MOE = {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 64.0,
    "original_max_position_embeddings": 32,
    "beta_fast": 4.0,
}


def longrope(pairs, original=32, kind="longrope"):
    """Phi-3's settings."""
    tables = {
        "short_factor": [1 + n / 10 for n in range(pairs)],
        "long_factor": [1.5 + n for n in range(pairs)],
    }
    return {"original_max_position_embeddings": original, "rope_scaling": {"type": kind} | tables}


_FAMILY_SIZES = {
    GEMMA3: _GEMMA
    | {
        "num_hidden_layers": 3,
        "layer_types": [_SLIDING, _FULL, _SLIDING],
        "query_pre_attn_scalar": 40,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    GEMMA4: _GEMMA4
    | {
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCABULARY,
        "use_double_wide_mlp": True,
    },
    "gemma4_unified_text": _GEMMA4,
    GPT_OSS: {
        "sliding_window": 5,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.2,
        "rope_parameters": YARN | {"truncate": False},
    },
    "mistral": {"sliding_window": 5},
    "ministral": {"sliding_window": 70, "layer_types": [_FULL, _SLIDING]},
    "ministral3": {
        "pad_token_id": None,
        "rope_parameters": YARN
        | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
    },
    "phi3": {"head_dim": 16, "pad_token_id": None},
    SMOLLM3: {"num_hidden_layers": 5, "pad_token_id": None},
    GRANITE: _GRANITE,
    GRANITE_MOE: _GRANITE_MOE,
    "granitemoeshared": _GRANITE_MOE | {"shared_intermediate_size": 64},
    GRANITE_4: _GRANITE
    | {
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 96,
        "position_embedding_type": "rope",
        "mamba_n_heads": 4,
    },
    LFM2: _LFM2 | {"block_multiple_of": 32, "block_ffn_dim_multiplier": 1.5},
    LFM2_MOE: _LFM2 | _EXPERTS | {"num_dense_layers": 1},
    LFM3: _LFM2
    | {"layer_types": ["conv", _SLIDING, _FULL, "conv"], "head_dim": 24, "sliding_window": 5},
    QWEN4: _QWEN4,
    QWEN4_MOE: _QWEN4_MOE,
    QWEN4_EXP: _QWEN4_MOE,
    MOE: _EXPERTS,
    HYBRID: _HYBRID,
    HYBRID_MOE: _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 48},
}


def make_tokenizer(corpus=_CORPUS, size=VOCABULARY):
    """Byte-level BPE, so that many tokens are part of a character."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[START, END],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END, chat_template=TEMPLATE
    )


def _sizes_of(family, **config):
    return copy.deepcopy(_SIZES | _FAMILY_SIZES.get(family, {}) | config)


def make_model(family="llama", seed=0, **config):
    settings = transformers.AutoConfig.for_model(family, **_sizes_of(family, **config))
    return _randomized(transformers.AutoModelForCausalLM, settings, seed)


def make_multimodal(family=HYBRID, **config):
    """A hybrid with a vision tower, as Qwen3.5 is published."""
    text = _sizes_of(family, **config)
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 8,
        "num_heads": 2,
        "patch_size": 2,
    }
    settings = transformers.AutoConfig.for_model(
        family.removesuffix("_text"),
        text_config=text,
        vision_config=vision
        | {"out_hidden_size": text["hidden_size"], "num_position_embeddings": 4},
        tie_word_embeddings=text.get("tie_word_embeddings", False),
    )
    return _randomized(transformers.AutoModelForImageTextToText, settings)


@torch.no_grad()
def _randomized(auto_class, settings, seed=0):
    """Gains and biases are random too: at their usual 1 and 0, ignoring them would go unseen."""
    torch.manual_seed(seed)
    model = auto_class.from_config(settings, dtype=torch.float32)
    zero_centred = settings.model_type.startswith(("qwen3_5", "qwen4", "gemma3"))
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.2)
        elif name.endswith("expert_bias"):
            buffer.normal_(0, 0.2)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            parameter.normal_(0, 1.5 / parameter.shape[-1] ** 0.5)
        elif name.endswith("A_log"):  # some heads forget within a few tokens, and some in hundreds
            parameter.uniform_(-5, 0)
        else:
            gain = re.search(r"linear_attn\.norm\.weight$" if zero_centred else _GAINS, name)
            parameter.normal_(1 if gain else 0, 0.25)
        if settings.model_type.startswith("gemma4") and ".q_norm." in name:
            parameter *= len(parameter) ** -0.5  # this family's scores have no scale but the gains
    return model.eval()


@torch.no_grad()
def make_reciter(tokenizer, *texts):
    """Its layers add nothing, and each token of a text is likeliest after the one before it.

    A text is a list of pieces. Where two texts go on from the same token, the earlier one wins.
    """
    model = make_model()
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    for weight, pieces in enumerate(reversed(texts), 1):
        ids = [token for piece in pieces for token in tokenizer.encode(piece)]
        for token, following in itertools.pairwise(ids):
            model.lm_head.weight[following] += 20 * weight * model.model.embed_tokens.weight[token]
    return model


@torch.no_grad()
def make_cousin(family="llama"):
    """The family's usual model with noise on its weights: often right about it, often wrong."""
    model = make_model(family)  # which seeds the noise too
    for parameter in model.parameters():
        parameter *= 1 + 0.06 * torch.randn_like(parameter)
    return model


def save_model(folder, model=None, dtype=torch.float32, tokenizer=True, **save_options):
    """`tokenizer` is one to save, True for the usual one, or False. Returns the folder."""
    (make_model() if model is None else model).to(dtype).save_pretrained(folder, **save_options)
    if tokenizer:
        (make_tokenizer() if tokenizer is True else tokenizer).save_pretrained(folder)
    return folder
