"""Which published drafter belongs to which target."""

import pytest

from kapitsa._models.registry import known_drafter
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
    sizes = {"layers": 2, "hidden": hidden, "vocabulary": vocabulary, "feed_forward": 64}
    assert known_drafter(name, sizes, chat=True) == drafter


def test_smollm2_1_7b_is_paired_with_135m():
    sizes = {"layers": 24, "hidden": 2048, "feed_forward": 8192, "vocabulary": 49152, "heads": 32}
    assert known_drafter("any", sizes, chat=True) == SMOL
    assert known_drafter("any", sizes, chat=False) == SMOL.removesuffix("-Instruct")
    assert known_drafter("any", sizes | {"layers": 30}, chat=True) is None
