"""Block drafters give their authors' scores, in every variant and packaging."""

import math

import pytest
import torch

from kapitsa import KfBudget
from support.authors import module_names
from support.checkpoints import IDS
from support.draft_scores import (
    GREEDY,
    assert_drafts_as_reference,
    block_reference,
    rounds_with_guesses,
    tolerance_of,
)
from support.llms import load
from support.tiny import HYBRID, QWEN4, VOCABULARY, make_model, save_model
from support.trained import CONVOLUTIONS, KINDS, WINDOW, nested, random_tensors, save, settings_for

FULL = {"layer_types": ["full_attention"] * 2}
# As ModelOpt exports a window: on every layer, whatever its type.
MODELOPT = FULL | {"use_swa": True, "swa_window_size": WINDOW, "causal": False}
CANDIDATE_COUNTS = ("selector_top_k", "lilicorr_candidate_topk")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


class Case:
    """A drafter whose `config` and `tensors` may be repackaged, once its reference is made."""

    def __init__(self, folder, target, kind, from_anchor=None, **changes):
        self._folder, (self._target, self._model) = folder, target
        changes = (MODELOPT if kind == "lilicorr" else {}) | changes
        self.settings = settings = settings_for(self._target, kind, **changes)
        self.config = dict(settings) if kind == "dspark" else nested(settings)
        self.tensors = random_tensors(settings)
        from_anchor = kind == "dspark" if from_anchor is None else from_anchor
        self.reference = block_reference(settings, self.tensors, self._model, from_anchor)

    def check(self):
        drafter = save(self._folder / "drafter", self.config, self.tensors)
        children = sum(self.settings.get(k, 0) for k in CANDIDATE_COUNTS)
        assert_drafts_as_reference(self._target, drafter, self.reference, self._model, children)

    def own_head(self, rows=VOCABULARY):
        torch.manual_seed(1)
        self.reference.head = torch.nn.Linear(64, rows, bias=False)
        self.tensors["lm_head.weight"] = self.reference.head.weight.detach().mul_(3)

    def package_as_speculators(self, kind, **extra):
        backbone = nested(self.settings)
        own = backbone.pop("dflash_config")
        del backbone["architectures"], backbone["num_target_layers"]
        backbone.pop("is_causal", None)
        self.config = own | extra
        self.config |= {
            "speculators_model_type": kind,
            "architectures": ["Speculator"],
            "transformer_layer_config": backbone,
            "target_hidden_size": None,
            "aux_hidden_state_layer_ids": [tap + 1 for tap in self.config.pop("target_layer_ids")],
        }


@pytest.fixture
def case(tmp_path, targets):
    return lambda kind, family="qwen3", **changes: Case(tmp_path, targets(family), kind, **changes)


@pytest.mark.parametrize("family", ["qwen3", HYBRID])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind(case, kind, family):
    case(kind, family).check()


def test_it_reads_the_mean_of_a_targets_streams(case):
    case("dflash2", QWEN4).check()


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("dflash", {"is_causal": False, "sliding_window": 4}),
        ("dflash", {"is_causal": True, "attention_bias": True, "target_layer_ids": [-1, 2]}),
        ("dflash", {"sample_from_anchor": True, "from_anchor": True}),
        ("dflash", {"layer_types": ..., "max_window_layers": 1}),
        ("dflash", {"rope_scaling": YARN}),
        ("dflash", {"rope_scaling": YARN | {"beta_fast": 4, "truncate": False}}),
        ("dflash", {"rope_scaling": YARN | {"attention_factor": 1.3}}),
        ("dflash", {"rope_theta": ..., "rope_parameters": YARN | {"rope_theta": 50.0}}),
        ("dflash", {"rope_theta": ..., "rope_parameters": {"rope_theta": 50.0}}),
        ("dflash2", {"input_embedding_scale": 3.0, "output_multiplier": 0.6, "is_causal": False}),
        ("dspark", {"markov_head_type": "gated", "confidence_head_with_markov": False}),
        ("dspark", {"markov_head_type": "rnn"}),
        ("dspark", {"markov_rank": 0, "enable_confidence_head": False} | FULL),
        ("lilicorr", CONVOLUTIONS),
        ("lilicorr", {"lilicorr_hidden_size": 0, "lilicorr_num_heads": 4, "causal": True}),
    ],
    ids=str,
)
def test_variants(case, kind, changes):
    case(kind, **changes).check()


def test_without_listed_taps_they_are_spread_over_the_target(tmp_path):
    model = make_model("qwen3", num_hidden_layers=7)
    changes = {"target_layer_ids": ..., "num_hidden_layers": 3, "layer_types": ...}
    Case(tmp_path, (save_model(tmp_path, model), model), "dflash", **changes).check()


@pytest.mark.parametrize("kind", ["dflash2", "lilicorr"])
def test_flat_keys_and_the_modules_own_tensor_names(case, kind):
    case = case(kind)
    case.config = case.settings
    case.tensors = {f"model.{name}": t for name, t in module_names(case.tensors).items()}
    case.check()


def test_nested_keys_come_before_flat_ones(case):
    case = case("dflash")
    case.config |= {"block_size": 4, "mask_token_id": 9, "target_layer_ids": [0, 1, 2]}
    case.check()


def test_a_window_on_full_layers_does_not_make_them_causal(case):
    case = case("lilicorr")
    del case.config["dflash_config"]["causal"]
    case.check()


def test_deepspec_keeps_its_own_tables_and_keys_of_the_target_that_do_not_apply(case):
    case = case("dspark", HYBRID, **FULL)
    case.own_head()
    case.reference.embedding = torch.nn.Embedding(VOCABULARY, 64)
    case.tensors["embed_tokens.weight"] = case.reference.embedding.weight.detach()
    rope = {"rope_theta": case.config.pop("rope_theta"), "partial_rotary_factor": 0.25}
    case.config |= {"model_type": "qwen3_5_text", "partial_rotary_factor": 0.25}
    case.config |= {"rope_parameters": rope | {"rope_type": "default", "mrope_section": [1, 1, 0]}}
    case.check()


@pytest.mark.parametrize("from_anchor", [True, False])
def test_dspark_as_modelopt_exports_it(case, from_anchor):
    case = case("dspark", from_anchor=from_anchor, markov_head_type="gated")
    case.config = nested(case.settings) | {"architectures": ["DFlashDraftModel"]}
    own = case.config["dflash_config"]
    own |= {"projector_type": "dspark", "shift_label": from_anchor}
    own["use_confidence_head"] = own.pop("enable_confidence_head")
    case.tensors = {
        name.removeprefix("markov_head.").replace("confidence_head.", "confidence_"): tensor
        for name, tensor in case.tensors.items()
    }
    case.check()


@pytest.mark.parametrize(
    ("kind", "changes", "keys"),
    [
        ("dflash", {}, {"sample_from_anchor": False}),
        ("dflash2", {"is_causal": False}, {"sample_from_anchor": False}),
        ("dspark", {"is_causal": False}, {"sliding_window_non_causal": True, "proposed": 6}),
        ("dspark", {"from_anchor": False}, {"proposed": 5}),
    ],
    ids=str,
)
def test_speculators(case, kind, changes, keys):
    reduced = {} if kind == "dflash2" else {"draft_vocab_size": 100}
    case = case(kind, **changes, **reduced)
    if reduced:
        case.own_head(100)
        ids = case.reference.target_ids = torch.randperm(VOCABULARY)[:100].sort().values
        case.tensors["d2t"] = ids - torch.arange(100)
        case.tensors["t2d"] = torch.isin(torch.arange(VOCABULARY), ids)
    methods = {"proposal_methods": [{"speculative_tokens": keys.get("proposed", 1)}]}
    case.package_as_speculators(kind, speculators_config=methods, **keys)
    case.check()


@pytest.mark.parametrize("sees_parent", [True, False])
def test_confidence_scales_what_the_budget_expects(case, targets, tmp_path, home, sees_parent):
    case = case("dspark", confidence_head_with_markov=sees_parent)
    folder, model = targets()
    llm = load(folder, save(tmp_path / "drafter", case.config, case.tensors))
    reply = llm.generate(IDS, rows=48, max_tokens=2, **GREEDY)
    ((item, guesses),) = rounds_with_guesses(case.reference, model, IDS, reply)
    assert max(item.tree.depths) > 1
    for row, depth in list(enumerate(item.tree.depths))[1:]:
        claim = item.draft_probs[row] * float(guesses.confidence[row, depth - 1].sigmoid())
        error = math.log(item.calibrated_probs[row] / KfBudget().calibrated(claim, depth))
        assert abs(error) < tolerance_of(guesses)


@pytest.mark.parametrize(
    "fault",
    [{"target_layer_ids": [2, 0, 1]}, {"mask_token_id": 4}, {"sliding_window": WINDOW + 1}],
    ids=str,
)
def test_the_comparison_sees_a_small_fault(case, fault):
    case = case("dflash2")
    case.config = case.settings | fault
    with pytest.raises(AssertionError, match="with drafts"):
        case.check()
