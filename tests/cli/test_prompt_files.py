"""However a prompt was saved, it gives the same text, or a message with the cause."""

import re

import pytest

from kapitsa import KapitsaError
from kapitsa._cli.prompts import read_text
from support.text_files import SAVED

TEXT = "Ça va?\n\n  日本語\n"


@pytest.mark.parametrize("form", SAVED)
def test_a_prompt_file(tmp_path, form):
    (tmp_path / "prompt").write_bytes(SAVED[form](TEXT))
    assert read_text(str(tmp_path / "prompt")) == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("café".encode("cp1252"), "not UTF-8 text: see byte 3"),
        ("日本 a".encode("utf-16-le")[2:] * 2, "not UTF-"),
        (b"plain\0text", "may be UTF-16"),
        (TEXT.encode("utf-16")[:-1], "not UTF-16 text"),
    ],
)
def test_a_prompt_file_that_would_need_a_guess(tmp_path, data, cause):
    (tmp_path / "prompt").write_bytes(data)
    with pytest.raises(KapitsaError, match=cause):
        read_text(str(tmp_path / "prompt"))


def test_blank_lines_around_a_message_are_not_part_of_it(kapitsa_command, tiny):
    def tokens(text, *flags):
        errors = kapitsa_command("run", tiny, "--max-tokens=1", *flags, stdin=text).err
        return int(errors.rpartition(" prompt tokens")[0].split()[-1])

    assert tokens(b"\r\n \n  the tree\n\n \n") == tokens(b"  the tree") > tokens(b"the tree")
    assert tokens(b"the tree\n\n", "--raw") == tokens(b"the tree\n", "--raw") + 1


@pytest.mark.parametrize("form", SAVED)
def test_messages_piped_to_chat(kapitsa_command, tiny, form):
    def chat(data):
        result = kapitsa_command("chat", tiny, "--max-tokens=9", stdin=data)
        return result.status, result.out, re.findall(r"\d+ prompt tokens", result.err)

    text = "Ça va?\n/clear\n日本語\n"
    assert chat(SAVED[form](text)) == chat(text.encode())


@pytest.mark.parametrize(
    "arguments",
    [
        lambda mark: [mark + "hi"],
        lambda mark: ["hi", "--system", mark + "be brief"],
        lambda mark: ["hi", "--json-schema", mark + '{"type": "array"}'],
    ],
    ids=["prompt", "system", "schema"],
)
def test_an_argument_that_a_shell_took_from_a_file(kapitsa_command, tiny, arguments):
    marked, clean = (
        kapitsa_command("run", tiny, *arguments(mark), "--max-tokens=9") for mark in ("\ufeff", "")
    )
    assert (marked.status, marked.out) == (0, clean.out)
