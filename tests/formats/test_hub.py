"""Loading by hub id, from a mock hub, each time in a process of its own."""

import json
import subprocess
import sys

import pytest
import torch

from support.checkpoints import IDS, edit_json, edit_tensors, logits
from support.gguf_files import contents_of
from support.mock_hub import REPO
from support.tiny import make_model, make_tokenizer

PROGRAM = f"""
import sys, kapitsa
try:
    llm = kapitsa.load(sys.argv[1], draft="none", quantize="none", threads=1)
except kapitsa.KapitsaError as error:
    print(error)
    sys.exit(3)
llm.tokenize([dict(role="user", content="needs the tokenizer and the template")])
print(llm.logits({IDS})[-1].tolist())
"""


@pytest.fixture
def run(hub, home, tmp_path):
    def run(repo=REPO, status=0, **settings):
        """The last logits or, for another status, the error."""
        result = subprocess.run(
            [sys.executable, "-c", PROGRAM, repo],
            env=hub.environment(tmp_path / "hf") | settings,
            capture_output=True,
            text=True,
        )
        assert result.returncode == status, result.stdout + result.stderr
        (line,) = result.stdout.splitlines()
        return line if status else json.loads(line)

    return run


def downloaded(hub):
    return sorted(name for name, _ in hub.downloads)


@pytest.mark.parametrize("layout", ["folder", "sharded"])
def test_only_what_is_needed_is_fetched_and_then_loads_offline(request, layout, hub, run, expected):
    folder = request.getfixturevalue(layout)
    needed = sorted(path.name for path in folder.iterdir())
    for name in ("README.md", "pytorch_model.bin", "consolidated.safetensors", "model.onnx"):
        (folder / name).write_text(name)
    hub.publish(folder)
    assert run() == expected[-1].tolist()
    assert downloaded(hub) == needed
    hub.stop()
    assert run(**({"HF_HUB_OFFLINE": "1"} if layout == "sharded" else {})) == expected[-1].tolist()


def test_a_file_that_the_repository_lacks_is_not_sought_again(folder, hub, run):
    (folder / "generation_config.json").unlink()
    hub.publish(folder)
    first, requests = run(), hub.requests
    assert run() == first
    assert hub.requests == requests


def test_a_template_that_another_program_skipped_is_fetched(folder, hub, run, tmp_path):
    hub.publish(folder)
    first = run()
    next((tmp_path / "hf").rglob("chat_template.jinja")).unlink()
    assert run() == first


def test_a_dropped_connection_resumes_within_the_file(folder, hub, run, expected):
    # The client keeps whole pieces of 10 MiB, so a spare tensor makes the file longer than one.
    edit_tensors(folder, {"model.rotary_emb.table": torch.zeros(3 << 20)})
    hub.publish(folder)
    hub.cut_after["model.safetensors"] = 11 << 20
    assert run() == expected[-1].tolist()
    starts = [first for name, first in hub.downloads if name == "model.safetensors"]
    assert len(starts) == 2
    assert starts[1] > 0


def test_a_failed_download_goes_on_from_the_shards_it_has(sharded, hub, run, expected):
    hub.publish(sharded)
    last = max(path.name for path in sharded.glob("*.safetensors"))
    hub.after_download = lambda name: name.endswith(".safetensors") and hub.forbidden.add(last)
    assert "is gated" in run(status=3)
    hub.forbidden, hub.downloads, hub.after_download = set(), [], lambda _: None
    assert run() == expected[-1].tolist()
    assert downloaded(hub) == [last]


def test_a_push_during_the_download_does_not_mix_revisions(folder, hub, run, expected):
    hub.publish(folder)
    edit_tensors(folder, {"model.norm.weight": torch.zeros(64)})
    hub.after_download = lambda name: name == "tokenizer.json" and hub.publish(folder)
    assert run() == expected[-1].tolist()


@pytest.mark.parametrize(("kind", "name"), [("mamba", "MambaForCausalLM"), ("bert", "BertModel")])
def test_an_unknown_architecture_is_refused_before_its_weights_come(folder, hub, run, kind, name):
    edit_json(folder / "config.json", model_type=kind, architectures=[name])
    hub.publish(folder)
    message = run(status=3)
    assert f"unknown architecture {name}" in message
    assert ("For embedding and reranking models" in message) == (kind == "bert")
    assert downloaded(hub) == ["config.json"]


def test_an_unknown_repository_is_named(run):
    message = run("someone/absent", status=3)
    assert message.startswith("someone/absent is not a folder here")
    assert "the hub has no such model" in message


def test_a_model_never_fetched_cannot_load_offline(hub, run):
    assert "offline" in run(status=3, HF_HUB_OFFLINE="1").lower()
    assert hub.requests == 0


@pytest.fixture
def ggufs(hub, tmp_path):
    """A repository in which only the Q4_K_M and Q8_0 files are real. The second is in parts."""
    (folder := tmp_path / "repository" / "Q8_0").mkdir(parents=True)
    contents = contents_of(make_model(), tokenizer=make_tokenizer())
    contents.write(folder.parent / "tiny-Q4_K_M.gguf")
    contents.write(folder / "tiny-Q8_0.gguf", split_max_tensors=12)
    for name in ("tiny-UD-Q4_K_M", "tiny-Q4_K_S", "mmproj-Q4_K_M", "a-F16", "b-F16"):
        (folder.parent / f"{name}.gguf").write_text("not to be fetched")
    hub.publish(folder.parent)
    return folder.parent


@pytest.mark.parametrize(("quant", "pattern"), [("q4_k_m", "tiny-Q4_K_M.gguf"), ("Q8_0", "Q8_0/*")])
def test_a_gguf_model_is_fetched_alone_and_then_loads_offline(hub, run, ggufs, quant, pattern):
    files = sorted(ggufs.glob(pattern))
    assert run(f"{REPO}:{quant}") == logits(files[0])[-1].tolist()
    assert [ggufs / name for name, _ in hub.downloads] == files
    hub.requests = 0
    assert run(f"{REPO}:{files[0].name}") == logits(files[0])[-1].tolist()
    assert hub.requests == 0


@pytest.mark.parametrize(
    ("suffix", "choices"),
    [
        ("", "Q4_K_M, Q4_K_S, Q8_0, UD-Q4_K_M"),
        (":Q6_K", "Q4_K_M, Q4_K_S, Q8_0"),
        (":F16", "a-F16.gguf, b-F16.gguf"),
    ],
)
def test_an_unclear_gguf_request_lists_the_choices(hub, run, ggufs, suffix, choices):
    assert choices in run(REPO + suffix, status=3)
    assert hub.downloads == []
