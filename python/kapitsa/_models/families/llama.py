"""Llama 2 and 3, and the models that borrow their type, such as SmolLM2."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config
from kapitsa._formats.conventions import Conventions
from kapitsa._formats.gguf.vocabulary import PreTokenizer, word_pattern
from kapitsa._models import common
from kapitsa._models.families import mistral
from kapitsa._models.family import Family, Gguf
from kapitsa._models.spec import Layer, Spec


def _spec(config: Config) -> Spec:
    window = config.size("gguf_window", 0, range(2**31))  # a Llama's sliding_window means nothing
    layer = Layer(replace(common.attention(config), window=window), common.dense(config))
    return common.decoder(config, [layer for _ in common.layer_indices(config)])


def _gguf_config(metadata: Config, _: Mapping[str, object]) -> dict[str, Any]:
    if metadata.values.get("expert_count"):
        raise KapitsaError("Llama models with experts are not supported: use a dense one")
    return {}


_LLAMA3 = PreTokenizer(word_pattern(), whole_words=True, start_token=True)
_GGUF = Gguf(
    "llama",
    end_tokens=("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    interleaved_rope=True,
    pre_tokenizers={
        "gpt-2": PreTokenizer(),
        "smollm": PreTokenizer(single_digits=True),
        **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA3),
    },
    keys={"attention.sliding_window": "gguf_window"},
    config=_gguf_config,
    mend=mistral.lost_window,
)
_TEXT = Conventions(
    control_tokens=(
        *("<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>"),
        *("<|eot_id|>", "<|eom_id|>", *mistral.CONTROL_TOKENS),
    )
)
FAMILIES = [Family("llama", "Llama", _spec, _GGUF, text=_TEXT)]
