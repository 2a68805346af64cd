"""quantize="q4" calibrates itself. The reference is transformers, with weights rounded plainly."""

import copy
import datetime
import functools
import re

import numpy as np
import pytest
import torch
import transformers

from kapitsa import _core
from kapitsa._cli.check.differences import mean_kl
from kapitsa._cli.main import main
from kapitsa._formats.tensors import Tensor
from kapitsa._loading import calibration, calibration_text
from kapitsa._loading.precision import native_types
from kapitsa._models.checkpoint import read_folder
from support.checkpoints import logits, refusal
from support.llms import load
from support.reference import IDS, errors, is_matrix, reference, rounded
from support.texts import MIXED_TEXT
from support.tiny import GPT_OSS, HYBRID_MOE, QWEN4_MOE, SMOL, TEMPLATE, make_model, save_model

WIDE = {"hidden_size": 128, "intermediate_size": 320}
FAMILIES = {
    "llama": WIDE,
    "qwen3_moe": WIDE | {"moe_intermediate_size": 64},
    HYBRID_MOE: {"hidden_size": 128, "moe_intermediate_size": 64},
    QWEN4_MOE: {"hidden_size": 128, "moe_intermediate_size": 64, "indexer_budget": 256},
    "gemma4_text": WIDE,  # whose later layers read the keys of earlier ones
}


def with_large_channels(family="llama"):
    """As in trained models, a few channels of the residual stream are far larger than the rest.
    Where all are alike, calibration has nothing to find. Small branches keep errors in proportion.
    """
    model = make_model(family, **FAMILIES[family])
    model.model.embed_tokens.weight.data[:, ::16] *= 8
    for name, values in model.named_parameters():
        if re.search("(o|out|down)_proj", name):
            values.data /= 4
    return model


def converted(folder, out, *flags):
    assert main(["convert", str(folder), str(out), "--quantize", "q4", *map(str, flags)]) == 0
    return out


def plainly_rounded(model):
    """Its layers in groups of 32, and its tables at 6 bits like ours."""
    model = copy.deepcopy(model)
    for name, values in model.named_parameters():
        if is_matrix(name, values):
            values.data = rounded(values.data, 4 if ".layers." in name else 6)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_it_is_nearer_to_the_original_than_plain_rounding(family, tmp_path):
    model = with_large_channels(family)
    exact = reference(model)
    ours = load(save_model(tmp_path, model), quantize="q4").logits(IDS)
    plain = reference(plainly_rounded(model))
    assert np.median(errors(ours, exact)) < np.median(errors(plain, exact))


def test_on_published_weights_it_halves_the_kl_of_plain_rounding():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()
    llm = load(SMOL, quantize="q4")
    ids = llm.tokenize(MIXED_TEXT)
    with torch.no_grad():
        exact, plain = (
            each(torch.tensor([ids])).logits[0].numpy() for each in (model, plainly_rounded(model))
        )
    assert mean_kl(exact, llm.logits(ids)) < mean_kl(exact, plain) / 2


@pytest.mark.parametrize("tied", [False, True])
def test_heads_and_embeddings_keep_6_bits(tmp_path, tied):
    folder = save_model(tmp_path, make_model(tie_word_embeddings=tied, **WIDE))
    types = native_types(read_folder(folder), "q4")
    assert {types[name] for name in ("embedding", "head") if name in types} == {"q6"}


@pytest.mark.parametrize("tied", [False, True])
def test_a_calibrated_head_errs_less_than_a_plainly_rounded_one(tmp_path, tied):
    """The layers add nothing here, so all of the error is the head's and the embedding's."""
    model = make_model(tie_word_embeddings=tied, **WIDE)
    model.model.norm.weight.data[::16] *= 30
    for name, values in model.named_parameters():
        if re.search("(o|down)_proj", name):
            values.data.zero_()
    ours = load(save_model(tmp_path, model), quantize="q4").logits(IDS)
    error = functools.partial(errors, theirs=reference(model))
    assert np.median(error(ours)) < 0.8 * np.median(error(reference(plainly_rounded(model))))


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Large enough to have bytes to spare. One kind of matrix matters far more than the others."""
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 3}
    model = make_model(tie_word_embeddings=True, **sizes)
    for layer in model.model.layers:
        layer.mlp.down_proj.weight.data /= 100
    return model, save_model(tmp_path_factory.mktemp("deep"), model)


def test_spare_bytes_go_where_they_help_and_stay_within_those_of_q4_0(deep, tmp_path, monkeypatch):
    model, folder = deep
    spent = load(converted(folder, tmp_path / "spent.kap"), quantize="auto")
    monkeypatch.setattr(calibration, "spare_bytes", lambda *_: 0)
    saved = load(converted(folder, tmp_path / "saved.kap"), quantize="auto")
    bits = {"model.embed_tokens.weight": 6.5625}
    q4_0 = sum(
        values.numel() * bits.get(name, 4.5 if values.ndim > 1 else 32) / 8
        for name, values in model.named_parameters()
    )
    sizes = [llm._runtime.model.weight_bytes for llm in (saved, spent)]
    assert sizes[0] < sizes[1] <= q4_0
    # They make up a twentieth of the weights, so bytes that were spent blindly would do far less.
    worse, better = (np.median(errors(llm.logits(IDS), reference(model))) for llm in (saved, spent))
    assert better < 0.8 * worse


def test_a_model_that_exceeds_the_memory_is_converted_without_being_loaded(
    tiny, tmp_path, monkeypatch, caplog
):
    with monkeypatch.context() as small:
        small.setattr(_core, "usable_memory", lambda _: 10_000)
        small.delattr(_core, "widen_most_sensitive")
        out = converted(tiny, tmp_path / "a.kap")
    assert "no layer gets 6 bits" in caplog.text
    assert np.isfinite(load(out, quantize="auto").logits(IDS)).all()


@pytest.mark.parametrize("family", ["llama", HYBRID_MOE])
def test_the_bytes_depend_on_neither_the_threads_nor_the_vector_width(
    family, deep, tmp_path, monkeypatch
):
    model = make_model(family, **FAMILIES[family])
    folder = deep[1] if family == "llama" else save_model(tmp_path / "model", model)
    isas = [isa for isa in _core.cpu_isas() if isa != "portable"] or ["portable"]
    files = []
    for threads, isa in ((1, isas[0]), (3, isas[-1])):
        monkeypatch.setattr(_core, "usable_cores", lambda _, count=threads: count)
        monkeypatch.setenv("KAPITSA_ISA", isa)
        files.append(converted(folder, tmp_path / f"{threads}.kap").read_bytes())
    assert files[0] == files[1]


def test_a_template_that_prints_the_date_gets_the_same_one_every_day(folder):
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%Y') }}" + TEMPLATE)
    text = load(folder).detokenize(calibration_text.calibration_texts(read_folder(folder))[0])
    assert text.startswith("2025")
    assert datetime.date.today().year != 2025


def test_an_expert_that_no_token_chose_is_as_accurate_as_plain_rounding(tmp_path, monkeypatch):
    model = make_model("qwen3_moe", **FAMILIES["qwen3_moe"])
    monkeypatch.setattr(calibration, "calibration_texts", lambda *_: [[5]])  # 2 experts of 6
    ours = load(save_model(tmp_path, model), quantize="q4").logits(IDS)
    error = functools.partial(errors, theirs=reference(model))
    # Groups of 64 and factors from a single token cost a little. A wrong expert would cost all.
    assert np.median(error(ours)) < 1.5 * np.median(error(reference(plainly_rounded(model))))


def test_an_expert_that_is_stored_transposed_is_not_read_for_each_strip(tmp_path, monkeypatch):
    model = make_model(GPT_OSS, intermediate_size=1024, num_hidden_layers=1, num_local_experts=2)
    stored, read, reads = model.model.layers[0].mlp.experts.gate_up_proj.shape, Tensor.read, []

    def counted(tensor, rows):
        reads.append(tensor.shape)
        return read(tensor, rows)

    monkeypatch.setattr(Tensor, "read", counted)
    monkeypatch.setattr(_core, "usable_cores", lambda _: 1)
    monkeypatch.setattr(calibration, "calibration_texts", lambda *_: [[5]])
    monkeypatch.setattr(calibration, "spare_bytes", lambda *_: 0)
    converted(save_model(tmp_path / "model", model), tmp_path / "a.kap")
    # To sample the gate's columns, to sample those of up, and to round both.
    assert reads.count(stored) == 3 * 2


def test_a_model_without_a_tokenizer_or_a_template_is_calibrated_too(tmp_path):
    model = with_large_channels()
    bare = save_model(tmp_path / "bare", model, tokenizer=False)
    base = save_model(tmp_path / "base", model)
    (base / "chat_template.jinja").unlink()
    exact = reference(model)
    plain = np.median(errors(reference(plainly_rounded(model)), exact))
    for folder in (bare, base):
        assert np.median(errors(load(folder, quantize="q4").logits(IDS), exact)) < plain


def test_own_text_makes_it_more_accurate_on_such_text(tmp_path):
    model = make_model(**WIDE)
    folder, own = save_model(tmp_path / "model", model), tmp_path / "own.txt"
    own.write_text("§¶ ‡† ÐÞ " * 3000, "utf-8")
    ids = load(folder).tokenize("‡† ÐÞ §¶ " * 5)
    usual, fitted = (
        np.median(errors(load(file, quantize="auto").logits(ids), reference(model, ids=ids)))
        for file in (
            converted(folder, tmp_path / "usual.kap"),
            converted(folder, tmp_path / "own.kap", "--calibration", own),
        )
    )
    assert fitted < usual


def test_own_text_as_windows_saves_it_gives_the_same_file(tiny, tmp_path):
    text, files = "the tree\nof guesses, naïve café\n" * 9, []
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n")):
        (tmp_path / "own.txt").write_text(text, encoding, newline=newline)
        out = converted(tiny, tmp_path / "a.kap", "--calibration", tmp_path / "own.txt")
        files.append(out.read_bytes())
    assert files[0] == files[1]


@pytest.mark.parametrize(
    ("text", "quantize", "message"),
    [
        ("words", "q8", "without --quantize q4"),
        (" \n", "q4", "no text"),
        (None, "q4", "cannot read"),
    ],
)
def test_own_text_that_cannot_serve_is_refused(tiny, tmp_path, capsys, text, quantize, message):
    if text is not None:
        (tmp_path / "own.txt").write_text(text)
    flags = ["--quantize", quantize, "--calibration", str(tmp_path / "own.txt")]
    assert main(["convert", str(tiny), str(tmp_path / "a.kap"), *flags]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("a.kap*"))


def test_a_weight_that_is_not_finite_is_named(tmp_path, home):
    model = make_model(**WIDE)
    model.model.layers[1].mlp.up_proj.weight.data[70, 3] = float("nan")
    message = refusal(save_model(tmp_path / "model", model), quantize="q4")
    assert "model.layers.1.mlp.up_proj.weight: row 70" in message
    assert not list(home.rglob("*.kap*"))


def test_weights_that_are_all_zero_stay_zero(tmp_path):
    model = make_model(**WIDE)
    for name, values in model.named_parameters():
        if "_proj" in name:
            values.data *= 0
    folder = save_model(tmp_path, model)
    # Only the tables' 6 bits are left: half a step of 1/31 of a group's largest weight, twice.
    assert errors(logits(folder, quantize="q4"), logits(folder)).max() < 2 / 31
