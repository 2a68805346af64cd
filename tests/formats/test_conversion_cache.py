"""Converted files are reused, and never stale, damaged or half written."""

import os
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
import torch
from numpy.testing import assert_array_equal

from kapitsa import KapitsaError, _core
from kapitsa._formats.tensors import Tensor
from kapitsa._loading import convert
from support.checkpoints import edit_json, edit_tensors, flip_byte, logits, refusal
from support.llms import load
from support.tiny import make_tokenizer

NORM = "model.norm.weight"


@pytest.fixture
def conversions(monkeypatch):
    calls, uncounted = [], convert.convert

    def counted(*arguments):
        calls.append(arguments)
        uncounted(*arguments)

    monkeypatch.setattr(convert, "convert", counted)
    return calls


def suffixes_in(home):
    return sorted(path.suffix for path in home.glob("models/*"))


def test_each_precision_is_converted_once(folder, home, conversions):
    first = [logits(folder, quantize=quantize) for quantize in ("none", "q8", "q4")]
    again = [logits(folder, quantize=quantize) for quantize in ("none", "auto", "q4")]
    assert_array_equal(again, first)
    assert len(conversions) == 3
    assert suffixes_in(home) == [".kap"] * 3


def test_loads_at_the_same_time_share_one_conversion(folder, home, conversions, expected):
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(logits, [folder] * 4)), [expected] * 4)
    assert len(conversions) == 1
    assert suffixes_in(home) == [".kap"]


def test_changed_weights_of_the_same_size_and_date_are_noticed(folder, home):
    edit_tensors(folder, {NORM: torch.ones(64)})
    path = folder / "model.safetensors"
    old, before = path.stat(), logits(folder)
    edit_tensors(folder, {NORM: -torch.ones(64)})
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_ino) == (old.st_size, old.st_ino)
    assert_array_equal(logits(folder), -before)
    assert suffixes_in(home) == [".kap"]


def test_a_changed_config_is_noticed(folder, tmp_path):
    before = logits(folder)
    edit_json(folder / "config.json", rms_norm_eps=0.5)
    assert not np.array_equal(logits(folder), before)
    assert_array_equal(logits(folder), logits(shutil.copytree(folder, tmp_path / "fresh")))


def test_a_changed_tokenizer_or_template_is_noticed(folder):
    before = load(folder).tokenize("the tree")
    other = make_tokenizer(["zzz yyy"])
    other.backend_tokenizer.save(str(folder / "tokenizer.json"))
    assert load(folder).tokenize("the tree") == other.encode("the tree") != before
    (folder / "chat_template.jinja").write_text("zzz")
    assert load(folder).tokenize([{"role": "user", "content": "a"}]) == other.encode("zzz")


def test_a_checkpoint_that_lost_its_weights_is_not_served(folder):
    load(folder)
    (folder / "model.safetensors").unlink()
    assert "has no model.safetensors" in refusal(folder)


def test_another_converter_converts_again(folder, conversions, monkeypatch):
    load(folder)
    monkeypatch.setattr(convert, "CONVERTER_VERSION", convert.CONVERTER_VERSION + 1)
    load(folder)
    assert len(conversions) == 2


@pytest.mark.parametrize("part", ["header", "spec", "settings", "tokenizer", "head", "directory"])
def test_a_damaged_file_is_rebuilt(folder, home, part):
    load(folder)
    (path,) = home.rglob("*.kap")
    whole = path.read_bytes()
    definition = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).to_str()
    places = {
        "header": 0,
        "spec": whole.index(b"layers="),
        "settings": whole.index(b"end_tokens"),
        "tokenizer": whole.index(zlib.compress(definition.encode())) + 50,
        "head": -10_000,
        "directory": -1,
    }
    flip_byte(path, places[part])
    load(folder)
    assert path.read_bytes() == whole


@pytest.mark.parametrize("kept", [0, 10, 100_000, -1])
def test_a_truncated_file_is_rebuilt(folder, home, kept):
    load(folder)
    (path,) = home.rglob("*.kap")
    whole = path.read_bytes()
    path.write_bytes(whole[:kept])
    load(folder)
    assert path.read_bytes() == whole


def test_a_lack_of_memory_does_not_convert_again(folder, conversions, monkeypatch):
    def exhausted(*_):
        raise KapitsaError("out of memory")

    load(folder)
    monkeypatch.setattr(_core, "EngineBuilder", exhausted)
    assert refusal(folder) == "out of memory"
    assert len(conversions) == 1


def test_a_failed_conversion_leaves_nothing(folder, home):
    edit_tensors(folder, {NORM: torch.full((64,), torch.nan)})
    assert NORM in refusal(folder)
    assert suffixes_in(home) == []


def when_reading(monkeypatch, name, action):
    read = Tensor.read

    def hooked(tensor, rows):
        if tensor.name == name:
            action()
        return read(tensor, rows)

    monkeypatch.setattr(Tensor, "read", hooked)


def test_an_interrupted_conversion_leaves_nothing(folder, home, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    when_reading(monkeypatch, NORM, interrupt)
    with pytest.raises(KeyboardInterrupt):
        load(folder)
    assert suffixes_in(home) == []


def test_a_checkpoint_that_changes_under_conversion_is_refused(folder, home, monkeypatch):
    when_reading(monkeypatch, NORM, lambda: edit_json(folder / "config.json", rms_norm_eps=0.5))
    assert "changed while it was being converted" in refusal(folder)
    assert suffixes_in(home) == []


def test_a_model_just_at_the_memory_limit_loads_and_is_not_converted_above_it(
    folder, home, monkeypatch, conversions
):
    weights = load(folder)._runtime.model.weight_bytes
    shutil.rmtree(home)
    monkeypatch.setattr(_core, "usable_memory", lambda root: weights - 1)
    assert "too large" in refusal(folder)
    assert len(conversions) == 1
    monkeypatch.setattr(_core, "usable_memory", lambda root: weights)
    load(folder)


def test_an_unwritable_cache_gets_a_notice(folder, home, expected, caplog):
    home.write_text("a file in the way, which stops root too")
    assert_array_equal(logits(folder), expected)
    assert "converting without a cache" in caplog.text


def test_having_nowhere_to_write_is_an_error(folder, home, monkeypatch):
    home.touch()
    monkeypatch.setattr("tempfile.tempdir", str(home))
    assert "KAPITSA_HOME" in refusal(folder)


def test_progress_goes_to_stderr_and_only_while_converting(folder, capfd):
    capfd.readouterr()
    load(folder)
    out, err = capfd.readouterr()
    assert out == ""
    assert "Converting model" in err
    load(folder)
    assert capfd.readouterr() == ("", "")


def test_quantising_unasked_gets_a_notice_when_it_is_done(folder, tmp_path, caplog):
    load(shutil.copytree(folder, tmp_path / "asked"), quantize="q8")
    assert caplog.text == ""
    for _ in range(2):
        load(folder, quantize="auto")
        assert caplog.text.count("runs as q8") == 1
