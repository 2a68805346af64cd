import os
import shutil

import pytest
from numpy.testing import assert_array_equal

from support.checkpoints import IDS, logits
from support.gguf_files import contents_of
from support.llms import load
from support.tiny import make_model
from support.trained import save_drafter


@pytest.mark.parametrize("quantize", ["auto", "none", "q4"])
def test_it_writes_what_load_would_cache_and_nothing_else(
    kapitsa_command, tiny, tmp_path, home, quantize
):
    out = tmp_path / "model.kap"
    out.write_text("KAPITSA\0an earlier one")
    result = kapitsa_command("convert", tiny, out, "--quantize", quantize)
    assert (result.status, result.out) == (0, "")
    assert list(tmp_path.iterdir()) == [out]
    load(tiny, quantize=quantize)
    assert out.read_bytes() == next(home.rglob("*.kap")).read_bytes()


def test_a_gguf_file_converts_but_never_onto_itself(kapitsa_command, tmp_path):
    source = contents_of(make_model()).write(tmp_path / "model.gguf").rename(tmp_path / "blob")
    kapitsa_command("convert", source, source).assert_fails_with("not a Kapitsa model")
    assert kapitsa_command("convert", source, tmp_path / "a.kap", "--quantize=none").status == 0
    assert_array_equal(logits(tmp_path / "a.kap"), logits(source))


def test_a_block_drafter_converts_without_its_target(kapitsa_command, tiny, tmp_path):
    folder, out = save_drafter(tmp_path / "drafter", tiny), tmp_path / "drafter.kap"
    assert kapitsa_command("convert", folder, out).err.endswith(", q4\n")
    trees = [
        load(tiny, draft=draft, quantize="q8").generate(IDS, max_tokens=2, rows=8, trace=True)
        for draft in (folder, out)
    ]
    assert trees[0].rounds[0].tree == trees[1].rounds[0].tree
    assert len(trees[0].rounds[0].tree) == 8
    kapitsa_command("run", out, "x").assert_fails_with("is a drafter")


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        (".", "is a folder"),
        ("new/", "is a folder"),
        ("pipe", "or a device"),
        ("no/model.kap", "there is no folder"),
        ("model.gguf", "another format"),
        ("model/model.safetensors", "another format"),
    ],
)
def test_a_bad_destination_is_refused(kapitsa_command, tiny, tmp_path, monkeypatch, out, cause):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny, "model")
    os.mkfifo("pipe")
    kapitsa_command("convert", "model", out).assert_fails_with(cause)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "pipe"]


def test_the_users_files_are_left_alone(kapitsa_command, tiny, tmp_path):
    mine = [tmp_path / name for name in ("notes.kap", "model.kap.lock", "model.kap.partial")]
    for path in mine:
        path.write_text("mine")
    kapitsa_command("convert", tiny, mine[0]).assert_fails_with("not a Kapitsa model")
    assert kapitsa_command("convert", tiny, tmp_path / "model.kap").status == 0
    assert [path.read_text() for path in mine] == ["mine"] * 3


def test_a_link_as_the_output_stays_a_link(kapitsa_command, tiny, tmp_path):
    (link := tmp_path / "link.kap").symlink_to("model.kap")
    assert kapitsa_command("convert", tiny, link).status == 0
    assert link.is_symlink()
    assert (tmp_path / "model.kap").is_file()


def test_a_bad_source_leaves_the_old_file(kapitsa_command, tmp_path):
    out = tmp_path / "model.kap"
    out.write_text("KAPITSA\0an earlier one")
    kapitsa_command("convert", tmp_path / "none", out).assert_fails_with("there is no model")
    kapitsa_command("convert", out, out).assert_fails_with("needs no converting")
    assert out.read_text() == "KAPITSA\0an earlier one"
