"""The MTP head gives its reference's scores, from every kind of file."""

import shutil

import pytest

from support.checkpoints import edit_tensors, read_tensors, refusal, write_tensors
from support.draft_scores import assert_drafts_as_reference, mtp_reference
from support.llms import load
from support.mlx_files import converted_tensors
from support.mtp_files import mtp_contents, outer_tensors, with_head_as_layer
from support.tiny import HYBRID, HYBRID_MOE, make_model, save_model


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
    return mtp_contents(model, head).write(out.with_suffix(".gguf"))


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
