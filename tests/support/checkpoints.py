"""Changing saved checkpoints, and seeing what `load` makes of them."""

import json

import pytest
import safetensors.torch

import kapitsa
from support.llms import load

IDS = [(37 * n * n + 11 * n + 5) % 256 for n in range(24)]
INDEX = "model.safetensors.index.json"
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def logits(model, **options):
    return load(model, **options).logits(IDS)


def refusal_of(call, *arguments, **options):
    """The message with which the call fails, which must be one line."""
    with pytest.raises(kapitsa.KapitsaError) as caught:
        call(*arguments, **options)
    assert str(caught.value).splitlines() == [str(caught.value)]
    return str(caught.value)


def refusal(model, **options):
    return refusal_of(load, model, **options)


def edit_json(path, **changes):
    """A value of `...` removes its key."""
    values = (json.loads(path.read_bytes()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not ...}))


def read_tensors(path):
    return safetensors.torch.load(path.read_bytes())


def write_tensors(path, tensors):
    path.write_bytes(safetensors.torch.save({name: t.clone() for name, t in tensors.items()}))


def edit_tensors(folder, changes):
    """A value of None removes its tensor."""
    tensors = read_tensors(folder / "model.safetensors") | changes
    write_tensors(folder / "model.safetensors", {n: t for n, t in tensors.items() if t is not None})


def flip_byte(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    path.write_bytes(data)
