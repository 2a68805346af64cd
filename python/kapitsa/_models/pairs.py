"""Which published drafter goes with which target under draft="auto"."""

import re

from kapitsa._models.layout import Spec

# SmolLM2-1.7B goes by its sizes, so that fine-tunes are recognised too. Any model with its
# vocabulary can draft for it.
_SMOL_SIZES = (24, 2048, 8192, 49152)

# A trained drafter fits one set of weights, and successive Qwen releases share their shapes. So
# these go by the name, which MLX and GGUF copies keep. A path may hold another model's name too,
# so the hidden size and the vocabulary must also agree.
_TRAINED = (
    ("qwen3-4b", 2560, 151936, "z-lab/Qwen3-4B-DFlash-b16"),
    ("qwen3-8b", 4096, 151936, "z-lab/Qwen3-8B-DFlash-b16"),
    ("qwen3-14b", 5120, 151936, "deepseek-ai/dspark_qwen3_14b_block7"),
    ("qwen3-coder-30b-a3b", 2048, 151936, "z-lab/Qwen3-Coder-30B-A3B-DFlash"),
    ("qwen3.5-4b", 2560, 248320, "z-lab/Qwen3.5-4B-DFlash"),
    ("qwen3.5-9b", 4096, 248320, "z-lab/Qwen3.5-9B-DFlash"),
    ("qwen3.5-27b", 5120, 248320, "z-lab/Qwen3.5-27B-DFlash"),
    ("qwen3.5-35b-a3b", 2048, 248320, "z-lab/Qwen3.5-35B-A3B-DFlash"),
    ("qwen3.5-122b-a10b", 3072, 248320, "z-lab/Qwen3.5-122B-A10B-DFlash"),
    ("qwen3.6-27b", 5120, 248320, "z-lab/Qwen3.6-27B-DFlash"),
    ("qwen3.6-35b-a3b", 2048, 248320, "incoai/Qwen3.6-35B-A3B-DFlash2"),
    ("qwen3.8-27b", 5120, 248320, "z-lab/Qwen3.8-27B-DFlash2"),
    ("llama-3.1-8b-instruct", 4096, 128256, "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat"),
)
_OTHER_WEIGHTS = re.compile(r"-(base|instruct-2507|thinking-2507)")


def known_drafter(name: str, spec: Spec, chat: bool) -> str | None:
    """`name` is the hub id or the path that the target was loaded by."""
    if (spec.layers, spec.hidden, spec.feed_forward, spec.vocabulary) == _SMOL_SIZES:
        return "HuggingFaceTB/SmolLM2-135M" + ("-Instruct" if chat else "")
    spelled = name.lower().replace("_", "-")
    for target, hidden, vocabulary, drafter in _TRAINED:
        _, found, rest = spelled.rpartition(target)
        fits = (hidden, vocabulary) == (spec.hidden, spec.vocabulary)
        if found and fits and not _OTHER_WEIGHTS.match(rest):
            return drafter
    return None
