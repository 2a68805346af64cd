"""EAGLE-3 gives the scores of speculators, in each packaging and with each variant."""

import contextlib
import shlex

import pytest
import torch

from support.authors import EagleReference
from support.checkpoints import IDS, edit_json, read_tensors, refusal
from support.draft_scores import (
    GREEDY,
    LONG,
    assert_drafts_as_reference,
    assert_scores_match,
    drafted,
)
from support.eagle import eagle_settings, eagle_tensors, save_eagle
from support.llms import VOCABULARY, load
from support.tiny import make_model, save_model

TAPS = "eagle_aux_hidden_state_layer_ids"
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # in speculators

LAYERS = 8  # so the usual taps are 2, 4 and 5


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = make_model(num_hidden_layers=LAYERS)
    return save_model(tmp_path_factory.mktemp("target"), model), model


def prepare(target, out, packaging="speculators", **changes):
    settings = eagle_settings(**changes)
    tensors = eagle_tensors(settings)
    return save_eagle(out, settings, tensors, packaging), EagleReference(
        settings, tensors, target[1]
    )


@pytest.mark.parametrize(
    "packaging",
    [
        "SafeAILab",
        *(pytest.param(each, marks=pytest.mark.extended) for each in ("speculators", "SpecForge")),
    ],
)
def test_its_scores_over_rounds_and_depths(target, tmp_path, packaging):
    taps = {} if packaging == "SafeAILab" else {TAPS: [6, 1, 3]}
    draft, reference = prepare(target, tmp_path, packaging, **taps)
    assert_drafts_as_reference(target[0], draft, reference, target[1])


VARIANTS = {
    "the trainer's defaults": {
        "norm_before_residual": True,
        "norm_before_fc": True,
        "norm_output": True,
    },
    "3.1": {"fc_norm": True, "norm_output": True},
    "head norms and biases": {"model_type": "qwen3", "attention_bias": True},
    "two layers and five taps": {"num_hidden_layers": 2, TAPS: [0, 2, 3, 5, 7]},
    "its own embedding and all tokens": {"own_embedding": True, "draft_vocab_size": VOCABULARY},
    "another width": {"own_embedding": True, "hidden_size": 32, "target_hidden_size": 64},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant(target, tmp_path, variant):
    draft, reference = prepare(target, tmp_path, **VARIANTS[variant])
    reply = load(target[0], draft).generate(IDS, rows=12, max_tokens=8, **GREEDY)
    assert max(assert_scores_match(reference, target[1], IDS, reply)) > 1


def test_a_sliding_window(target, tmp_path):
    """In training, the window stays where it was at the first step. So only that is compared."""
    window = {"layer_types": ["sliding_attention"], "sliding_window": 9}
    draft, reference = prepare(target, tmp_path, **window)
    llm = load(target[0], draft, cache_mb=16)
    for _ in range(2):
        reply = llm.generate(LONG, rows=2, max_tokens=12, **GREEDY)
        assert len(assert_scores_match(reference, target[1], LONG, reply)) > 8
    assert reply.stats.cached_tokens > 0


@pytest.mark.parametrize(
    ("listed", "boundaries"),
    [([1, 3, 4], [2, 4, 5]), ([2, 4, 5], [2, 4, 5]), ([4, 6, LAYERS], [4, 6, LAYERS])],
)
def test_other_publishers_taps_are_told_by_their_first_or_last(
    target, tmp_path, listed, boundaries
):
    known, _ = prepare(target, tmp_path / "known", **{TAPS: boundaries})
    other, _ = prepare(target, tmp_path / "other", "SpecForge")
    edit_json(other / "config.json", eagle_config={TAPS: listed})
    assert drafted(target[0], other) == drafted(target[0], known)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 32}, "for a hidden size of 32, but the target's is 64"),
        ({TAPS: [1, 2, 9]}, "reads layer 8, but the target has 8 layers"),
        ({"vocab_size": 2000}, "2000 tokens against the target's 320"),
        ({"hidden_size": 32, "target_hidden_size": 64}, "needs an embedding and a head of its own"),
        ({"use_aux_hidden_state": False}, "use_aux_hidden_state=False are not supported"),
        ({"model_type": "gemma2"}, "model_type gemma2 are not supported"),
    ],
)
def test_a_drafter_that_cannot_run_names_the_cause(target, tmp_path, changes, message):
    settings = eagle_settings(**changes)
    assert message in refusal(
        target[0], draft=save_eagle(tmp_path, settings, eagle_tensors(settings))
    )


def test_a_pickle_is_refused_with_a_command_that_converts_it(target, tmp_path):
    draft, _ = prepare(target, tmp_path, "SafeAILab")
    torch.save(read_tensors(draft / "model.safetensors"), draft / "pytorch_model.bin")
    (draft / "model.safetensors").unlink()
    message = refusal(target[0], draft=draft)
    _, flag, program = shlex.split(message[message.index("python -c") :])
    assert flag == "-c"
    with contextlib.chdir(draft):
        exec(program, {})
    assert load(target[0], draft).generate(IDS, rows=4, max_tokens=3, **GREEDY).stats.drafted > 0
