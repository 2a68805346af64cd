"""Encoders as ONNX files, and what transformers makes of the same weights."""

import json
import string
import warnings

import torch
import transformers

from kapitsa._embedding.encoder import Encoder
from kapitsa._embedding.source import find_encoder

LENGTH = 24  # of the tiny ones, whose tokens are letters
_INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
_CLASSES = {
    "embed": transformers.AutoModel,
    "rerank": transformers.AutoModelForSequenceClassification,
}


class _FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(**dict(zip(_INPUTS, inputs, strict=True)))[0]


def export(model, tokenizer, folder):
    model.config.architectures = [type(model).__name__]
    model.config._name_or_path = ""
    for part in (model.config, tokenizer):
        part.save_pretrained(folder)
    (folder / "onnx").mkdir()
    example = tokenizer(["a b c", "a"], padding=True, return_tensors="pt")
    output = "logits" if hasattr(model, "classifier") else "last_hidden_state"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _FirstOutput(model).eval(),
            tuple(example[name] for name in _INPUTS),
            folder / "onnx" / "model.onnx",
            input_names=_INPUTS,
            output_names=[output],
            dynamic_axes={name: {0: "batch", 1: "tokens"} for name in _INPUTS},
            dynamo=False,
        )
    return folder


def write_modules(folder, pooling, *more):
    kinds = {"Transformer": "", "Pooling": "1_Pooling"} | {kind: f"2_{kind}" for kind in more}
    modules = [{"type": f"sentence_transformers.models.{k}", "path": p} for k, p in kinds.items()]
    (folder / "1_Pooling").mkdir(parents=True, exist_ok=True)
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    (folder / "modules.json").write_text(json.dumps(modules))


def save_encoder(folder, task):
    letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[", "]", *letters]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = transformers.BertTokenizer(vocab=vocabulary, model_max_length=LENGTH)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(words), num_hidden_layers=1, num_labels=1, initializer_range=0.4, **sizes
    )
    torch.manual_seed(0)
    model = _CLASSES[task].from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    if task == "embed":
        write_modules(folder, {"pooling_mode_mean_tokens": True}, "Normalize")
    return export(model, tokenizer, folder)


def reference(name, task):
    """A function from a text, or a pair, to its tokens' states or its logit."""
    model = _CLASSES[task].from_pretrained(name, attn_implementation="eager").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, split_special_tokens=True)

    def run(*texts, length=None):
        given = tokenizer(*texts, truncation=True, max_length=length, return_tensors="pt")
        with torch.no_grad():
            return model(**given)[0][0].numpy()

    run.model, run.tokenizer = model, tokenizer
    return run


def encoder(name, pooling=None):
    return Encoder(find_encoder(str(name), pooling), threads=1)
