"""The bytes that each token adds to a text.

With these, C++ matches stop strings inside a round, and a stream's text costs the same for each
token however long it has become.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import tokenizers

from kapitsa._chat.reply.formats import markers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def token_bytes(tokenizer: tokenizers.Tokenizer, stored: Sequence[bytes] = ()) -> list[bytes]:
    """By id. Special tokens add nothing, except those that mark reasoning and tool calls.

    `stored` is what this gave when the model was converted, and saves nearly all of the time. Added
    tokens are spelled anew, since that release may have known fewer markers.
    """
    added = tokenizer.get_added_tokens_decoder()
    names = {token: entry.content for token, entry in added.items()}
    if len(stored) != tokenizer.get_vocab_size():
        stored, names = (), {token: name for name, token in tokenizer.get_vocab().items()}
    kept = markers({entry.content for entry in added.values()})
    special = {t for t, entry in added.items() if entry.special and entry.content not in kept}
    spellings = [*stored, *[b""] * (max(names, default=-1) + 1 - len(stored))]
    defined = range(len(stored)) or sorted(names)
    spell = _speller(tokenizer, next((token for token in defined if token not in special), 0))
    for token, name in names.items():
        spellings[token] = b"" if token in special else spell(token, name)
    return spellings


def strips_first_space(tokenizer: tokenizers.Tokenizer) -> bool:
    """Whether decoding drops a space at the start, which encoding put there."""
    steps = _decoder_steps(tokenizer)
    if "Metaspace" in steps:
        return bool(steps["Metaspace"].get("prepend_scheme") != "never")
    return not steps or bool(steps.get("Strip", {}).get("start"))


def _decoder_steps(tokenizer: tokenizers.Tokenizer) -> dict[str, Any]:
    decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else None
    steps = [] if decoder is None else decoder.get("decoders", [decoder])
    return {step["type"]: step for step in steps}


def byte_alphabet() -> dict[str, int]:
    """GPT-2's: a printable byte stands for itself, and the others take the letters from 256 up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(b): b for b in printable} | {chr(256 + n): b for n, b in enumerate(others)}


def _speller(tokenizer: tokenizers.Tokenizer, ordinary: int) -> Callable[[int, str], bytes]:
    """Tokens that are part of a character cannot go through `decode`, which would replace them."""
    steps = _decoder_steps(tokenizer)
    alphabet = byte_alphabet() if "ByteLevel" in steps else {}
    letters, to_bytes = frozenset(alphabet), str.maketrans(alphabet)
    lead = len(tokenizer.decode([ordinary]))

    def spell(token: int, name: str) -> bytes:
        if letters and letters.issuperset(name):
            return name.translate(to_bytes).encode("latin-1")
        if "ByteFallback" in steps and (match := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(match[1])
        # After another token, because the first one in a text may lose its space.
        text: str = tokenizer.decode([ordinary, token], skip_special_tokens=False)
        return text[lead:].encode()

    return spell
