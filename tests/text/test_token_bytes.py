"""The bytes of a text's tokens, joined, are what the tokenizer decodes."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, normalizers, pre_tokenizers

from kapitsa._chat.prompt.token_bytes import strips_first_space, token_bytes
from kapitsa._loading.hub import fetch
from support.memorising import train_tokenizer
from support.tiny import SMOL, make_tokenizer

ADDED = ["<think>", " two words", "日本", "\n\n", "<é▁ü>"]
PIECES = [*ADDED, "<|im_end|>", "</s>", " ", "  ", "the", " tree", "é", "🌲", "<0x41>"]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=6), max_size=10).map("".join)


def sentencepiece():
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁"), ("r", "e")]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theré"]
    names += ["".join(pair) for pair in merges]
    vocabulary = {name: token for token, name in enumerate(names)}
    model = tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens(names[:3])
    return tokenizer


def llama2():
    tokenizer = sentencepiece()
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def metaspace():
    tokenizer = sentencepiece()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


MAKERS = {
    "smollm2": lambda: tokenizers.Tokenizer.from_file(str(fetch(SMOL) / "tokenizer.json")),
    "byte-level": lambda: make_tokenizer().backend_tokenizer,
    "llama2": llama2,
    "metaspace": metaspace,
}


@pytest.fixture(scope="module", params=MAKERS)
def spelled(request):
    tokenizer = MAKERS[request.param]()
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in ADDED])
    return tokenizer, token_bytes(tokenizer)


def joined(tokenizer, table, ids):
    text = b"".join(table[token] for token in ids).decode(errors="replace")
    return text.removeprefix(" ") if strips_first_space(tokenizer) else text


@given(TEXTS)
def test_an_encoded_text_is_spelled_as_it_is_decoded(spelled, text):
    tokenizer, table = spelled
    ids = tokenizer.encode(" the" + text).ids
    assert joined(tokenizer, table, ids) == tokenizer.decode(ids)


def test_every_token_is_spelled_as_it_is_decoded(spelled):
    tokenizer, table = spelled
    assert len(table) == tokenizer.get_vocab_size()
    pairs = [[tokenizer.token_to_id("e"), token] for token in range(len(table))]
    texts = [(b"e" + spelling).decode(errors="replace") for spelling in table]
    assert texts == tokenizer.decode_batch(pairs)


def test_a_stored_table_is_taken_but_for_added_tokens_and_only_if_it_fits(spelled):
    tokenizer, table = spelled
    added = tokenizer.get_added_tokens_decoder()
    stored = [b"stored"] * len(table)
    expected = [table[token] if token in added else b"stored" for token in range(len(table))]
    assert token_bytes(tokenizer, stored) == expected
    assert token_bytes(tokenizer, stored[1:]) == table


@given(st.lists(st.integers(0, 319), max_size=12))
def test_bytes_that_are_no_character_are_replaced_alike(byte_level, ids):
    tokenizer, table = byte_level
    assert joined(tokenizer, table, ids) == tokenizer.decode(ids)


@pytest.fixture(scope="module")
def byte_level():
    tokenizer = make_tokenizer().backend_tokenizer
    return tokenizer, token_bytes(tokenizer)


def test_ids_without_a_token_add_nothing():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 3}, []))
    tokenizer.decoder = decoders.ByteLevel()
    assert token_bytes(tokenizer) == [b"a", b"", b"", b"b"]


@pytest.mark.parametrize("kind", ["gpt2", "sentencepiece"])
def test_a_marker_keeps_its_text_though_it_is_special(kind):
    tokenizer = train_tokenizer(kind, ["a tree"], 300).backend_tokenizer
    tokenizer.add_special_tokens(["<|tool_call>", "<|other>"])
    assert token_bytes(tokenizer)[-2:] == [b"<|tool_call>", b""]
