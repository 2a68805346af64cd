"""Escape codes from a model are spelled out on a terminal, and unchanged in a pipe."""

import sys

import pytest

from support.checkpoints import edit_json
from support.tiny import END, make_reciter, make_tokenizer, save_model

CODE, SHOWN = "\x1b]0;title\x07", r"\x1b]0;title\x07"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tokenizer = make_tokenizer(size=319)
    tokenizer.add_tokens([CODE])
    reciter = make_reciter(tokenizer, ["\n", CODE, END])
    return save_model(tmp_path_factory.mktemp("escapes"), reciter, tokenizer=tokenizer)


@pytest.fixture
def on_terminal(kapitsa_command, monkeypatch):
    def run(*arguments, **options):
        for stream in (sys.stdout, sys.stderr):
            monkeypatch.setattr(stream, "isatty", lambda: True)
        result = kapitsa_command(*arguments, **options)
        return result.out + result.err

    return run


@pytest.mark.parametrize("command", [["run", "hi"], ["chat"], ["explain", "hi"]])
def test_a_reply(on_terminal, model, command):
    shown = on_terminal(command[0], model, *command[1:], stdin=b"hi\n")
    assert (CODE in shown, SHOWN in shown) == (False, True)


def test_a_pipe_gets_the_reply_as_it_is(kapitsa_command, model):
    assert kapitsa_command("run", model, "hi").out.rstrip("\n") == CODE


def test_an_error_that_quotes_a_models_file(on_terminal, folder):
    (folder / "chat_template.jinja").write_text(f"{{{{ raise_exception('{CODE}') }}}}")
    shown = on_terminal("run", folder, "hi")
    assert (CODE in shown, SHOWN in shown) == (False, True)
    edit_json(folder / "config.json", model_type=CODE)
    assert CODE not in on_terminal("run", folder, "hi")
