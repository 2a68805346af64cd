import json
import re
from pathlib import Path

import pytest

import kapitsa
from support.text_files import SAVED
from support.tiny import TEMPLATE


def reply_to(llm, messages):
    text = llm.generate(messages, max_tokens=12).text
    return text, text if text.endswith("\n") else text + "\n"


def test_turns_build_on_each_other_until_cleared(kapitsa_command, tiny):
    llm = kapitsa.load(tiny)
    system = {"role": "system", "content": "be brief"}
    first = [system, {"role": "user", "content": "two\nlines"}]
    text, shown_first = reply_to(llm, first)
    more = {"role": "user", "content": "more"}
    _, shown_second = reply_to(llm, [*first, {"role": "assistant", "content": text}, more])
    _, shown_alone = reply_to(llm, [system, more])
    assert shown_second != shown_alone

    typed = b"two\\\nlines\n\nmore\n/clear\nmore\n/exit\nnever read\n"
    result = kapitsa_command("chat", tiny, "--max-tokens", 12, "--system", "be brief", stdin=typed)
    assert (result.status, result.out) == (0, shown_first + shown_second + shown_alone)


def test_a_bad_option_fails_before_any_message(kapitsa_command, tiny):
    kapitsa_command("chat", tiny, "--min-p", 2).assert_fails_with("min_p")


def test_a_conversation_past_the_context_is_an_error(kapitsa_command, tiny):
    result = kapitsa_command("chat", tiny, "--max-context", 64, stdin=b"xyz" * 40)
    result.assert_fails_with("too long")
    assert "send a shorter message" in result.err


def test_a_full_context_says_how_to_go_on(kapitsa_command, tiny):
    flags = ("--max-context", 64, "--ignore-eos")
    result = kapitsa_command("chat", tiny, *flags, stdin=b"hi\n/clear\nhi\nmore\n")
    assert result.err.count("context of 64 tokens is full: type /clear") == 2
    result.assert_fails_with("context of 64; type /clear")


def test_commands_are_not_sent_to_the_model(kapitsa_command, tiny):
    result = kapitsa_command("chat", tiny, "--max-tokens", 2, stdin=b"/help\n/claer\n/\n")
    assert (result.status, result.out) == (0, "")
    assert "start over" in result.err
    assert result.err.count("unknown command /") == 2


@pytest.fixture
def chat(kapitsa_command, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*lines, model=tiny, flags=()):
        typed = "".join(f"{line}\n" for line in lines).encode()
        return kapitsa_command("chat", model, "--max-tokens=4", "--threads=1", *flags, stdin=typed)

    return run


def saved(name="chat.json", roles=("system", "user")):
    messages = json.loads(Path(name).read_text("utf-8"))["messages"]
    return [message["content"] for message in messages if message["role"] in roles]


def test_a_mistyped_command_with_arguments_is_caught(chat):
    result = chat("/sytem be brief", "/clear all", "/tmp is full", "/save chat.json")
    assert (result.out, saved()) == ("", [])
    assert "did you mean /system?" in result.err
    assert result.err.count("start it with //") == 3


def test_a_command_with_punctuation_is_caught_and_can_be_sent_as_advised(chat):
    typed = ["/system: be brief", "/think=off", "/?", "/"]
    result = chat(*typed, *(f"/{line}" for line in typed), "/ 2", "/save chat.json")
    assert (result.err.count("unknown command"), saved()) == (4, [*typed, "/ 2"])


def test_a_message_can_start_with_a_slash(chat):
    chat("//tmp is full", "//exit", "/etc/hosts", "// a comment", "/* too */", "/save chat.json")
    assert saved() == ["/tmp is full", "/exit", "/etc/hosts", "// a comment", "/* too */"]


def test_the_system_message_changes_without_losing_the_turns(chat):
    lines = ["a", "/system one", "/system two", "/system", "/save 1", "/clear", "/save 2"]
    assert "\ntwo\n" in chat(*lines, "b", "/system off", "/save 3").err
    assert [saved(name) for name in "123"] == [["two", "a"], ["two"], ["b"]]


def test_think_reaches_the_template(chat, folder):
    switch = "{% if enable_thinking %}think hard, and for long {% endif %}"
    (folder / "chat_template.jinja").write_text(switch + TEMPLATE)
    lines = ["a", "/clear", "/think", "a", "/clear", "/think off", "a"]
    usual, on, off = re.findall(r"(\d+) prompt tokens", chat(*lines, model=folder).err)
    assert int(on) > int(off) == int(usual)
    chat("/think on").assert_fails_with("thinking cannot be switched")


def test_a_loaded_conversation_goes_on_as_it_would_have(chat):
    whole = chat("/system naïve", "one", "/save 'my chat.json'", "two")
    resumed = chat("/load my chat.json", "two", "/save my chat.json")
    assert whole.out == chat("/system naïve", "one").out + resumed.out
    assert saved("my chat.json") == ["naïve", "one", "two"]


@pytest.mark.parametrize("form", SAVED)
def test_an_edited_conversation_loads(chat, form):
    text = json.dumps([{"role": "user", "content": "é"}], ensure_ascii=False, indent=1)
    Path("mine").write_bytes(SAVED[form](text))
    chat("/load mine", "/save chat.json")
    assert saved() == ["é"]


def test_save_loses_no_file(chat):
    chat("one", "/save other.json")
    Path("notes.txt").write_text("mine")
    Path("link").symlink_to("notes.txt")
    Path("more.json").write_text('{"messages": [], "notes": "mine"}')
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for name in (*before, "."):
        chat("two", f"/save {name}").assert_fails_with("not an earlier save")
    chat("/load other.json", "/clear", "/save other.json").assert_fails_with("not an earlier save")
    chat("/save no/chat.json").assert_fails_with("cannot write")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_saving_again_keeps_a_file_private(chat):
    Path("chat.json").touch(0o600)
    chat("one", "/save chat.json", "two", "/save chat.json")
    assert (saved(), Path("chat.json").stat().st_mode & 0o777) == (["one", "two"], 0o600)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("mine", "not JSON"),
        ("{}", "no list of messages"),
        ('[{"role": "king", "content": ""}]', "the role of message 1"),
        ('[{"role": "user"}]', "the content of message 1"),
    ],
)
def test_only_a_conversation_loads(chat, text, cause):
    Path("file").write_text(text)
    chat("/load file").assert_fails_with(cause)
