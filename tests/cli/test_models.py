"""kapitsa pull, list and rm, with a mock hub and a cache of their own."""

import shutil
from pathlib import Path

import pytest

import kapitsa
from kapitsa._core import format_size
from kapitsa._loading.writing import locked
from support.gguf_files import contents_of
from support.mock_hub import REPO, MockHub
from support.tiny import make_model

QUICK = ("--draft=none", "--threads=1", "--kv=f16")


@pytest.fixture
def hub(monkeypatch, tmp_path, home, tiny):
    server = MockHub()
    server.serve_this_process(monkeypatch, tmp_path / "hf")
    server.publish(tiny)
    monkeypatch.chdir(tmp_path)
    yield server
    server.stop()


@pytest.fixture
def pull(kapitsa_command, hub):
    def run(*arguments):
        result = kapitsa_command("pull", *arguments, *QUICK)
        assert result.status == 0, result.err
        return result

    return run


@pytest.fixture
def listed(kapitsa_command):
    def run():
        lines = kapitsa_command("list").out.splitlines()[2:-1]
        return sorted(" ".join(line.split()[:-2]) for line in lines)

    return run


def test_nothing_is_listed_at_first(kapitsa_command, hub):
    assert "no models" in kapitsa_command("list").out


def test_a_pulled_model_is_listed_with_its_sizes_and_needs_no_hub(pull, listed, hub, home):
    out = pull(REPO).out
    assert listed() == [f"{REPO} converted, q8", f"{REPO} download"]
    downloaded = sum(blob.stat().st_size for blob in Path("hf").glob("*/blobs/*"))
    converted = next(home.rglob("*.kap")).stat()
    assert format_size(downloaded) in out
    assert format_size(converted.st_size) in out
    hub.requests = 0
    kapitsa.load(REPO, draft="none", threads=1)
    assert (hub.requests, next(home.rglob("*.kap")).stat().st_ino) == (0, converted.st_ino)


def test_a_download_goes_only_when_that_is_confirmed(kapitsa_command, pull, listed):
    pull(REPO)
    before = listed()
    for answer in (b"", b"\n", b"n\n", b"yesterday\n"):
        result = kapitsa_command("rm", REPO, "--quiet", stdin=answer)
        result.assert_fails_with("add --yes")
        assert f"This removes the download of {REPO}" in result.err
    kapitsa_command("rm", REPO, "missing", "--yes").assert_fails_with("stored for missing")
    assert listed() == before
    assert kapitsa_command("rm", "tiny", stdin=b"y\n").status == 0
    assert (listed(), list(Path("hf").glob("models--*"))) == ([], [])


def test_only_the_named_model_goes(kapitsa_command, pull, listed, tiny):
    """All three have one label, and the two downloads have one commit."""
    pull(REPO)
    shutil.copytree("hf/models--someone--tiny", "hf/models--other--tiny", symlinks=True)
    pull("other/tiny")
    pull(folder := shutil.copytree(tiny, Path("mine/tiny")))
    before = listed()
    assert len(before) == 5
    kapitsa_command("rm", "tiny", "--yes").assert_fails_with("may mean several")
    for name in ("third/tiny", "./tiny", f"{REPO}:Q4_0", f"{REPO}@v2", "mine", "hf"):
        kapitsa_command("rm", name, "--yes").assert_fails_with("nothing is stored")
    assert listed() == before
    kapitsa_command("rm", REPO, "--yes")
    assert listed() == [line for line in before if not line.startswith(REPO)]
    assert kapitsa_command("rm", folder).status == 0
    assert listed() == ["other/tiny converted, q8", "other/tiny download"]
    assert (folder / "model.safetensors").exists()


def test_a_conversion_goes_by_its_listed_name_or_its_lost_source(
    kapitsa_command, pull, listed, tiny
):
    for parent in "ab":
        pull(shutil.copytree(tiny, Path(parent, "model")))
    pull(REPO)
    for source in ("a", "b", "hf"):
        shutil.rmtree(source)
    kapitsa.load(listed()[0].split()[0], draft="none", threads=1)
    for name, left in ((listed()[0].split()[0], 2), (REPO, 1), ("model", 0)):
        assert (kapitsa_command("rm", name).status, len(listed())) == (0, left)


def test_one_quant_goes_without_the_others(kapitsa_command, pull, listed, hub):
    Path("files").mkdir()
    for seed, quant in enumerate(("F32", "F16")):
        contents_of(make_model(seed=seed)).write(Path(f"files/x-{quant}.gguf"))
    hub.publish(Path("files"))
    for quant in ("f32", "x-F32.gguf", "F16"):
        pull(f"{REPO}:{quant}")
    assert f"{REPO}:F32 download" in listed()
    assert kapitsa_command("rm", f"{REPO}:F32", "--yes").status == 0
    assert listed() == [f"{REPO}:F16 converted, q8", f"{REPO}:F16 download"]
    assert len(list(Path("hf").glob("*/blobs/*"))) == 1


def test_one_revision_goes_and_spares_shared_and_linked_files(kapitsa_command, pull, hub, folder):
    hub.tags["v1"] = first = hub.main
    pull(f"{REPO}@v1")
    (folder / "generation_config.json").write_text("{}")
    hub.publish(folder)
    pull(REPO)
    Path("notes.txt").write_text("mine")
    snapshot = Path("hf/models--someone--tiny/snapshots", first)
    (snapshot / "notes.txt").symlink_to(Path("notes.txt").absolute())
    assert kapitsa_command("rm", f"{REPO}@v1", "--yes").status == 0
    assert (snapshot.exists(), Path("notes.txt").read_text()) == (False, "mine")
    hub.requests = 0
    assert "Converting" not in pull(REPO).err
    assert hub.requests == 0


def test_a_model_that_is_being_converted_stays(kapitsa_command, pull, listed, home):
    pull(REPO)
    with locked(next(home.rglob("*.kap"))):
        kapitsa_command("rm", REPO, "--yes").assert_fails_with("being converted")
    assert len(listed()) == 2


@pytest.mark.parametrize("command", [("run", "hi"), ("pull",), ("rm",)])
@pytest.mark.parametrize("name", ["someone/tinny", "./Tiny"])
def test_a_mistyped_name_gets_near_matches(kapitsa_command, pull, command, name):
    pull(REPO)
    result = kapitsa_command(command[0], name, *command[1:])
    result.assert_fails_with(f"Did you mean {REPO}? A hub id has the form owner/model")
