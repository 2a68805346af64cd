"""Tokenizers for which llama.cpp has no vectors of their own."""

import importlib.util
import json
from pathlib import Path

import gguf
import pytest
import regex
from tiktoken_ext import openai_public
from tokenizers import Regex, pre_tokenizers

from kapitsa._formats.conventions import Conventions
from kapitsa._formats.gguf.container import read_container
from kapitsa._formats.gguf.pre_tokenizers import COMMON
from kapitsa._formats.gguf.vocabulary import read_tokenizer

MORE = ["getHTTPServerÉté ЮжьЯд ǅx", "a.//\n\n/b I'LL We'Ve", "नमस्ते e\u0301A 12345"]


def vectors(llama_cpp):
    path = llama_cpp / "models" / "ggml-vocab-gemma-4.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    return path, texts, path.with_suffix(".gguf.out").read_text().splitlines()


def authors_pattern(name, monkeypatch):
    if name == "gpt-4o":
        monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: {})  # no download
        return openai_public.o200k_base()["pat_str"]
    data = Path(importlib.util.find_spec("mistral_common").origin).with_name("data")
    return json.loads(max(data.glob("tekken*.json")).read_text())["config"]["pattern"]


@pytest.mark.parametrize("name", ["tekken", "gpt-4o"])
def test_text_is_cut_as_its_authors_cut_it(llama_cpp, name, monkeypatch):
    pattern = authors_pattern(name, monkeypatch)
    ours = pre_tokenizers.Split(Regex(COMMON[name].pattern), "isolated")
    for text in vectors(llama_cpp)[1] + MORE:
        assert [word for word, _ in ours.pre_tokenize_str(text)] == regex.findall(pattern, text)


def test_gemmas_vocabulary_in_sentencepiece_form(llama_cpp):
    """Gemma 3's files have scores for merges, and runs of white space as added tokens."""
    path, texts, lines = vectors(llama_cpp)
    metadata = read_container(path)[0]
    names, types = (metadata.get(f"tokenizer.ggml.{key}") for key in ("tokens", "token_type"))
    for token, name in enumerate(names):
        if regex.fullmatch(r"▁{2,}|\n+|\t+", name):
            names[token], types[token] = name.replace("▁", " "), int(gguf.TokenType.USER_DEFINED)
    scores = [-float(token) for token in range(len(names))]
    older = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": scores}
    tokenizer = read_tokenizer(
        metadata.merged(older | {"tokenizer.ggml.merges": []}), {}, Conventions()
    )
    for text, line in zip(texts, lines, strict=True):
        ids = tokenizer.encode(text).ids
        assert ids == [metadata.get("tokenizer.ggml.bos_token_id"), *map(int, line.split())], text
        assert tokenizer.decode(ids) == text
