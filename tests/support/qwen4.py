"""Qwen4's MTP head out of transformers' own modules, and its two layouts in MLX."""

import re

import numpy as np
import torch
from transformers.modeling_layers import MtpLayerHC

from support.authors import Guesses
from support.checkpoints import edit_json, edit_tensors, read_tensors, write_tensors
from support.mlx_files import converted_tensors, random_matrix
from support.tiny import make_model, save_model
from support.trained import random_tensor

_MTP_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
}


class MtpHead:
    """The head's layer is that of a model with one, which gives it its masks and positions."""

    def __init__(self, target, **sizes):
        one = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "ple_layer_ids": []}
        self._target, self._own = target, make_model(target.config.model_type, 1, **sizes | one)
        mixer = self._own.model.hyper_connection_mixer
        classes = (lambda *_: lambda streams, **_: streams), type(mixer.hc_norm), torch.nn.Identity
        self._join, random = MtpLayerHC(target.config, *classes, 0), torch.Generator()
        for name, values in self._join.state_dict().items():
            values.copy_(random_tensor(name, values.shape, random, gain=0))

    def add_to(self, folder):
        own = read_tensors(save_model(folder.with_name("head"), self._own) / "model.safetensors")
        head = {
            n.replace("model.", "mtp."): t for n, t in own.items() if re.search("layers|hyper", n)
        }
        for name, values in self._join.state_dict().items():
            head[f"mtp.{_MTP_NAMES[name.removesuffix('.weight')]}.weight"] = values
        edit_tensors(folder, head)
        edit_json(folder / "config.json", mtp_num_hidden_layers=1)
        self._target.model.hyper_connection_mixer.register_forward_pre_hook(self._keep)
        self._own.model.hyper_connection_mixer.register_forward_pre_hook(self._keep)
        return folder

    def _keep(self, module, inputs):
        self._streams = inputs[0]

    def features(self, hidden_states):
        return self._streams

    def guess(self, features, text):
        outputs = []
        for end in range(features.shape[1], text.shape[1]):
            embeddings = self._target.model.embed_tokens(text[:, 1 : end + 1])
            joined = self._join(embeddings, features, None, None, None, None)
            with self._own.model.layers[0].register_forward_pre_hook(lambda *_, x=joined: x):
                outputs.append(self._own.model(inputs_embeds=embeddings).last_hidden_state[:, -1:])
            features = torch.cat([features, self._streams[:, -1:]], 1)
        logits = self._target.lm_head(torch.cat(outputs, 1))
        return Guesses(logits, logits)


def save_mlx_layout(folder, model, by_head, bits=0, dtype=torch.float32):
    """One layout has the original's norms and shards. The other is `by_head`: it has a table for
    each head and no constants, adds the 1 to the norms, and joins Inject's rows to Down's.

    With `bits` the table is random and quantised, and the model gets the same one.
    """
    tensors, buffers = {}, dict(model.named_buffers())
    for name, values in converted_tensors(model).items():
        at = name.removesuffix(".ngram_embedding.weight")
        if at != name:
            sizes = buffers[f"{at}.ngram_heads_vocab_sizes"].tolist()
            shards = values[: sum(sizes)].split(sizes) if by_head else values.chunk(4)
            for index, shard in enumerate(shards):
                parts = {"weight": shard}
                if bits:
                    random = np.random.default_rng(index)
                    parts, weights = random_matrix(random, shard.shape, bits, 32, dtype)
                    shard.copy_(weights)
                module = f"{at}.ngram_embedding.{'' if by_head else 'shards.'}{index}"
                tensors |= {f"{module}.{kind}": part for kind, part in parts.items()}
        elif by_head and "block_inject" in name:
            down = name.replace("block_inject_weight", "input_mix_weight_down")
            tensors[down] = torch.cat([tensors[down], values])
        else:
            shifted = by_head and "norm" in name and "linear_attn" not in name
            tensors[name] = values + 1 if shifted else values
    if not by_head:
        tensors |= {name: values for name, values in buffers.items() if "ple_embedding" in name}
    model.config.save_pretrained(folder)
    prefix = "" if by_head else "language_model."
    write_tensors(
        folder / "model.safetensors", {prefix + n: t.contiguous() for n, t in tensors.items()}
    )
    return folder
