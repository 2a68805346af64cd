"""Mistral's tekken.json gives the tokens that transformers makes of it."""

import base64

import pytest
import transformers

from support.checkpoints import edit_json, refusal
from support.llms import load
from support.mock_hub import REPO
from support.tiny import make_model, save_model

TEXT = "'The other  theme, 12 Fähren</s>[INST]\n"
WORDS = [
    *(bytes([byte]) for byte in range(256)),
    b"he",
    b"th",
    b"the",
    b" the",
    "ä".encode(),
    b"12",
]
SPECIAL = ["<unk>", "<s>", "</s>", "[INST]"]


@pytest.fixture
def mistral(tmp_path):
    folder = save_model(tmp_path / "mistral", make_model("mistral"), tokenizer=False)
    sizes = {"default_num_special_tokens": 24, "default_vocab_size": 24 + len(WORDS) - 1}
    edit_json(
        folder / "tekken.json",
        config={"pattern": r" ?\p{L}+|\p{N}+|\s+|.", "version": "v7"} | sizes,
        vocab=[
            {"rank": rank, "token_bytes": base64.b64encode(word).decode()}
            for rank, word in enumerate(WORDS)
        ],
        special_tokens=[{"rank": rank, "token_str": name} for rank, name in enumerate(SPECIAL)],
    )
    return folder


def test_it_is_enough_for_text_and_for_a_template(mistral):
    expected = transformers.AutoTokenizer.from_pretrained(mistral).encode(TEXT)
    assert load(mistral).tokenize(TEXT) == expected
    edit_json(mistral / "tekken.json", special_tokens=...)  # as in early files
    (mistral / "chat_template.jinja").write_text("{{ bos_token }}[INST]{{ eos_token }}")
    assert load(mistral).tokenize(TEXT) == expected
    assert load(mistral).tokenize([{"role": "user", "content": "a"}]) == [1, 3, 2]
    edit_json(mistral / "config.json", bos_token_id=1)  # as in every published one
    assert load(mistral).tokenize(TEXT) == [1, *expected]


def test_a_tokenizer_json_beside_it_gives_only_its_added_tokens(mistral):
    expected = load(mistral).tokenize(TEXT)
    copy = transformers.AutoTokenizer.from_pretrained(mistral).backend_tokenizer.to_str()
    copy = copy.replace("<SPECIAL_20>", "<|im_end|>").replace(r" ?\\p{L}+", ".")
    (mistral / "tokenizer.json").write_text(copy)
    assert load(mistral).tokenize(f"{TEXT}<|im_end|>") == [*expected, 20]


@pytest.mark.parametrize("change", [{"vocab": [{"rank": 9}]}, {"config": {}}, {"vocab": None}])
def test_a_damaged_one_is_named(mistral, change):
    edit_json(mistral / "tekken.json", **change)
    assert "tekken.json is damaged" in refusal(mistral)


def test_it_is_fetched_and_without_a_usable_tokenizer_no_weights_are(mistral, hub):
    tekken = (mistral / "tekken.json").read_text()
    for text, cause in (("", "neither tokenizer.json nor"), ('{"config": 1}', "damaged")):
        (mistral / "tekken.json").unlink(missing_ok=True)
        if text:
            (mistral / "tekken.json").write_text(text)
        hub.publish(mistral)
        assert cause in refusal(REPO)
    assert "model.safetensors" not in dict(hub.downloads)
    (mistral / "tekken.json").write_text(tekken)
    hub.publish(mistral)
    assert load(REPO).tokenize(TEXT) == load(mistral).tokenize(TEXT)
