"""Which published drafter belongs to which target."""

import pytest

from kapitsa._models import map_model, pairs
from kapitsa._models.layout import Spec
from support.tiny import SMOL

QWEN3, QWEN35 = 151936, 248320


@pytest.mark.parametrize(
    ("name", "hidden", "vocabulary", "drafter"),
    [
        ("Qwen/Qwen3.5-4B", 2560, QWEN35, "z-lab/Qwen3.5-4B-DFlash"),
        ("mlx-community/Qwen3.5-4B-MLX-4bit", 2560, QWEN35, "z-lab/Qwen3.5-4B-DFlash"),
        ("unsloth/Qwen3.5-9B-GGUF:Q4_K_M", 4096, QWEN35, "z-lab/Qwen3.5-9B-DFlash"),
        ("./Qwen_Qwen3.8-27B-Q6_K.gguf", 5120, QWEN35, "z-lab/Qwen3.8-27B-DFlash2"),
        ("Qwen/Qwen3.6-27B", 5120, QWEN35, "z-lab/Qwen3.6-27B-DFlash"),
        ("./qwen3-4b-trials/Qwen3-8B", 4096, QWEN3, "z-lab/Qwen3-8B-DFlash-b16"),
        ("./qwen3-4b-trials/Qwen3-0.6B", 1024, QWEN3, None),
        ("Qwen/Qwen3-4B-Instruct-2507", 2560, QWEN3, None),
        ("Qwen/Qwen3.5-4B-Base", 2560, QWEN35, None),
        ("Qwen/Qwen3-4B", 2560, 32000, None),
    ],
)
def test_a_trained_drafter_is_known_by_the_targets_name_and_sizes(
    name, hidden, vocabulary, drafter
):
    spec = Spec(2, hidden, 4, 2, 32, 32, vocabulary, context=64, feed_forward=64)
    assert pairs.known_drafter(name, spec, chat=True) == drafter


def test_smollm2_1_7b_is_paired_with_135m():
    config = {
        "model_type": "llama",
        "num_hidden_layers": 24,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "vocab_size": 49152,
        "max_position_embeddings": 8192,
    }
    spec, deeper = (map_model(c).spec for c in (config, config | {"num_hidden_layers": 30}))
    assert pairs.known_drafter("any", spec, chat=True) == SMOL
    assert pairs.known_drafter("any", spec, chat=False) == SMOL.removesuffix("-Instruct")
    assert pairs.known_drafter("any", deeper, chat=True) is None
