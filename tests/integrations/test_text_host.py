"""examples/text_host, with the tokenizer library that `make test-text-host` downloads."""

import os

import pytest
import transformers

import kapitsa
from kapitsa._cli.main import main
from support.building import ROOT, attempt, cmake_build, stdout_of
from support.tiny import SMOL

TEXTS = [
    "The capital of France is",
    "def f(x):\n    return  x**2 + 1234\n\n",
    "naïve café 日本語 🌲 — it's   here",
    "<|im_start|>user\nName a river.<|im_end|>\n<|im_start|>assistant\n",
]


@pytest.fixture(scope="module")
def text_host():
    options = [f"-Dkapitsa_DIR={stdout_of('kapitsa', '--cmake-dir').strip()}"]
    options.append(f"-DTOKENIZERS={os.environ['TOKENIZERS']}")
    return cmake_build(ROOT / "examples" / "text_host", "text_host", *options) / "text_host"


def test_it_reads_text_as_transformers_does_and_replies_as_python_does(text_host, tmp_path):
    path = tmp_path / "model.kap"
    assert main(["convert", SMOL, str(path)]) == 0
    llm, tokenizer = kapitsa.load(path), transformers.AutoTokenizer.from_pretrained(SMOL)
    for text in TEXTS:
        result = attempt(text_host, path, text)
        assert result.stderr.decode().split() == ["ids:", *map(str, tokenizer.encode(text))]
        assert (
            result.stdout.decode(errors="replace") == llm.generate(text, max_tokens=32).text + "\n"
        )
