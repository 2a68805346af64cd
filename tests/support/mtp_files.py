"""An MTP head as the converters store it."""

from support.gguf_files import contents_of
from support.tiny import make_model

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


def mtp_contents(model, head):
    contents = contents_of(model)
    contents.set("block_count", 5)
    contents.set("nextn_predict_layers", 1)
    for name, tensor in contents_of(with_head_as_layer(model, head)).tensors.items():
        if name.startswith("blk.2."):
            contents.tensors[name.replace("blk.2.", "blk.4.")] = tensor
    for name, tensor in outer_tensors(head).items():
        contents.tensors[f"blk.4.nextn.{GGUF_NAMES[name]}.weight"] = tensor.numpy(), None
    return contents
