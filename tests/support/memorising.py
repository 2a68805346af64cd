"""Tiny models that know a text by heart, and tokenizers of the common kinds to write it in."""

import json

import tokenizers
import torch
import transformers
from tokenizers import Regex, decoders, pre_tokenizers

from support.tiny import END, START, TEMPLATE, make_model

KINDS = ("gpt2", "lone digits", "gpt4", "sentencepiece")
_GPT4 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_WORDS = (
    "the a tree trees of guess guesses guessed check checked in one pass passes and text it's "
    "small smaller model models next word words large larger keeps right naïve café Anchor ROWS "
    "日本語 日本 中文 模型 文字 한국어 привет 🌲 🌲🌲 🙂 👩\u200d💻 "
    "7 42 2024 1000000 3.14 x2 (f) a_b **bold**"
)
_GAPS = " |" * 12 + ", |. |.\n\n|:\n|\n    |\t|  |\r\n|\u3000|\xa0|"


def mixed_text(random, words):
    """With CJK, emoji, digits and odd white space."""
    gaps, known = _GAPS.split("|"), _WORDS.split()
    return "".join(random.choice(gaps) + random.choice(known) for _ in range(words))


def train_tokenizer(kind, corpus, size, template=TEMPLATE):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=kind == "sentencepiece"))
    special, alphabet = [START, END], pre_tokenizers.ByteLevel.alphabet()
    if kind == "sentencepiece":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps)
        special, alphabet = special + [f"<0x{byte:02X}>" for byte in range(256)], []
    else:
        first = {
            "gpt2": [],
            "lone digits": [pre_tokenizers.Digits(individual_digits=True)],
            "gpt4": [pre_tokenizers.Split(Regex(_GPT4), "isolated")],
        }[kind]
        last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind != "gpt4")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*first, last])
        tokenizer.decoder = decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    definition = json.loads(tokenizer.to_str())
    del definition["added_tokens"][2:]  # the bytes are ordinary tokens
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(definition)),
        eos_token=END,
        chat_template=template,
    )


@torch.no_grad()
def make_memoriser(ids, vocabulary, family="llama", **config):
    """Its head is solved so that each start of `ids` is followed by the next. After any other
    tokens it writes nonsense."""
    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 1}
    model = make_model(family, vocab_size=vocabulary, **(sizes | config))
    ids = torch.tensor(ids)
    states = model.model(ids[None, :-1]).last_hidden_state[0].double()
    wanted = 30 * torch.nn.functional.one_hot(ids[1:], vocabulary).double()
    model.lm_head.weight.copy_((torch.linalg.pinv(states) @ wanted).T)
    return model
