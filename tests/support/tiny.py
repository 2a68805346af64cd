"""Tiny models with every parameter random, written by transformers."""

import tokenizers
import torch
import transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

START, END = "<|im_start|>", "<|im_end|>"
END_TOKEN = 1
VOCABULARY = 320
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


def make_model(family="llama", seed=0, **config):
    """Gains and biases are random too: at their usual 1 and 0, ignoring them would go unseen."""
    torch.manual_seed(seed)
    settings = transformers.AutoConfig.for_model(family, **(_SIZES | config))
    model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(0, 1.5 / parameter.shape[-1] ** 0.5)
            else:
                parameter.normal_(1 if name.endswith("norm.weight") else 0, 0.25)
    return model.eval()


def save_model(folder, model=None, dtype=torch.float32, tokenizer=True, **save_options):
    """`tokenizer` is one to save, True for the usual one, or False. Returns the folder."""
    (make_model() if model is None else model).to(dtype).save_pretrained(folder, **save_options)
    if tokenizer:
        (make_tokenizer() if tokenizer is True else tokenizer).save_pretrained(folder)
    return folder
