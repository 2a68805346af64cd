"""A family is one file, and its layers may differ from each other."""

import re

import pytest

from kapitsa._models import common, registry
from kapitsa._models.family import Family
from kapitsa._models.spec import Dense, Layer
from support.building import ROOT
from support.checkpoints import edit_json
from support.llms import load
from support.reference import IDS, TOLERANCE, errors, reference
from support.tiny import make_model, save_model

# Each layer's own settings. The first and the last share a RoPE table, and no two their sizes.
LAYERS = [
    {"rope_theta": 30.0, "num_attention_heads": 2, "intermediate_size": 40},
    {"rope_theta": 1e4, "num_attention_heads": 16, "intermediate_size": 112},
    {"rope_theta": 500.0, "num_attention_heads": 4, "intermediate_size": 72},
    {"rope_theta": 30.0, "num_attention_heads": 8, "intermediate_size": 16},
]


def uneven_spec(config):
    each = [config.merged(own) for own in config.get("per_layer")]
    layers = [Layer(common.attention(c), Dense(c.size("intermediate_size"))) for c in each]
    return common.decoder(config, layers)


@pytest.fixture
def uneven(tmp_path, monkeypatch):
    """A model stitched together from the layers of several, and its folder."""
    families = [*registry.all_families(), Family("uneven", "Uneven", uneven_spec, None)]
    monkeypatch.setattr(registry, "all_families", lambda: families)
    model = make_model(num_hidden_layers=len(LAYERS))
    for index, own in enumerate(LAYERS):
        donor = make_model(seed=index, num_hidden_layers=len(LAYERS), **own).model

        def turn_by_its_own_table(_, inputs, options, rope=donor.rotary_emb):
            return inputs, options | {
                "position_embeddings": rope(inputs[0], options["position_ids"])
            }

        layer = model.model.layers[index] = donor.layers[index]
        layer.register_forward_pre_hook(turn_by_its_own_table, with_kwargs=True)
    config = save_model(tmp_path, model, tokenizer=False) / "config.json"
    edit_json(config, model_type="uneven", architectures=..., rope_parameters=..., per_layer=LAYERS)
    return model, tmp_path


def test_layers_may_differ_in_their_sizes_and_rope_tables(uneven):
    model, folder = uneven
    assert errors(load(folder).logits(IDS), reference(model)).max() < TOLERANCE


def test_layers_may_differ_in_their_key_heads(uneven):
    model, folder = uneven
    donor = make_model(num_key_value_heads=1, **LAYERS[1]).model.layers[1]
    model.model.layers[1].self_attn = donor.self_attn
    changed = [own | {"num_key_value_heads": 1 if n == 1 else 2} for n, own in enumerate(LAYERS)]
    config = (folder / "config.json").read_text()
    save_model(folder, model, tokenizer=False)
    (folder / "config.json").write_text(config)
    edit_json(folder / "config.json", per_layer=changed)
    assert errors(load(folder).logits(IDS), reference(model)).max() < TOLERANCE


def test_no_family_is_named_outside_its_file():
    """The block drafters are a family of their own, and a reply format is chosen by a template and
    not by a family. Llama also names a program, and with GPT kinds of RoPE and of tokenizer."""
    names = {re.match("[a-z]+", family.model_type)[0] for family in registry.all_families()}
    other_senses = r'llama\.cpp|llama3|kind == "(llama|gpt2)"|gpt-(2|4o)|gptq|phi_form'
    other_senses += r"|llama_?infill|mistral's (clients|tekken)"
    other_senses += r"|prism(\.hadamard|\\\.)"  # keys of GGUF, which any family's file may have
    folders = [ROOT / "python", ROOT / "csrc", ROOT / "metal"]
    suffixes = (".py", ".pyi", ".cpp", ".h", ".mm", ".metal")
    sources = [path for folder in folders for path in folder.rglob("*") if path.suffix in suffixes]
    assert {"llama", "qwen", "smollm", "granite"} <= names
    own_files = ("_models/families/*", "_models/block/*", "_chat/reply/*", "_chat/reply/forms/*")
    assert len(sources) > 100
    for path in sources:
        if not any(map(path.match, own_files)):
            text = re.sub(other_senses, "", path.read_text().lower())
            assert [name for name in names if re.search(rf"(?<![a-z]){name}", text)] == [], path
