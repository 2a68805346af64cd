"""Escape codes from a model are spelled out on a terminal, and unchanged in a pipe."""

import re
import subprocess
import sys

import pytest

from kapitsa._cli import reply
from support.batches import sampled_rows, write_rows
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


@pytest.mark.parametrize("quiet", [False, True])
def test_a_long_prompt_has_a_bar_with_the_time_left(on_terminal, tiny, monkeypatch, quiet):
    monkeypatch.setattr(reply, "_SECONDS_WORTH_A_BAR", 0)
    monkeypatch.setenv("TERM", "xterm")
    shown = on_terminal("run", tiny, "xyz" * 300, "--max-tokens=1", *["--quiet"] * quiet)
    assert bool(re.search(r"Reading the prompt.*/9\d\d.* tokens, 0:00:\d\d left", shown)) != quiet


def test_quiet_leaves_only_the_result(kapitsa_command, folder, home, tmp_path, caplog):
    source = write_rows(tmp_path / "in", sampled_rows(1))
    for command, *arguments in (
        ("run", "hi", "--max-tokens=4"),
        ("chat", "--max-tokens=4"),
        ("batch", source, tmp_path / "out"),
        ("convert", tmp_path / "model.kap"),
    ):
        quiet = kapitsa_command(command, folder, *arguments, "--quiet", stdin=b"hi\n")
        assert (quiet.status, quiet.err, caplog.text) == (0, "", "")
        usual = kapitsa_command(command, folder, *arguments, stdin=b"hi\n")
        assert (usual.out, bool(usual.err)) == (quiet.out, True)
    kapitsa_command("run", folder, "hi", "-q", "--min-p=2").assert_fails_with("min_p")


def test_only_chat_pays_for_its_editor_and_markdown():
    program = "import sys, kapitsa._cli.main; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"prompt_toolkit", "markdown_it"} & set(modules) == set()
