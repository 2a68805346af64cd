"""Real vocabularies and the real Qwen3.5 template, from llama.cpp's tree."""

import pytest
import transformers

from kapitsa._chat.prompt.token_bytes import token_bytes
from kapitsa._chat.prompt.tokenizer import Tokenizer
from kapitsa._engine.python_tools import tool_set
from kapitsa._formats.conventions import Conventions
from kapitsa._formats.gguf.container import read_container
from kapitsa._formats.gguf.vocabulary import read_settings
from kapitsa._models.gguf import read_tokenizer
from kapitsa._models.registry import gguf_family
from support.replies import Model

LLAMA, QWEN = gguf_family("llama")[1], gguf_family("qwen35")[1]
VOCABULARIES = (
    *("qwen35", "qwen2", "llama-bpe", "llama-spm", "gpt-2", "gemma-4", "phi-3"),
    *("deepseek-coder", "deepseek-llm", "starcoder", "command-r", "mpt"),
)
TOOL = {"type": "function", "function": {"name": "tide", "description": "<Ærø> & more"}}
TOOL["function"]["parameters"] = {"type": "object", "properties": {}}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"day": 2, "at": ["é"]}}}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi", "reasoning_content": "A greeting."},
    {"role": "user", "content": " When is high water? "},
    {"role": "assistant", "content": "", "reasoning_content": "Look it up.", "tool_calls": [CALL]},
    {"role": "tool", "content": "06:15"},
]


def vocabulary(llama_cpp, name):
    return llama_cpp / "models" / f"ggml-vocab-{name}.gguf"


@pytest.mark.parametrize("name", VOCABULARIES)
def test_the_tokenizer_vectors(llama_cpp, name):
    path = vocabulary(llama_cpp, name)
    # llama.cpp does not compose accents, where some of the originals do.
    metadata = read_container(path)[0].merged({"tokenizer.ggml.normalizer.nfc": False})
    tokenizer = read_tokenizer(metadata, LLAMA, Conventions())
    separator = "\n__ggml_vocab_test__\n"
    inputs = path.with_suffix(".gguf.inp").read_bytes().decode()
    texts = inputs.removesuffix(separator).split(separator)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    spellings = token_bytes(tokenizer)
    for text, line in zip(texts, lines, strict=True):
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        assert ids == [int(word) for word in line.split()], text
        lead = " " if name in ("llama-spm", "phi-3") and text else ""
        assert b"".join(spellings[token] for token in ids).decode() == lead + text


@pytest.mark.parametrize("listed", [True, False])
def test_gemma_4s_vocabulary_as_ollama_stores_it(llama_cpp, listed):
    usual = read_container(vocabulary(llama_cpp, "gemma-4"))[0]
    family, gguf = gguf_family("gemma4")
    ranks = list(map(float, range(len(usual.get("tokenizer.ggml.tokens")))))
    keys = {"model": "llama", "pre": "gemma4", "scores": ranks} | ({} if listed else {"merges": []})
    ollama = usual.merged({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    text = "The ferry left the north pier at 06:15.\n\n  Die Fähre fällt aus.<turn|>"
    ours, theirs = (read_tokenizer(each, gguf, family.text) for each in (ollama, usual))
    assert ours.encode(text).ids == theirs.encode(text).ids


@pytest.fixture(scope="module")
def qwen(llama_cpp):
    metadata = read_container(vocabulary(llama_cpp, "qwen35"))[0]
    tokenizer = read_tokenizer(metadata, QWEN, text := Conventions(QWEN.end_tokens))
    settings = read_settings(metadata, tokenizer, text)
    template = (llama_cpp / "models" / "templates" / "Qwen3.5-4B.jinja").read_text()
    ours = Tokenizer(tokenizer.to_str(), template, settings.special_tokens)
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template
    )
    return ours, theirs, settings


def test_both_of_qwens_end_tokens_end_a_reply(qwen):
    _, theirs, settings = qwen
    assert set(theirs.convert_ids_to_tokens(settings.end_tokens)) == {"<|im_end|>", "<|endoftext|>"}


@pytest.mark.parametrize(
    "options", [{}, {"enable_thinking": True, "tools": [TOOL]}, {"enable_thinking": False}]
)
def test_the_qwen3_5_template(qwen, options):
    ours, theirs, settings = qwen
    variables = {name: value for name, value in options.items() if name != "tools"}
    encoded = ours.encode_chat(
        MESSAGES, variables, tool_set(options.get("tools"), None, None).tools
    )
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True, **options)
    assert encoded.ids == expected["input_ids"]
    reply = "So.\n</think>\n\nAt 06:15."
    parts = ("So.", "At 06:15.") if options.get("enable_thinking", True) else ("", reply)
    read = Model(ours, settings.end_tokens[0]).read(reply, start=encoded.start)
    assert (read.reasoning, *read.items) == parts
