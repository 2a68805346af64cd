"""A GGUF file's own tokenizer, chat template and sampling defaults."""

import gguf
import pytest

from kapitsa._formats.config import Config
from kapitsa._formats.conventions import Conventions
from kapitsa._formats.gguf.container import read_container
from kapitsa._formats.gguf.pre_tokenizers import COMMON
from kapitsa._formats.gguf.vocabulary import read_tokenizer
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


@pytest.mark.parametrize(
    ("scheme", "stated", "composed"),
    [
        ("gpt-2", None, False),
        ("gpt-2", True, True),
        *((scheme, None, True) for scheme in ("qwen2", "qwen35", "deepseek-r1-qwen", "olmo")),
        ("qwen2", False, False),
    ],
)
def test_text_is_composed_as_by_the_original(contents, tmp_path, scheme, stated, composed):
    contents.metadata["tokenizer.ggml.pre"] = scheme
    if stated is not None:
        contents.metadata["tokenizer.ggml.normalizer.nfc"] = stated
    llm = load(contents.write(tmp_path / "model.gguf"))
    assert (llm.tokenize("cafe\u0301") == llm.tokenize("caf\u00e9")) == composed


def vocabulary(model, names, control=(), **keys):
    types = [3 if name in control else 1 for name in (*names, *control)]
    keys |= {"model": model, "tokens": [*names, *control], "token_type": types}
    metadata = Config({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    return read_tokenizer(metadata, COMMON, Conventions())


@pytest.mark.parametrize(
    ("scheme", "words"),
    [
        ("tekken", ["get", "HTTPs", "'s", " ", "1", "2", "3", "4", ";\n/", "x"]),
        ("gpt-4o", ["get", "HTTPs's", " ", "123", "4", ";\n/", "x"]),
        ("falcon3", ["getHTTPs", "'s", " ", "123", "4", ";\n", "/x"]),
        ("minicpm5", ["getHTTPs", "'s", "  ", "123", "4", ";\n", "/x"]),
        ("poro-chat", ["it's", " 12;", ".\n", "/x", "\u3002"]),
        ("viking", ["it's", " ", "1", "2", ";", ".\n", "/x"]),
        ("seed-coder", ["getHTTPs", "'s", " ", "1", "2", "3", "4", ";", "\n", "/x"]),
        ("deepseek-v3", ["getHTTPs", "'s", " ", "123", "4", ";\n", "/x"]),
        ("deepseek-llm", ["getHTTPs", "'", "s", " ", "1234", ";", "\n", "/", "x"]),
    ],
)
def test_each_pre_tokenizer_cuts_in_its_own_places(scheme, words):
    tokenizer = vocabulary("gpt2", ["a"], pre=scheme, merges=[], add_bos_token=False)
    pieces = tokenizer.pre_tokenizer.pre_tokenize_str(text := "".join(words))
    assert [text[start:end] for _, (start, end) in pieces] == words


def test_sentencepiece_never_merges_text_into_a_control_token():
    keys = {"scores": [0.0] * 4, "add_bos_token": False, "add_space_prefix": False}
    tokenizer = vocabulary("llama", ["<", "s", "<s"], control=["<ss"], **keys)
    tokenizer.encode_special_tokens = True
    assert tokenizer.encode("<ss").ids == [2, 1]


@pytest.mark.parametrize(
    "order",
    [
        {"scores": [-float(n) for n in range(25)]},
        {"scores": [float(n) for n in range(25)]},
        {"scores": [-1000.0] * 25},
        {"scores": [0.0] * 24 + [9.0], "merges": ["a b", "b c"]},
    ],
    ids=["scores", "ranks", "neither", "listed"],
)
def test_merges_keep_their_order_however_a_file_gives_it(order):
    names = [*"abcdefghijklmnopqrstuvw", "ab", "bc"]
    tokenizer = vocabulary("llama", names, add_bos_token=False, add_space_prefix=False, **order)
    assert tokenizer.encode("abc").tokens == ["ab", "c"]


def test_phi_3s_tokens_take_the_white_space_after_them():
    control = ["<|assistant|>", "<|end|>", "<|placeholder1|>", "<|endoftext|>"]
    tokenizer = vocabulary("llama", ["▁", "\n"], control, scores=[0.0] * 6, add_bos_token=False)
    assert tokenizer.encode("<|end|>\n<|endoftext|>\n").ids == [3, 5, 0, 1]


def test_gemma_4s_tokenizer_always_has_its_start_token():
    names = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    keys = {"merges": ["▁ a"], "bos_token_id": 259, "add_bos_token": False}
    assert vocabulary("gemma4", names, ["<bos>"], **keys).encode("a a\0").ids == [259, 1, 2, 3]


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
