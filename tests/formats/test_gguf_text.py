"""A GGUF file's own tokenizer, chat template and sampling defaults."""

import gguf
import pytest

from kapitsa._formats.gguf.container import read_container
from support.gguf_files import contents_of
from support.llms import load
from support.tiny import END_TOKEN, make_model, make_tokenizer

MESSAGES = [{"role": "user", "content": "naïve  guesses 🌲\n日本語, 12 rows"}]


@pytest.fixture
def contents():
    return contents_of(make_model(), tokenizer=make_tokenizer())


def test_a_chat_is_the_same_as_from_the_original(contents, tiny, tmp_path):
    llm = load(contents.write(tmp_path / "model.gguf"))
    expected = make_tokenizer().apply_chat_template(MESSAGES, add_generation_prompt=True)
    assert llm.tokenize(MESSAGES) == expected["input_ids"]
    ours, theirs = (m.generate(MESSAGES, temperature=9, seed=1) for m in (llm, load(tiny)))
    assert (ours.text, ours.tokens[-1]) == (theirs.text, END_TOKEN)


def test_text_is_normalised_only_if_the_file_says_so(contents, tmp_path):
    for nfc in (False, True):
        contents.metadata["tokenizer.ggml.normalizer.nfc"] = nfc
        llm = load(contents.write(tmp_path / f"{nfc}.gguf"))
        assert (llm.tokenize("cafe\u0301") == llm.tokenize("caf\u00e9")) == nfc


def test_padding_is_never_sampled(contents, tmp_path):
    contents.metadata["tokenizer.ggml.token_type"][300:] = [int(gguf.TokenType.UNUSED)] * 20
    del contents.metadata["tokenizer.ggml.merges"][-20:]
    llm = load(contents.write(tmp_path / "model.gguf"))
    reply = llm.generate([5], temperature=9, seed=1, max_tokens=500, ignore_eos=True)
    assert 290 < max(reply.tokens) < 300


def test_sampling_defaults_come_from_the_file(contents, tmp_path):
    contents.metadata |= {"general.sampling.temp": 0.7, "general.sampling.top_k": 3}
    llm = load(contents.write(tmp_path / "model.gguf"))

    def tokens(**options):
        return llm.generate([5], seed=1, max_tokens=50, ignore_eos=True, **options).tokens

    assert tokens() == tokens(temperature=0.7, top_k=3)
    assert tokens() not in (tokens(temperature=0), tokens(top_k=0))


def test_metadata_reads_as_the_gguf_package_reads_it(contents, tmp_path):
    contents.metadata |= {"a.flag": True, "a.negative": -3, "a.list": [0.5, 2.0], "a.text": "é"}
    path = contents.write(tmp_path / "model.gguf")
    fields = gguf.GGUFReader(path).fields
    expected = {key: field.contents() for key, field in fields.items() if key[:5] != "GGUF."}
    assert read_container(path)[0].values == expected
