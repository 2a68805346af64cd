"""Mistral's tekken.json: special tokens, and then byte strings in the order of their merging."""

import base64
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from kapitsa._chat.prompt.token_bytes import byte_alphabet
from kapitsa._formats.config import Config
from kapitsa._formats.merges import merges_by_rank

ROLES = {"bos_token": "<s>", "eos_token": "</s>"}
# Early files do not list them.
_FIRST_SPECIAL_TOKENS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)


def tekken_tokenizer(tekken: dict[str, Any], tuned: dict[int, AddedToken]) -> Tokenizer:
    """`tuned` has the added tokens of a tokenizer.json, in which a fine-tune may rename some."""
    config = Config(Config(tekken, "tekken.json").section("config"), "tekken.json")
    first = config.size("default_num_special_tokens", allowed=range(1, 2**16))
    listed = {entry["rank"]: entry["token_str"] for entry in tekken.get("special_tokens") or []}
    listed = listed or dict(enumerate(_FIRST_SPECIAL_TOKENS.split()))
    special = {n: AddedToken(listed.get(n, f"<SPECIAL_{n}>"), special=True) for n in range(first)}
    added = dict(sorted((special | tuned).items()))

    letters = {byte: letter for letter, byte in byte_alphabet().items()}
    used = tekken["vocab"][: max(0, config.size("default_vocab_size") - first)]
    words = {
        base64.b64decode(word["token_bytes"]).decode("latin-1").translate(letters): token
        for word in used
        if (token := first + word["rank"]) not in added
    }
    ids = words | {entry.content: token for token, entry in added.items()}
    if len(ids) != len(words) + len(added) or sorted(ids.values()) != list(range(len(ids))):
        raise ValueError("its tokens repeat, or their ranks have gaps")
    merges = merges_by_rank(sorted(words, key=words.__getitem__))
    tokenizer = Tokenizer(BPE(ids, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(config.get("pattern")), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(list(added.values()))
    return tokenizer
