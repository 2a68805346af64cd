"""A LoRA adapter gives the logits of the model that PEFT makes with it."""

import json
import os
import shutil

import numpy as np
import peft
import pytest
import torch
from numpy.testing import assert_array_equal

from kapitsa import KapitsaError
from kapitsa._cli.main import main
from support.checkpoints import edit_json, logits, read_tensors, refusal, write_tensors
from support.gguf_files import contents_of
from support.llms import load
from support.mlx_files import converted_tensors, save_mlx
from support.mock_hub import REPO
from support.reference import IDS, assert_implied, errors, median_margin, reference, rounded
from support.tiny import GEMMA4, HYBRID, MOE, make_model, make_tokenizer, save_model

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@torch.no_grad()
def save_peft(folder, model, base="", tables=False, **options):
    """The model has the adapter afterwards, not merged."""
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    generator = torch.Generator().manual_seed(0)
    for values in adapted.parameters():
        if values.requires_grad:
            values += 0.1 * torch.randn(values.shape, generator=generator)
    adapted.save_pretrained(folder, save_embedding_layers=tables)
    edit_json(folder / CONFIG, base_model_name_or_path=str(base))
    return folder


@pytest.fixture
def adapter(tmp_path, tiny):
    return save_peft(tmp_path / "tuned", make_model(), tiny)


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice on tied embeddings
@pytest.mark.parametrize(
    ("family", "sizes", "options"),
    [
        ("llama", {}, {"use_dora": True}),
        (HYBRID, {}, {"use_rslora": True}),
        (
            "qwen2",
            {},
            {"bias": "all", "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 20}},
        ),
        (
            "llama",
            {},
            {"alpha_pattern": {r"layers\.\d+\..*(q|k)_proj": 3, "k_proj": 9, "o_proj": 2}},
        ),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"]}),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["lm_head"]}),
        ("qwen3", {"tie_word_embeddings": True}, {"modules_to_save": ["lm_head", "q_norm"]}),
    ],
)
def test_peft_adapters(tmp_path, family, sizes, options):
    model = make_model(family, **sizes)
    base = save_model(tmp_path / "base", model, tokenizer=False)
    adapter = save_peft(tmp_path / "tuned", model, **options)
    assert_implied(load(base, adapter=adapter).logits(IDS), model)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("tied", "change", "targets"),
    [(False, 5, "all-linear"), (True, -3, "all-linear"), (False, 5, ["embed_tokens", "lm_head"])],
)
def test_an_adapter_may_resize_the_vocabulary(tmp_path, tied, change, targets):
    model = make_model(tie_word_embeddings=tied)
    base = save_model(tmp_path / "base", model, tokenizer=False)
    model.resize_token_embeddings(model.config.vocab_size + change, mean_resizing=False)
    adapter = save_peft(tmp_path / "tuned", model, tables=True, target_modules=targets)
    assert_implied(load(base, adapter=adapter).logits(IDS), model)


@pytest.mark.parametrize("bits", [0, 4])
def test_an_mlx_adapter_on_floats_and_on_quantised_weights(tmp_path, bits):
    """`make test-peers` has mlx-lm itself write one."""
    model = make_model(MOE, hidden_size=64, moe_intermediate_size=32)
    quantized = save_mlx(tmp_path, model, [(bits, 32)])
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, values in converted_tensors(model).items():
        if "_proj" in name or "embed_tokens" in name:
            *stack, rows, columns = values.shape
            up, down = (
                0.1 * torch.randn(*stack, *shape, generator=generator)
                for shape in ((rows, 3), (3, columns))
            )
            values += 2.5 * up @ down
            pair = (down, up) if stack else (up, down) if "embed" in name else (down.T, up.T)
            for kind, part in zip("ab", pair, strict=True):
                tensors[name.replace(".weight", f".lora_{kind}")] = part.contiguous()
    (adapter := tmp_path / "adapters").mkdir()
    write_tensors(adapter / "adapters.safetensors", tensors)
    edit_json(adapter / CONFIG, lora_parameters={"scale": 2.5}, model=str(tmp_path))
    ours = load(adapter).logits(IDS)
    if bits:
        assert_within_requantising(ours, model, quantized)
    else:
        assert_implied(ours, model)


def assert_within_requantising(ours, model, quantized):
    """The reference rounds both its activations and the changed weights to 8 bits."""
    exact = reference(model)
    for name in quantized:
        if "_proj" in name or "embed_tokens" in name:
            values = model.get_parameter(name).data
            values.copy_(rounded(values, 8))
    noise = np.median(errors(reference(model, quantized), exact))
    assert np.median(errors(ours, exact)) < noise * median_margin(len(IDS))


def test_it_may_have_keys_for_layers_that_share_anothers(tmp_path):
    model = make_model(GEMMA4)
    base = save_model(tmp_path / "base", model, tokenizer=False)
    adapter = save_peft(tmp_path / "tuned", model, target_modules=["k_proj", "v_proj"])
    tensors = read_tensors(adapter / WEIGHTS)
    shared = {n.replace("layers.0.", "layers.3."): t for n, t in tensors.items()}
    assert shared.keys() - tensors.keys()
    write_tensors(adapter / WEIGHTS, tensors | shared)
    assert_implied(load(base, adapter=adapter).logits(IDS), model)


def test_an_adapter_alone_loads_its_base_and_a_change_to_it_shows(tiny, adapter, expected):
    adapted = logits(tiny, adapter=adapter)
    assert_array_equal(logits(adapter), adapted)
    assert_array_equal(logits(tiny), expected)
    edit_json(adapter / CONFIG, lora_alpha=12)
    assert (logits(adapter) != adapted).any()
    edit_json(adapter / CONFIG, base_model_name_or_path="/no/such/base")
    assert "needs its base: there is no model at /no/such/base" in refusal(adapter)


@pytest.mark.parametrize("place", ["", "adapters"])
def test_a_folder_with_weights_and_an_adapter_must_say_which(folder, adapter, expected, place):
    shutil.copytree(adapter, folder / place, dirs_exist_ok=True)
    assert_array_equal(logits(folder, adapter=folder / place), logits(adapter))
    assert_array_equal(logits(folder, adapter="none"), expected)
    assert f"set adapter to {folder / place} to use that, or to none" in refusal(folder)


@pytest.mark.parametrize(
    "patterns",
    [
        ["(.*)*(.*)*x"],
        ["(.|..|...)*(.|..)*(.|..)*(.|.)*\\1\\2\\3x"],
        ["a{99999999999}"],
        ["((a{99}){99}){99}"],
        ["(?x)a{9 9 9 9 9 9 9 9 9}"],
        ["(" * 250 + ")" * 250],
        ["(?:" * 40 + "ab" + "){1,}" * 40],
        ["("],
        [f"{n}.*" for n in range(10_000)],
        [f"layers.{n}.unused" for n in range(10_000)],
    ],
    ids=lambda patterns: patterns[0][:20],
)
def test_no_pattern_stalls_the_load(adapter, patterns):
    expected = logits(adapter)
    edit_json(adapter / CONFIG, alpha_pattern=dict.fromkeys(patterns, 4))
    outcome = "alpha_pattern"
    try:
        assert_array_equal(logits(adapter), expected)  # none of them matches
    except KapitsaError as error:
        outcome = str(error)
    assert outcome.startswith("alpha_pattern")


def test_an_empty_tensor_or_a_config_without_end_is_refused(adapter):
    tensors = read_tensors(adapter / WEIGHTS)
    write_tensors(adapter / WEIGHTS, tensors | {min(tensors): torch.empty(10**12, 0)})
    assert "is empty" in refusal(adapter)
    (adapter / CONFIG).unlink()
    os.mkfifo(adapter / CONFIG)
    assert "not a plain file" in refusal(adapter)


def test_an_adapter_on_the_hub(hub, tiny, adapter):
    hub.publish(adapter)
    assert_array_equal(logits(REPO), logits(adapter))
    hub.requests = 0
    assert_array_equal(logits(tiny, adapter=REPO), logits(REPO))
    assert hub.requests == 0


def test_its_own_chat_template_comes_with_it_into_a_native_file(tiny, adapter, tmp_path):
    (adapter / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    out = tmp_path / "a.kap"
    assert main(["convert", str(tiny), str(out), "--adapter", str(adapter)]) == 0
    llm = load(out, quantize="auto")
    assert llm.tokenize([{"role": "user", "content": "Hi"}]) == make_tokenizer().encode("Q: Hi")
    assert_array_equal(llm.logits(IDS), load(adapter, quantize="q8").logits(IDS))
    assert "base model in safetensors" in refusal(out, adapter=adapter)


@pytest.mark.parametrize(
    "change",
    [{"peft_type": "IA3"}, {"init_lora_weights": "pissa"}, {"alora_invocation_tokens": [5]}],
    ids=json.dumps,
)
def test_another_kind_of_adapter_is_refused_by_name(adapter, change):
    edit_json(adapter / CONFIG, **change)
    assert next(iter(change)) in refusal(adapter)


def test_an_adapter_for_another_model_is_refused(tiny, adapter, tmp_path):
    other = save_model(tmp_path / "other", make_model(intermediate_size=80), tokenizer=False)
    assert "does not fit" in refusal(other, adapter=adapter)
    path = contents_of(make_model()).write(tmp_path / "x.gguf")
    assert "base model in safetensors" in refusal(path, adapter=adapter)
    assert "is not an adapter" in refusal(tiny, adapter=other)
    tensors = read_tensors(adapter / WEIGHTS)
    write_tensors(
        adapter / WEIGHTS, {n.replace("layers.1.", "layers.9."): t for n, t in tensors.items()}
    )
    assert "layers.9" in refusal(adapter)
    write_tensors(adapter / WEIGHTS, {n: t for n, t in tensors.items() if "lora_B" not in n})
    assert "has only lora_A.weight" in refusal(adapter)
