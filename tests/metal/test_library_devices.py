"""The device that the C interface chooses, in one process after another.

Timed by the real clock, the emulation is slower than the CPU by orders of magnitude.
"""

import ctypes
import itertools
import os

import pytest

from kapitsa import _core
from kapitsa._cli.main import main
from kapitsa._engine import device as choosing
from support import c_api
from support.emulation import counting
from support.llms import load

FASTER = "it was clearly faster than Metal when "


@pytest.fixture(scope="module")
def model_file(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("native") / "model.kap"
    assert main(["convert", str(tiny), str(path), "--quantize", "none"]) == 0
    return path


def open_in_c(path, notes=None):
    """The kind of device, the reason, and whether the GPU was tested or timed."""
    api, llm = c_api.declare(_core.__file__), ctypes.c_void_p()
    options = c_api.NotingOptions(ctypes.sizeof(c_api.NotingOptions), threads=1)
    options.device_notes = notes and os.fsencode(notes)

    def read(getter):
        data, size = ctypes.c_void_p(), ctypes.c_size_t()
        assert getter(llm, data, size) == c_api.OK
        return ctypes.string_at(data, size.value).decode()

    with counting("ran attend_64") as counts:
        assert api.kapitsa_open(os.fsencode(path), options, llm) == c_api.OK
    device, reason = read(api.kapitsa_device), read(api.kapitsa_device_reason)
    api.kapitsa_close(llm)
    return device.split("-")[0], reason, counts["ran attend_64"] > 0


def open_in_python_at_equal_speeds(path):
    choosing._clock_ms = itertools.count(0, 100).__next__
    return load(path, quantize="auto")._runtime.backend.name


def test_a_folder_keeps_the_choice_for_later_processes(emulation, model_file, tmp_path):
    for first in (True, False):
        device, reason, worked = emulation.call(open_in_c, model_file, tmp_path / "a" / "b")
        assert (device, worked) == ("cpu", first)
        assert reason.startswith(FASTER + "the model was first loaded;")


def test_a_host_can_keep_to_the_choice_that_python_made(emulation, model_file, home):
    assert emulation.call(open_in_python_at_equal_speeds, model_file, eager=1).startswith("metal")
    reason = "the CPU was not clearly faster when the model was first loaded"
    assert emulation.call(open_in_c, model_file, home / "devices") == ("metal", reason, False)


def test_without_a_folder_nothing_is_written(emulation, model_file, home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    device, reason, _ = emulation.call(open_in_c, model_file)
    assert device == "cpu"
    assert reason.startswith(FASTER + "this process first loaded the model;")
    assert list(tmp_path.iterdir()) == []


def test_a_folder_that_cannot_be_written_is_named(emulation, model_file):
    device, reason, _ = emulation.call(open_in_c, model_file, model_file / "notes")
    assert device == "cpu"
    assert f"this process first loaded the model ({model_file}/notes/kapitsa-" in reason
    assert ".txt cannot be written)" in reason


def test_the_cpu_takes_over_without_a_temporary_folder(emulation, model_file, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(model_file.parent / "missing"))
    device, reason, _ = emulation.call(open_in_c, model_file)
    assert device == "cpu"
    assert reason.startswith("Metal cannot be used: the self-test has no temporary folder")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [({"no_device": 1}, "there is no GPU"), ({"family": 6}, "lacks simdgroup matrices")],
)
def test_a_host_learns_why_it_has_no_gpu(emulation, model_file, setting, cause):
    device, reason, _ = emulation.call(open_in_c, model_file, **setting)
    assert device == "cpu"
    assert cause in reason
