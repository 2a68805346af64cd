"""Files as editors and shells save them give the same result, or a message with the cause."""

import codecs
import shutil

import pytest

from kapitsa import KapitsaError
from kapitsa.cli.prompts import read_text
from support.checkpoints import load

TEXT = "Ça va?\n\n  日本語\n"
CHAT = [{"role": "user", "content": "the tree"}]
SAVED = {
    "a mark": lambda text: text.encode("utf-8-sig"),
    "two marks": lambda text: codecs.BOM_UTF8 + text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 BE": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_prompt_file(tmp_path, form):
    (tmp_path / "prompt").write_bytes(SAVED[form](TEXT))
    assert read_text(str(tmp_path / "prompt")) == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("café".encode("cp1252"), "not UTF-8 text: see byte 3"),
        ("plain".encode("utf-16-le"), "may be UTF-16"),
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
def test_every_text_file_of_a_model(tiny, tmp_path, form):
    folder = shutil.copytree(tiny, tmp_path / "model")
    for path in folder.glob("*.json"):
        path.write_bytes(SAVED[form](f"\n\n{path.read_text('utf-8')}\n\n"))
    template = folder / "chat_template.jinja"
    template.write_bytes(SAVED[form](template.read_text("utf-8") + "\n"))
    assert load(folder).tokenize(CHAT) == load(tiny).tokenize(CHAT)
