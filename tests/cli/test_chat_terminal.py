"""kapitsa chat as a person meets it: a process on a pseudo-terminal, whose screen is emulated."""

import json
import os
import re
import sys

import pexpect
import pyte
import pytest

from support.tiny import END, make_reciter, make_tokenizer, save_model

ENTER, ALT_ENTER, UP, LEFT, CTRL_C = "\r", "\x1b\r", "\x1b[A", "\x1b[D", "\x03"
READY = "\x1b[?2004h"  # the editor asks the terminal to mark pastes
REPLY = ["# Title\n\n", "Some **bold** text", " \x1b]0;title\x07", "\n\n- one\n- two"]


class Terminal:
    def __init__(self, folder, *arguments):
        self.folder, self.screen, self.raw = folder, pyte.Screen(100, 200), ""
        self._stream = pyte.Stream(self.screen)
        self.child = pexpect.spawn(
            sys.executable,
            ["-m", "kapitsa", *map(str, arguments)],
            cwd=folder,
            env=os.environ | {"TERM": "xterm", "NO_COLOR": ""},
            encoding="utf-8",
            dimensions=(200, 100),
            timeout=120,
        )
        self.child.delaybeforesend = None

    def wait_for(self, text):
        self.child.expect_exact(text)
        shown = self.child.before + ("" if text is pexpect.EOF else self.child.after)
        self.raw += shown
        self._stream.feed(shown)

    def enter(self, keys):
        self.child.send(keys)
        self.wait_for(READY)

    def questions(self):
        """Those of the conversation so far, which is then cleared."""
        self.enter(f"/save chat.json{ENTER}")
        self.enter(f"/clear{ENTER}")
        messages = json.loads((self.folder / "chat.json").read_text())["messages"]
        (self.folder / "chat.json").unlink()
        return [message["content"] for message in messages if message["role"] == "user"]


def reciting(folder, pieces, last):
    tokenizer = make_tokenizer(size=320 - len(pieces))
    tokenizer.add_tokens(pieces)
    reciter = make_reciter(tokenizer, ["\n", *pieces, last])
    return save_model(folder / "model", reciter, tokenizer=tokenizer)


@pytest.fixture(scope="module")
def terminal(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    terminal = Terminal(folder, "chat", reciting(folder, REPLY, END), "--threads=1")
    terminal.wait_for(READY)
    yield terminal
    terminal.child.sendeof()
    terminal.wait_for(pexpect.EOF)
    assert terminal.child.wait() == 0


def test_a_reply_is_styled_and_commands_nothing(terminal):
    terminal.enter(f"hi{ENTER}")
    lines = [line.strip() for line in terminal.screen.display]
    at = lines.index("Title")
    text = r"Some bold text \x1b]0;title\x07"
    assert lines[at : at + 6] == ["Title", "", text, "", "• one", "• two"]
    assert [terminal.screen.buffer[at + 2][column].bold for column in (0, 5)] == [False, True]
    assert (lines.count("Title"), terminal.screen.title) == (1, "")
    assert terminal.questions() == ["hi"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (f"\x1b[200~one\rtwo\rthree\r\x1b[201~{ENTER}", "one\ntwo\nthree"),
        (f"\x1b[200~  if a:\r\n\r\n\t/exit\x1b[201~{ENTER}", "  if a:\n\n\t/exit"),
        ("one\r\ttwo\rthree\r", "one\n\ttwo\nthree"),  # a terminal that does not mark a paste
        ("one\ntwo\nthree\n", "one\ntwo\nthree"),
        (f"one{ALT_ENTER}two{UP}{LEFT}!{ENTER}", "on!e\ntwo"),
        (f"one\\{ENTER}two{ENTER}", "one\ntwo"),
    ],
)
def test_several_lines_are_one_message(terminal, keys, message):
    terminal.enter(keys)
    assert terminal.questions() == [message]


def test_an_error_or_ctrl_c_leaves_the_chat_as_it_was(terminal):
    terminal.enter(f"one{ENTER}")
    terminal.enter(f"/load nothing{ENTER}")
    terminal.enter(f"dropped{CTRL_C}")
    assert "the conversation is unchanged" in terminal.raw
    assert terminal.questions() == ["one"]


def test_ctrl_c_stops_a_reply_and_the_terminal_is_left_as_it_was(tmp_path):
    line = "and so on " * 100  # again and again, until the terminal is full and holds it up
    model = reciting(tmp_path, [line], line)
    terminal = Terminal(tmp_path, "chat", model, "--no-markdown", "--threads=1")
    terminal.wait_for(READY)
    terminal.child.send(f"hi{ENTER}")
    terminal.wait_for("and so on")
    terminal.enter(CTRL_C)
    assert ("[stopped]" in terminal.raw, "^C" in terminal.raw) == (True, False)
    assert terminal.questions() == ["hi"]
    terminal.child.send(f"/exit{ENTER}")
    terminal.wait_for(pexpect.EOF)
    assert terminal.child.getecho()


def test_a_loaded_text_commands_nothing(terminal):
    message = {"role": "system", "content": "\x1b]0;mine\x07"}
    (terminal.folder / "theirs.json").write_text(json.dumps([message]))
    for entry in ("/load theirs.json", "/system", "/system off"):
        terminal.enter(entry + ENTER)
    assert re.search(r"\\x1b\]0;mine", terminal.raw)
    assert terminal.screen.title == ""
