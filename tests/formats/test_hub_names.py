"""The ways to name a model, on the hub or among those that are stored."""

import shutil

import huggingface_hub
import pytest
import torch
from numpy.testing import assert_array_equal

from kapitsa._cli.main import main
from kapitsa._loading import hub_names
from kapitsa._loading.mtp_file import find_mtp_file
from support.checkpoints import INDEX, edit_json, edit_tensors, logits, refusal
from support.gguf_files import contents_of
from support.mock_hub import REPO
from support.tiny import make_model

FILES = [
    *("X-Q4_K_M.gguf", "X-UD-Q4_K_M.gguf", "X-Q5_K_M-imat.gguf", "X-Q6_K_L.gguf", "X-imatrix.gguf"),
    *("X-4B-it-Q4_0.gguf", "X.i1-IQ4_XS.gguf", "X-Q2_K-imatrix.gguf", "a-F16.gguf", "bb-F16.gguf"),
    *(f"{kind}-X-Q4_0.gguf" for kind in ("mtp", "dflash", "dspark", "eagle3", "mmproj")),
    *("MTP/X-Q8_0.gguf", "BF16/X-BF16-00001-of-00002.gguf", "BF16/X-BF16-00002-of-00002.gguf"),
]


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("a/b@main", "a/b"),
        ("a/b@refs/pr/3", "a/b@refs%2Fpr%2F3"),
        ("a/b:Q4_0@v1.0", "a/b@v1.0:Q4_0"),
        ("hf.co/a/b:Q4_K_M", "a/b:Q4_K_M"),
        ("hf://a/b", "a/b"),
        ("https://huggingface.co/a/b/?library=x#usage", "a/b"),
        ("https://huggingface.co/a/b?show_file_info=b-Q4_0.gguf", "a/b:b-Q4_0.gguf"),
        ("https://huggingface.co/a/b/tree/v2", "a/b@v2"),
        ("https://huggingface.co/a/b/tree/main/Q8_0", "a/b:Q8_0"),
        ("https://huggingface.co/a/b/blob/main/config.json", "a/b"),
        (
            "https://hf.co/a/b/resolve/refs%2Fpr%2F3/c/d.gguf?download=true",
            "a/b@refs%2Fpr%2F3:c/d.gguf",
        ),
        ("https://example.com/a/b", None),
        ("a/b@x@y", None),
        ("a/b.gguf", None),
    ],
)
def test_each_spelling_of_a_hub_id(given, meant):
    parsed = hub_names.parse(given)
    assert (parsed and str(parsed)) == meant
    assert meant is None or hub_names.parse(meant) == parsed


@pytest.mark.parametrize(
    ("quant", "meant"),
    [
        ("q4_k_m", ["X-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["X-UD-Q4_K_M.gguf"]),
        ("Q5_K_M", ["X-Q5_K_M-imat.gguf"]),
        ("Q2_K", ["X-Q2_K-imatrix.gguf"]),
        ("Q4_0", ["X-4B-it-Q4_0.gguf"]),
        ("mtp-X-Q4_0.gguf", ["mtp-X-Q4_0.gguf"]),
        ("BF16", ["BF16/X-BF16-00001-of-00002.gguf"]),
        ("F16", ["a-F16.gguf", "bb-F16.gguf"]),
        ("Q6_K", []),
        ("Q8_0", []),
        ("imatrix", ["X-Q2_K-imatrix.gguf"]),
    ],
)
def test_a_quant_means_a_model_and_never_a_sidecar(quant, meant):
    assert hub_names.matching_gguf(FILES, quant) == meant


def test_each_choice_that_is_offered_means_its_file():
    for model in hub_names.gguf_models(FILES):
        assert hub_names.matching_gguf(FILES, hub_names.short_name(FILES, model)) == [model]


@pytest.mark.parametrize("quant", ["", ":F32"])
def test_a_revision_is_kept_apart_from_main(folder, hub, quant):
    expected = []
    for seed in range(2):
        edit_tensors(folder, {"model.norm.weight": torch.full([64], 1.0 + seed)})
        path = contents_of(make_model(seed=seed)).write(folder / "x-F32.gguf")
        expected.append(logits(path if quant else folder))
        hub.publish(folder)
        hub.tags.setdefault("refs/pr/1", hub.main)
    for _ in ("online", "from the cache"):
        hub.requests = 0
        assert_array_equal(logits(f"{REPO}@refs/pr/1{quant}"), expected[0])
        assert_array_equal(logits(f"hf.co/{REPO}{quant}"), expected[1])
        assert_array_equal(logits(f"{REPO}@{hub.tags['refs/pr/1']}{quant}"), expected[0])
    assert hub.requests == 0
    assert "no such branch, tag or commit" in refusal(f"{REPO}@v9{quant}")


def test_only_a_snapshot_that_was_main_stands_in_for_it(folder, hub, home, expected, caplog):
    def failing(call):
        hub.failures = [400]
        return call(REPO)

    original = (folder / "model.safetensors").read_bytes()
    edit_tensors(folder, {"model.norm.weight": torch.ones(64)})
    hub.publish(folder)
    hub.tags["other"] = hub.main
    (folder / "model.safetensors").write_bytes(original)
    hub.publish(folder)
    first = hub.main
    logits(f"{REPO}@other")
    assert "cannot be downloaded" in failing(refusal)

    logits(REPO)
    edit_tensors(folder, {"model.norm.weight": torch.zeros(64)})
    hub.publish(folder)
    huggingface_hub.hf_hub_download(REPO, "config.json")  # an update that broke off
    assert_array_equal(failing(logits), expected)
    assert f"using commit {first[:8]}" in caplog.text


def test_a_gguf_repository_may_have_a_config(folder, hub):
    (folder / "model.safetensors").unlink()
    path = contents_of(make_model()).write(folder / "x-F32.gguf")
    hub.publish(folder)
    assert f"load {REPO}:QUANT, with one of F32" in refusal(REPO)
    assert_array_equal(logits(f"{REPO}:F32"), logits(path))


@pytest.mark.parametrize("head", ["mtp-x-F32.gguf", "mtp-other-F32.gguf"])
def test_the_hub_is_asked_once_for_an_mtp_head(hub, tmp_path, head):
    (folder := tmp_path / "repository").mkdir()
    contents_of(make_model()).write(folder / "x-F32.gguf")
    (folder / head).write_text("head")
    hub.publish(folder)
    found = find_mtp_file(f"hf.co/{REPO}:F32")
    assert (found or "").endswith(head) == ("other" not in head)
    hub.requests = 0
    assert find_mtp_file(f"{REPO}:F32") == found
    assert hub.requests == 0


def test_a_model_loads_by_the_name_that_the_cache_lists(folder, expected, tmp_path, capsys):
    source = shutil.copytree(folder, tmp_path / "a" / "My Model")
    rounded = logits(source, quantize="q8")
    logits(source)
    main(["cache"])
    name = "My_Model"
    assert f"\n{name} " in capsys.readouterr().out
    assert_array_equal(logits(name), expected)
    assert_array_equal(logits(name, quantize="auto"), rounded)
    assert "load the original" in refusal(name, quantize="q4")
    logits(shutil.copytree(source, tmp_path / "b" / source.name))
    assert "several models are stored" in refusal(name)


def test_an_index_may_name_an_absent_vision_file_or_other_shards(sharded, expected):
    names = {"model.norm.weight": "model-00001-of-00099.safetensors"}
    shards = {f"w{n}": path.name for n, path in enumerate(sharded.glob("*.safetensors"))}
    for weight_map in (shards | {"vision_tower.proj.weight": "vision.safetensors"}, names):
        edit_json(sharded / INDEX, weight_map=weight_map)
        assert_array_equal(logits(sharded), expected)
