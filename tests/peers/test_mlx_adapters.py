"""An adapter in mlx-lm's own layers gives the logits of the model that mlx-lm fuses from it."""

import json

import mlx.core as mx
import mlx_lm
import pytest
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.tuner.utils import linear_to_lora_layers

from support.checkpoints import edit_json
from support.llms import load
from support.reference import IDS, TOLERANCE, errors
from support.tiny import MOE, make_model, save_model

LINEAR = ["self_attn.q_proj", "self_attn.o_proj", "model.embed_tokens"]


@pytest.mark.parametrize(
    ("family", "kind", "keys"),
    [
        ("qwen3", "lora", LINEAR),
        ("qwen3", "dora", LINEAR),
        (MOE, "lora", ["mlp.switch_mlp.up_proj", "mlp.switch_mlp.down_proj"]),
    ],
)
def test_tiny_adapters(tmp_path, family, kind, keys):
    published = make_model(family, tie_word_embeddings=family != MOE)
    original = save_model(tmp_path / "original", published)
    theta = published.config.rope_parameters["rope_theta"]
    edit_json(original / "config.json", num_experts=6, rope_theta=theta)
    mlx_lm.convert(str(original), str(tmp_path / "base"), dtype="float32")
    model, _ = mlx_lm.load(str(tmp_path / "base"))
    model.freeze()
    settings = {"rank": 4, "scale": 3.0, "dropout": 0.0, "keys": keys}
    linear_to_lora_layers(model, len(model.layers), settings, use_dora=kind == "dora")
    mx.random.seed(0)
    trained = {
        name: values + 0.05 * mx.random.normal(values.shape)
        for name, values in tree_flatten(model.trainable_parameters())
    }
    model.load_weights(list(trained.items()), strict=False)
    (adapter := tmp_path / "adapters").mkdir()
    mx.save_safetensors(str(adapter / "adapters.safetensors"), trained)
    config = {"model": "base", "fine_tune_type": kind, "lora_parameters": settings}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    ours, before = (load(folder).logits(IDS) for folder in (adapter, tmp_path / "base"))

    fused = [(name, each.fuse()) for name, each in model.named_modules() if hasattr(each, "fuse")]
    model.update_modules(tree_unflatten(fused))
    weights = dict(tree_flatten(model.parameters()))
    mx.save_safetensors(str(tmp_path / "base" / "model.safetensors"), weights)
    theirs = load(tmp_path / "base").logits(IDS)
    assert errors(ours, theirs).max() < TOLERANCE < errors(before, theirs).min()
