"""Drafters in GGUF files of their own. tests/peers/ has those of llama.cpp's converter itself."""

import json
import subprocess
import sys

import gguf
import pytest

from support.assistant import assistant_contents, make_assistant
from support.checkpoints import IDS, read_tensors, refusal
from support.draft_scores import drafted, mtp_reference
from support.gguf_files import Contents, contents_of
from support.llms import VOCABULARY, load
from support.mock_hub import REPO, MockHub
from support.mtp_files import mtp_contents
from support.tiny import GEMMA4, HYBRID, make_model, save_model
from support.trained import WINDOW, save_drafter, settings_for

KEYS = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "is_causal": "attention.causal",
    "output_multiplier": "logit_scale",
    "input_embedding_scale": "embedding_scale",
    "block_size": "block_size",
}


def block_contents(settings, tensors):
    tokens = {"tokenizer.ggml.tokens": ["."] * VOCABULARY}
    contents = Contents("dflash", tokens | {"tokenizer.ggml.mask_token_id": 3}, {})
    for key in KEYS.keys() & settings.keys():
        contents.set(KEYS[key], settings[key])
    contents.set("target_layers", [layer + 1 for layer in settings["target_layer_ids"]])
    contents.set("attention.sliding_window", WINDOW)
    contents.set("attention.sliding_window_pattern", [True, False])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    outer = {"fc.weight": "fc.weight", "hidden_norm.weight": "enc.output_norm.weight"}
    for name, tensor in tensors.items():
        own = outer.get(name) or names.get_name(f"model.{name}", (".weight", ".bias"))
        contents.tensors[own] = tensor.numpy(), None
    return contents


@pytest.mark.parametrize(
    "changes", [{}, {"is_causal": False, "output_multiplier": 0.5, "input_embedding_scale": 3.0}]
)
def test_dflash_drafts_as_its_checkpoint_does(targets, tmp_path, changes):
    target, _ = targets()
    folder = save_drafter(tmp_path / "drafter", target, **changes)
    tensors = read_tensors(folder / "model.safetensors")
    contents = block_contents(settings_for(target, "dflash", **changes), tensors)
    path = contents.write(tmp_path / "dflash.gguf")
    assert drafted(target, path) == drafted(target, folder)
    assert "is a drafter" in refusal(path)


@pytest.fixture
def split(targets, tmp_path):
    """A folder with a model's file and its head's, and the two in one file."""
    folder, model = targets(HYBRID)
    head = mtp_reference(read_tensors(folder / "model.safetensors"), model).tensors()
    contents = mtp_contents(model, head)
    whole = contents.write(tmp_path / "whole.gguf")
    contents.tensors = {
        name: tensor
        for name, tensor in contents.tensors.items()
        if name.startswith("blk.4.") or not name.startswith("blk.")
    }
    (both := tmp_path / "both").mkdir()
    contents.write(both / "mtp-Tiny-1B-BF16.gguf")
    contents_of(model).write(both / "Tiny-1B-F32.gguf")
    return both, whole


def test_an_mtp_head_beside_its_model_is_found_and_drafts_as_within_it(split, tiny):
    both, whole = split
    model, head = both / "Tiny-1B-F32.gguf", both / "mtp-Tiny-1B-BF16.gguf"
    assert drafted(model, head) == drafted(model, "mtp") == drafted(whole, "mtp")
    reply = load(model, "auto").generate(IDS, max_tokens=2)
    assert list(reply.stats.first_choices) == ["context", "mtp"]
    assert "for a target of 4 layers, but this one has 2" in refusal(tiny, draft=head)
    assert "has no MTP head" in refusal(model.rename(both / "Tiny-1B-Tuned-F32.gguf"), draft="mtp")


PROGRAM = f"""
import json, kapitsa
for _ in range(2):
    llm = kapitsa.load("{REPO}:F32", threads=1)
    print(json.dumps(list(llm.generate([1], max_tokens=2).stats.first_choices)), flush=True)
    input()
"""


@pytest.mark.extended
@pytest.mark.parametrize("expected", [["context", "mtp"], ["context"]])
def test_the_hub_is_asked_for_a_head_once(split, tmp_path, expected):
    if "mtp" not in expected:
        (split[0] / "mtp-Tiny-1B-BF16.gguf").unlink()
    hub = MockHub()
    hub.publish(split[0])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    environment, requests = hub.environment(tmp_path / "hf"), set()
    try:
        with subprocess.Popen([sys.executable, "-c", PROGRAM], env=environment, **pipes) as process:
            for _ in range(2):
                assert json.loads(process.stdout.readline()) == expected
                requests.add(hub.requests)
                process.stdin.write("\n")
    finally:
        hub.stop()
    assert len(requests) == 1


def test_gemma_4s_assistant_drafts_as_its_checkpoint_does(tmp_path):
    model = make_model(GEMMA4)
    target, assistant = save_model(tmp_path / "target", model), make_assistant(model)
    folder = save_model(tmp_path / "assistant", assistant, tokenizer=False)
    path = assistant_contents(assistant).write(tmp_path / "mtp-gemma.gguf")
    assert drafted(target, path) == drafted(target, folder)
    assert "is a drafter" in refusal(path)
