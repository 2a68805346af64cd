"""A job that is stopped and run again gives the results of one that ran in one go."""

import fcntl
import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from kapitsa._batch.answerer import Answerer
from kapitsa._batch.output import Output
from support.batches import choices, read_lines, sampled_rows, write_rows
from support.checkpoints import EMBEDDING, edit_tensors, read_tensors
from support.tiny import TEMPLATE

ROWS = sampled_rows(80)  # more than are in flight at once
KILLED_AFTER_TEN = """
import os, sys
from kapitsa._batch.output import Output
from kapitsa._cli.main import main

def write(self, result, write=Output.write):
    write(self, result)
    if self.done == 10:
        os.kill(os.getpid(), 9)

Output.write = write
main(sys.argv[1:])
"""
WITH_LITTLE_SPACE = """
import resource, sys
from kapitsa._cli.main import main

resource.setrlimit(resource.RLIMIT_FSIZE, ({0}, {0}))
main(sys.argv[1:])
"""


@pytest.fixture
def source(tmp_path):
    return write_rows(tmp_path / "in", ROWS[:6])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def batch(kapitsa_command, tiny, source, out):
    return lambda *flags, model=tiny: kapitsa_command("batch", model, source, out, *flags)


def without_timing(path):
    """All that a line holds, but for what depends on the clock or on its neighbours."""
    lines = {line["id"]: line for line in read_lines(path)}
    for line in lines.values():
        body = line["response"]["body"]
        del line["job"]["started"], body["created"]
        del body["usage"]["speculation"], body["usage"]["prompt_tokens_details"]
    return lines


def test_a_killed_job_does_only_what_is_missing(batch, tiny, source, out):
    write_rows(source, ROWS)
    command = [sys.executable, "-c", KILLED_AFTER_TEN, "batch", tiny, source, out, "--threads=1"]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    kept = out.read_bytes()
    assert "70 rows done | 10 done before" in batch("--threads=1", "--draft=none").err
    assert out.read_bytes().startswith(kept)
    assert len(choices(out)) == len(ROWS)
    resumed = without_timing(out)
    out.unlink()
    assert batch("--threads=1").status == 0
    assert resumed == without_timing(out)


def test_a_job_that_runs_out_of_space_names_the_file_and_can_go_on(batch, tiny, source, out):
    batch()
    whole, room = choices(out), out.stat().st_size // 2
    out.unlink()
    command = [sys.executable, "-c", WITH_LITTLE_SPACE.format(room), "batch", tiny, source, out]
    errors = subprocess.run(command, check=False, capture_output=True, text=True).stderr
    assert errors.splitlines()[-1] == f"kapitsa: error: cannot write {out}: File too large"
    assert 0 < len(choices(out)) < len(whole)
    assert batch().status == 0
    assert choices(out) == whole


@pytest.mark.parametrize(
    "tear",
    [
        lambda data: data[:-1],
        lambda data: data[:-30],
        lambda data: data[: len(data) // 2] + bytes(99),
        lambda data: data[:5],
        lambda data: data[:99],
        lambda data: b"".join(data.splitlines(keepends=True)[::2]),
    ],
    ids=["no line end", "cut", "zeros", "first bytes", "first line", "removed"],
)
def test_a_torn_or_removed_line_is_done_again(batch, out, tear):
    batch()
    whole = choices(out)
    out.write_bytes(tear(out.read_bytes()))
    assert batch().status == 0
    assert choices(out) == whole


def test_a_finished_job_is_left_alone_and_keeps_its_status(batch, source, out):
    write_rows(source, [*ROWS[:2], "broken"])
    batch().assert_fails_with("1 of 3 rows failed")
    before = out.read_bytes()
    batch().assert_fails_with("line 3: the row is not JSON")
    assert out.read_bytes() == before


def test_another_job_is_refused_and_changes_nothing(batch, source, out, folder):
    batch()
    out.write_bytes(before := out.read_bytes()[:-9])
    batch("--quantize=q4").assert_fails_with("came from precision q8, not q4")
    batch("--top-k=3").assert_fails_with("other options")
    batch("--max-context=99").assert_fails_with("other options")
    embedding = read_tensors(folder / "model.safetensors")[EMBEDDING]
    embedding[300, 0] += 1
    edit_tensors(folder, {EMBEDDING: embedding})
    batch(model=folder).assert_fails_with("another model")
    for rows in (ROWS[:5], ROWS[:7], [*ROWS[:5], ROWS[5] | {"top_k": 1}]):
        write_rows(source, rows)
        batch().assert_fails_with("another input")
    assert out.read_bytes() == before


def test_a_copy_of_the_model_is_the_same_model(batch, out, folder):
    batch()
    out.write_bytes(out.read_bytes()[:-9])
    assert batch(model=folder).status == 0
    (folder / "chat_template.jinja").write_text(TEMPLATE + ".")
    batch("--chat-template", folder / "chat_template.jinja").assert_fails_with("another model")
    batch(model=folder).assert_fails_with("another model")


def test_the_same_weights_with_another_tokenizer_are_another_model(batch, folder):
    batch(model=folder)
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"normalizer": {"type": "NFD"}}))
    batch(model=folder).assert_fails_with("another model")


OPENAIS = '{"id": "batch_req_1", "custom_id": "r0", "response": {}, "error": null}'


@pytest.mark.parametrize(
    "text",
    [
        "my notes",
        "\0\0",
        OPENAIS.replace("_1", "_ab1")[:40],
        "my\nnotes\n",
        '{"id": "x"}\n',
        OPENAIS,
        OPENAIS + "\n",
        None,
    ],
)
def test_somebody_elses_file_is_not_touched(batch, source, out, text):
    shutil.copy(source, out) if text is None else out.write_text(text)
    before = out.read_bytes()
    result = batch()
    result.assert_fails_with("not the output of kapitsa batch")
    assert "delete" not in result.err
    assert out.read_bytes() == before


def test_a_whole_line_is_not_taken_for_a_torn_one(batch, source, out):
    batch()
    lines = out.read_bytes()
    out.write_bytes(before := lines + b'{"note": "mine"}\n')
    batch().assert_fails_with("not the output of kapitsa batch at line 7")
    assert out.read_bytes() == before
    out.write_bytes(before := lines.splitlines()[0])
    batch("--quantize=q4").assert_fails_with("came from precision q8")
    assert out.read_bytes() == before


def test_damage_before_the_last_line_is_refused(batch, out):
    batch()
    lines = out.read_bytes().splitlines(keepends=True)
    out.write_bytes(b"".join([lines[0], lines[1][:50] + b"\n", *lines[2:]]))
    batch().assert_fails_with("line 2 of")
    out.write_bytes(lines[0] * 2)
    batch().assert_fails_with("more than one job")


@pytest.mark.parametrize(
    "edit",
    [
        lambda data: data + b"my note\n",
        lambda data: data + b"my note",
        lambda data: data[:-1] + b" my note",
        lambda data: data[:-30] + b" my note\n",
    ],
)
def test_only_a_tear_of_our_own_is_erased(batch, out, edit):
    batch()
    out.write_bytes(before := edit(out.read_bytes()))
    batch().assert_fails_with("is not JSON: mend it")
    assert out.read_bytes() == before


def test_a_job_that_cannot_start_leaves_no_file_and_removes_none(batch, out):
    batch(model="./none").assert_fails_with("no model")
    assert not out.exists()
    out.touch()
    batch(model="./none").assert_fails_with("no model")
    assert out.exists()


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"backend": "metal"}, "the backend metal, not cpu-"),
        ({"build": "0"}, "another build"),
        ({"build": "0", "model": "0"}, "with weights that differ"),
    ],
)
def test_another_engine_needs_a_flag(batch, out, other, cause):
    batch()
    whole, lines = choices(out), read_lines(out)[:3]
    before = write_rows(out, [line | {"job": line["job"] | other} for line in lines]).read_bytes()
    refused = batch()
    refused.assert_fails_with(cause)
    refused.assert_fails_with("--allow-mixed")
    batch("--allow-mixed", "--top-k=3").assert_fails_with("other options")
    assert out.read_bytes() == before
    assert "3 rows done | 3 done before" in batch("--allow-mixed").err
    assert "0 rows done | 6 done before" in batch("--allow-mixed").err
    assert choices(out) == whole


def test_a_worker_with_another_engine_needs_the_flag(batch, monkeypatch):
    def answer(self, *arguments, answer=Answerer.answer):
        self.job = replace(self.job, backend="metal")
        answer(self, *arguments)

    monkeypatch.setattr(Answerer, "answer", answer)
    batch().assert_fails_with("the workers differ, and one has the backend metal")
    assert batch("--allow-mixed").status == 0


def test_the_output_of_version_0_1_0_can_be_finished(batch, out):
    samples = Path(__file__).parents[1] / "samples"
    out.write_bytes(before := (samples / "batch-0.1.0.jsonl").read_bytes())
    batch(model=samples / "version-1.kap").assert_fails_with("--allow-mixed")
    assert batch("--allow-mixed", "--quantize=q4").status == 1
    assert out.read_bytes() == before
    assert batch("--allow-mixed", model=samples / "version-1.kap").status == 0
    assert out.read_bytes().startswith(before)
    assert len(choices(out)) == 6


def test_the_flag_does_not_admit_a_model_of_another_name(batch, out, folder):
    batch()
    line = read_lines(out)[0]
    write_rows(out, [line | {"job": line["job"] | {"build": "0", "model": "0"}}])
    batch("--allow-mixed", model=folder.rename(folder.with_name("other"))).assert_fails_with(
        "another model"
    )


def test_two_jobs_cannot_share_an_output(batch, out):
    with out.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        batch().assert_fails_with("another job is writing")


def test_an_input_that_changes_stops_the_job(batch, source, monkeypatch):
    monkeypatch.setattr(Output, "begin", lambda *_: write_rows(source, ROWS[:3]))
    batch().assert_fails_with("was changed during the job")


def test_a_template_sees_the_day_on_which_the_job_started(batch, out, folder):
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%d %B %Y, %H') }}" + TEMPLATE)
    batch(model=folder)
    first, *rest = read_lines(out)
    first["job"]["started"] = "1999-12-31T23:00:00-11:00"
    out.write_text(json.dumps(first) + "\n")
    batch(model=folder)
    dated = choices(out)
    assert {line["job"]["started"] for line in read_lines(out)} == {first["job"]["started"]}

    (folder / "chat_template.jinja").write_text("31 December 1999, 23" + TEMPLATE)
    out.unlink()
    batch(model=folder)
    for line in rest:
        name, today = line["custom_id"], line["response"]["body"]["choices"]
        assert today != dated[name] == choices(out)[name]
