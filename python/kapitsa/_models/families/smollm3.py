"""SmolLM3: Llama without RoPE in every fourth layer."""

from dataclasses import replace

from kapitsa._formats.config import Config
from kapitsa._formats.conventions import Conventions
from kapitsa._formats.gguf.vocabulary import PreTokenizer, word_pattern
from kapitsa._models import common
from kapitsa._models.family import Family, Gguf
from kapitsa._models.spec import Layer, Spec


def _spec(config: Config) -> Spec:
    config = config.with_defaults({"tie_word_embeddings": True, "rope_theta": 2e6})
    indices, step = common.layer_indices(config), config.size("no_rope_layer_interval", 4)
    has_rope = [(index + 1) % step > 0 for index in indices]
    if "no_rope_layers" in config:  # despite its name, 1 is a layer with RoPE
        has_rope = config.flags("no_rope_layers", len(indices))
    if "layer_types" in config:
        config.layer_types(len(indices), "full_attention")
    elif config.flag("use_sliding_window"):
        config.refuse("sliding_window")
    attention, dense = common.attention(config), common.dense(config)
    mixers = [attention if rope else replace(attention, rope=()) for rope in has_rope]
    return common.decoder(config, [Layer(mixer, dense) for mixer in mixers])


_GGUF = Gguf(
    "smollm3",
    end_tokens=("<|im_end|>",),
    interleaved_rope=True,
    pre_tokenizers={"smaug-bpe": PreTokenizer(word_pattern(), whole_words=True)},
    keys={"attention.rope_pattern": "no_rope_layers"},
)
_TEXT = Conventions(sampling={"temperature": 0.6, "top_p": 0.95})
FAMILIES = [Family("smollm3", "SmolLM3", _spec, _GGUF, text=_TEXT)]
