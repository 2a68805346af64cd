"""Real processes that are killed, run out of disk, race, or may not write, while they convert."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.llms import load

# Runs the command line. FAULT is what happens when the last tensor is about to be written.
SCRIPT = """
import os, resource, signal, sys
from kapitsa._cli.main import main
from kapitsa._formats.tensors import Tensor

def kill():
    os.kill(os.getpid(), signal.SIGKILL)

def fill_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

def wait():
    print("converting", flush=True)
    sys.stdin.read()

def read(tensor, rows, read=Tensor.read):
    if tensor.name == "model.layers.1.mlp.down_proj.weight":
        globals()[os.environ["FAULT"]]()
    return read(tensor, rows)

if os.environ["FAULT"] != "none":
    Tensor.read = read
sys.exit(main(sys.argv[1:]))
"""
ANNOUNCE_LOCKS = """
import fcntl
fcntl.flock = lambda *arguments, flock=fcntl.flock: (print(flush=True), flock(*arguments))
"""


def start(*arguments, fault="none", script=SCRIPT, **variables):
    return subprocess.Popen(
        [sys.executable, "-c", script, *map(str, arguments)],
        env=os.environ | {"FAULT": fault} | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    errors = process.communicate()[1]
    return process.returncode, errors


@pytest.fixture(params=["the cache", "convert"])
def job(request, tiny, home, tmp_path):
    """A command that converts, and the folder that it writes in."""
    if request.param == "the cache":
        return ("run", tiny, "x", "--max-tokens=1", "--draft=none"), home / "models"
    (tmp_path / "out").mkdir()
    return ("convert", tiny, tmp_path / "out" / "model.kap"), tmp_path / "out"


def assert_holds_only_a_whole_model(folder):
    (path,) = folder.iterdir()
    load(path, quantize="q8")


def test_a_kill_leaves_no_model_and_the_next_run_clears_up(job):
    command, folder = job
    assert finish(start(*command, fault="kill"))[0] == -signal.SIGKILL
    assert sorted(path.suffix for path in folder.iterdir()) == [".lock", ".partial"]
    assert finish(start(*command))[0] == 0
    assert_holds_only_a_whole_model(folder)


def test_a_full_disk_is_named_and_leaves_nothing(job):
    command, folder = job
    status, errors = finish(start(*command, fault="fill_disk"))
    assert (status, list(folder.iterdir())) == (1, [])
    assert errors.splitlines()[-1].endswith("File too large")
    assert f"cannot write {folder}" in errors.splitlines()[-1]


@pytest.mark.parametrize("first_dies", [False, True])
def test_two_processes_at_once_leave_one_whole_model(job, first_dies):
    command, folder = job
    first = start(*command, fault="wait")
    assert first.stdout.readline() == "converting\n"
    second = start(*command, script=ANNOUNCE_LOCKS + SCRIPT)
    assert second.stdout.readline() == "\n"  # it is at the lock
    if first_dies:
        first.kill()
    assert finish(first)[0] == (-signal.SIGKILL if first_dies else 0)
    status, errors = finish(second)
    assert status == 0
    assert ("Converting" in errors) == (first_dies or command[0] == "convert")
    assert_holds_only_a_whole_model(folder)


def test_a_read_only_cache_is_read_and_never_changed(tiny, monkeypatch):
    # Permissions do not bind root, so it becomes nobody, once a first run has imported everything.
    as_nobody = "main([*sys.argv[1:], '--quantize=q8'])\nif os.geteuid() == 0: os.seteuid(65534)\n"
    script = SCRIPT.replace("sys.exit(", as_nobody + "sys.exit(")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        monkeypatch.setenv("KAPITSA_HOME", name)
        (model := folder / "model").mkdir()
        for file in tiny.iterdir():
            (model / file.name).write_bytes(file.read_bytes())
        load(model, quantize="q8")
        (folder / "models").chmod(0o555)
        before = {path: path.read_bytes() for path in (folder / "models").iterdir()}
        for quantize, converts in (("q8", False), ("q4", True)):
            command = ("run", model, "x", "--max-tokens=1", f"--quantize={quantize}")
            status, errors = finish(start(*command, script=script))
            assert (status, "Permission denied" in errors) == (0, converts), errors
        assert {path: path.read_bytes() for path in (folder / "models").iterdir()} == before
