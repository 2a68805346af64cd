import json
import os
import re
import signal
import subprocess
import sys

import pytest

import kapitsa
from kapitsa._cli.main import main
from kapitsa._cli.prompts import Question
from support.memorising import make_memoriser
from support.tiny import SMOL, make_tokenizer, save_model

TEXT = "naïve trees\nof guesses"
SHORT = ("--max-tokens", 24, "--ignore-eos")


def expected(folder, prompt, **options):
    text = kapitsa.load(folder).generate(prompt, max_tokens=24, ignore_eos=True, **options).text
    return text if text.endswith("\n") else text + "\n"


def user(text):
    return [{"role": "user", "content": text}]


def test_text_goes_to_stdout_and_a_line_of_statistics_ends_stderr(kapitsa_command, tiny):
    result = kapitsa_command("run", tiny, TEXT, *SHORT, "--draft", tiny, "--rows", 4)
    assert (result.status, result.out) == (0, expected(tiny, user(TEXT)))
    pattern = r"\[24 tokens \(length\) \| [\d.]+ tok/s \| [\d.]+ tokens per round \| [1-9]\d* of"
    assert re.match(pattern, result.err.splitlines()[-1])


@pytest.mark.parametrize("command", ["run", "explain"])
def test_a_prediction_is_read_from_a_file(kapitsa_command, tmp_path, command):
    tokenizer, text = make_tokenizer(), " the large one keeps\nthose that are right"
    ids = tokenizer.encode("a") + tokenizer.encode(text)
    model = save_model(tmp_path / "model", make_memoriser(ids, len(tokenizer)))
    (tmp_path / "old.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    flags = ("--raw", "--draft", "none", "--quantize", "none", "--max-tokens", len(ids) - 1)
    arguments = (command, model, "a", *flags, "--rows", 64, "--prediction")
    result = kapitsa_command(*arguments, tmp_path / "old.txt")
    assert result.out == text + "\n"
    summary = {
        "run": f"{len(ids) - 2}.00 tokens per round",
        "explain": f"prediction: {len(ids) - 3}",
    }
    assert summary[command] in result.err
    kapitsa_command(*arguments, tmp_path / "absent.txt").assert_fails_with("cannot read")


def test_the_statistics_say_why_nothing_was_drafted(kapitsa_command, tiny):
    assert "turned off" in kapitsa_command("run", tiny, TEXT, *SHORT, "--no-speculate").err
    assert "no drafter" in kapitsa_command("run", tiny, TEXT, *SHORT, "--draft", "none").err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_file_or_a_pipe_gives_the_same_prompt(
    kapitsa_command, tiny, tmp_path, encoding, line_end
):
    data = (TEXT + "\n").replace("\n", line_end).encode(encoding)
    (tmp_path / "prompt.txt").write_bytes(data)
    outputs = {
        kapitsa_command("run", tiny, *SHORT, "--file", tmp_path / "prompt.txt").out,
        kapitsa_command("run", tiny, *SHORT, stdin=data).out,
        kapitsa_command("run", tiny, *SHORT, "-", stdin=data).out,
    }
    assert outputs == {expected(tiny, user(TEXT))}


def test_files_go_before_the_question(kapitsa_command, tiny, tmp_path):
    (tmp_path / "notes").write_bytes(b"\xef\xbb\xbfthe tree\r\n\r\n")
    files = ("--file", tmp_path / "notes", "--file", "-")
    result = kapitsa_command("run", tiny, "why?", *files, *SHORT, stdin=b"of guesses\n")
    assert result.out == expected(tiny, user("the tree\n\nof guesses\n\nwhy?"))


@pytest.fixture
def pipe(monkeypatch):
    """The writing end of standard input."""
    monkeypatch.setattr("kapitsa._cli.piped.PAUSE_SECONDS", 0.01)
    reading, writing = os.pipe()
    with os.fdopen(reading) as stdin, os.fdopen(writing, "wb", buffering=0) as writer:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield writer


@pytest.mark.parametrize("data", [b"", b"\n", b"the notes\n", "the notes\r\n".encode("utf-16")])
@pytest.mark.parametrize("closed", [True, False])
def test_waiting_input_joins_the_question(tiny, pipe, capsys, data, closed):
    def reply(question):
        assert main(["run", str(tiny), question, "--max-tokens=20"]) == 0
        return capsys.readouterr().out

    expected = reply("the notes\n\nwhy?" if data.strip() else "why?")
    pipe.write(data)
    if closed:
        pipe.close()
    assert reply("why?") == expected


@pytest.mark.parametrize("command", ["run", "explain"])
def test_input_that_comes_too_late_is_an_error(tiny, pipe, capsys, monkeypatch, command):
    def prompt(*arguments, prompt=Question.prompt):
        return (prompt(*arguments), pipe.write(b"the notes"))[0]

    monkeypatch.setattr(Question, "prompt", prompt)
    assert main([command, str(tiny), "why?", "--max-tokens=1"]) == 1
    assert "--file -" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    "option",
    [
        {"top_k": 2},
        {"top_p": 0.3},
        {"min_p": 0.5},
        {"seed": 8},
        {"temperature": 0.2},
        {"repetition_penalty": 3.0},
        {"presence_penalty": -4.0},
        {"frequency_penalty": -4.0},
    ],
    ids=str,
)
def test_each_sampling_flag_takes_effect(kapitsa_command, tiny, option):
    usual = {"temperature": 1.0, "seed": 7}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (usual | option).items()]
    out = kapitsa_command("run", tiny, *flags, TEXT, *SHORT).out
    assert out == expected(tiny, user(TEXT), **(usual | option))
    assert out != expected(tiny, user(TEXT), **usual)


def test_raw_and_system_shape_the_prompt(kapitsa_command, tiny):
    assert kapitsa_command("run", tiny, TEXT, *SHORT, "--raw").out == expected(tiny, TEXT)
    messages = [{"role": "system", "content": "be brief"}, *user(TEXT)]
    result = kapitsa_command("run", tiny, TEXT, *SHORT, "--system", "be brief")
    assert result.out == expected(tiny, messages)


def test_a_reply_can_be_held_to_json(kapitsa_command, tiny, tmp_path):
    schema = json.dumps({"enum": ["north", "south"]})
    answer = kapitsa_command("run", tiny, "Where?", "--json-schema", schema).out
    assert json.loads(answer) in ("north", "south")
    assert kapitsa_command("run", tiny, "Where?", "--json", "--max-tokens", 3).out.startswith("{")
    (path := tmp_path / "schema.json").write_text(schema, "utf-8-sig")
    assert kapitsa_command("run", tiny, "Where?", "--json-schema", path).out == answer
    kapitsa_command("run", tiny, "a", "--json-schema", '{"type": 1}').assert_fails_with("schema")


def test_logprobs_and_rounds_are_listed_on_stderr(kapitsa_command, tiny):
    result = kapitsa_command(
        "run", tiny, TEXT, *SHORT, "--logprobs", 2, "--trace", "--no-speculate"
    )
    assert len(re.findall(r"^round \d+: 1 rows", result.err, re.MULTILINE)) == 23
    assert len(re.findall(r"-\d+\.\d{3}\b", result.err)) == 24 * 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([""], "empty"),
        ([], "empty"),
        (["hi", "--file", "-"], "standard input is empty"),
        (["-", "--file", "-"], "only once"),
        (["--file", "no-such-file"], "no-such-file"),
        (["hi", "--temperature", "-1"], "temperature"),
        (["hi", "--top-p", "nan"], "top_p"),
        (["hi", "--top-k", "many"], "--top-k"),
        (["hi", "--rows", "65"], "rows"),
        (["hi", "--rows", "4", "--no-speculate"], "rows"),
        (["hi", "--threads", "0"], "threads"),
        (["hi", "--quantize", "q3"], "q3"),
        (["hi", "--device", "cuda"], "cuda"),
        (["hi", "--temp", "1"], "--temp"),
        (["hi", "--raw", "--system", "x"], "--system"),
        (["hi " * 50, "--max-context", "16"], "too long"),
    ],
)
def test_bad_input_is_one_line_and_a_failure(kapitsa_command, tiny, arguments, cause):
    result = kapitsa_command("run", tiny, *arguments)
    result.assert_fails_with(cause)
    assert result.out == ""


def test_a_prompt_that_is_not_text_is_refused(kapitsa_command, tiny):
    kapitsa_command("run", tiny, stdin=b"caf\xe9").assert_fails_with("not UTF-8")


def start_endless_reply():
    command = [sys.executable, "-m", "kapitsa", "run", SMOL, "Tell a story.", "--ignore-eos"]
    process = subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a runner may ignore it
    )
    assert process.stdout.read(10)  # it streams, or this would wait for thousands of tokens
    return process


def test_ctrl_c_ends_the_command_quietly():
    with start_endless_reply() as process:
        process.send_signal(signal.SIGINT)
        _, err = process.communicate()
    assert process.returncode == 130
    assert b"Traceback" not in err


def test_a_closed_pipe_ends_the_command_quietly():
    with start_endless_reply() as process:
        process.stdout.close()
        err = process.stderr.read()
    assert process.returncode == 141
    assert b"BrokenPipe" not in err
