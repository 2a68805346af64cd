"""The MTP head gives its reference's scores, from every kind of file."""

import shutil

import pytest

from support.checkpoints import edit_tensors, read_tensors, refusal, write_tensors
from support.draft_scores import assert_drafts_as_reference, mtp_reference
from support.gguf_files import contents_of
from support.llms import load
from support.mlx_files import converted_tensors
from support.tiny import HYBRID, HYBRID_MOE, make_model, save_model

GGUF_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}


def with_head_as_layer(model, head):
    """A model whose layer 2 is the head's, so that the usual converters can rename it."""
    carrier = make_model(model.config.model_type)
    layer = {n.removeprefix("mtp.layers.0."): t for n, t in head.items() if ".layers." in n}
    carrier.model.layers[2].load_state_dict(layer)
    return carrier


def outer_tensors(head):
    """With the 1 that converters add to each norm."""
    return {name: head[f"mtp.{name}.weight"] + (name != "fc") for name in GGUF_NAMES}


def original(folder, model, head, out):
    return folder


def mlx(folder, model, head, out):
    tensors = converted_tensors(model)
    for name, tensor in converted_tensors(with_head_as_layer(model, head)).items():
        if ".layers.2." in name:
            tensors[name.replace("model.layers.2.", "mtp.layers.0.")] = tensor.contiguous()
    tensors |= {f"language_model.mtp.{n}.weight": t for n, t in outer_tensors(head).items()}
    shutil.copytree(folder, out)
    write_tensors(out / "model.safetensors", {n: t.contiguous() for n, t in tensors.items()})
    return out


def gguf(folder, model, head, out):
    contents = contents_of(model)
    contents.set("block_count", 5)
    contents.set("nextn_predict_layers", 1)
    for name, tensor in contents_of(with_head_as_layer(model, head)).tensors.items():
        if name.startswith("blk.2."):
            contents.tensors[name.replace("blk.2.", "blk.4.")] = tensor
    for name, tensor in outer_tensors(head).items():
        contents.tensors[f"blk.4.nextn.{GGUF_NAMES[name]}.weight"] = tensor.numpy(), None
    return contents.write(out.with_suffix(".gguf"))


@pytest.mark.parametrize("layout", [original, mlx, gguf])
@pytest.mark.parametrize("family", [HYBRID, HYBRID_MOE])
def test_its_scores(targets, tmp_path, family, layout):
    folder, model = targets(family)
    reference = mtp_reference(read_tensors(folder / "model.safetensors"), model)
    path = layout(folder, model, reference.tensors(), tmp_path / "copy")
    assert_drafts_as_reference(path, "mtp", reference, model)


def test_a_model_without_a_head_says_so(tmp_path):
    assert "has no MTP head" in refusal(save_model(tmp_path, make_model(HYBRID)), draft="mtp")


def test_a_damaged_head_is_left_out_and_the_model_loads(targets, tmp_path, caplog):
    folder = shutil.copytree(targets(HYBRID)[0], tmp_path / "copy")
    edit_tensors(folder, {"mtp.norm.weight": None})
    load(folder, draft="auto")
    assert "mtp.norm.weight is missing" in caplog.text
    assert "has no MTP head" in refusal(folder, draft="mtp")
