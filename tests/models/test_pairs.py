"""Which published drafter belongs to which target."""

import pytest

from kapitsa._base.model_names import mtp_files
from kapitsa._models.pairs import all_pairs, small_models, trained_drafter
from support.tiny import SMOL

QWEN3, QWEN35, LLAMA = 151936, 248320, 128256
FOR_LLAMA = "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat"
SNAPSHOT = f"/hub/models--Qwen--Qwen3-8B/snapshots/{'9c92' * 10}/"


@pytest.mark.parametrize(
    ("name", "hidden", "vocabulary", "drafter"),
    [
        ("Qwen/Qwen3.5-4B", 2560, QWEN35, "z-lab/Qwen3.5-4B-DFlash"),
        ("Qwen/Qwen3.5-4B@refs/pr/2", 2560, QWEN35, "z-lab/Qwen3.5-4B-DFlash"),
        ("qwen3_5-4b", 2560, QWEN35, "z-lab/Qwen3.5-4B-DFlash"),
        ("mlx-community/Qwen3.5-4B-MLX-4bit", 2560, QWEN35, "z-lab/Qwen3.5-4B-DFlash"),
        ("unsloth/Qwen3.5-9B-GGUF:Q4_K_M", 4096, QWEN35, "z-lab/Qwen3.5-9B-DFlash"),
        ("Qwen3.5-9B-UD-Q4_K_XL-00001-of-00002.gguf", 4096, QWEN35, "z-lab/Qwen3.5-9B-DFlash"),
        ("/m/Qwen3.5-9B/IQ4_XS/model.gguf", 4096, QWEN35, "z-lab/Qwen3.5-9B-DFlash"),
        ("./Qwen_Qwen3.8-27B-Q6_K.gguf", 5120, QWEN35, "z-lab/Qwen3.8-27B-DFlash2"),
        ("/m/qwen3.6-27b/Qwen3.8-27B-Q4_0.gguf", 5120, QWEN35, "z-lab/Qwen3.8-27B-DFlash2"),
        ("Qwen/Qwen3.6-27B", 5120, QWEN35, "z-lab/Qwen3.6-27B-DFlash"),
        ("unsloth/Qwen4-35B-A3B-GGUF:Q4_K_M", 2048, QWEN35, "RadixArk/Qwen4-35B-A3B-Dflash2"),
        ("./qwen3-4b-trials/Qwen3-8B", 4096, QWEN3, "z-lab/Qwen3-8B-DFlash-b16"),
        ("/home/ann@corp/Qwen3-8B", 4096, QWEN3, "z-lab/Qwen3-8B-DFlash-b16"),
        ("/runs/10:30/Qwen3-8B", 4096, QWEN3, "z-lab/Qwen3-8B-DFlash-b16"),
        ("/m/Qwen3-8B/10:30/my-tune.gguf", 4096, QWEN3, None),
        ("/m/Qwen3-8B@tuned", 4096, QWEN3, None),
        ("RedHatAI/Qwen3-8B-FP8-dynamic", 4096, QWEN3, "z-lab/Qwen3-8B-DFlash-b16"),
        ("Qwen3-8B-IQ4_XS-imat.gguf", 4096, QWEN3, "z-lab/Qwen3-8B-DFlash-b16"),
        ("Qwen3.5-35B-A3B-MXFP4_MOE.gguf", 2048, QWEN35, "z-lab/Qwen3.5-35B-A3B-DFlash"),
        (SNAPSHOT, 4096, QWEN3, "z-lab/Qwen3-8B-DFlash-b16"),
        ("Meta-Llama-3.1-8B-Instruct-Q8_0.gguf", 4096, LLAMA, FOR_LLAMA),
        ("deepseek-ai/DeepSeek-R1-0528-Qwen3-8B", 4096, QWEN3, None),
        ("someone/Qwen3-8B-abliterated", 4096, QWEN3, None),
        ("/m/qwen3-8b/my-tune.gguf", 4096, QWEN3, None),
        ("./qwen3-4b-trials/Qwen3-0.6B", 1024, QWEN3, None),
        ("Qwen/Qwen3-4B-Instruct-2507", 2560, QWEN3, None),
        ("Qwen/Qwen3.5-4B-Base", 2560, QWEN35, None),
        ("Qwen/Qwen3-4B", 2560, 32000, None),
        ("model.gguf", 2560, QWEN3, None),
    ],
)
def test_a_trained_drafter_is_known_by_the_targets_name_and_sizes(
    name, hidden, vocabulary, drafter
):
    pair = trained_drafter(name, {"layers": 2, "hidden": hidden, "vocabulary": vocabulary})
    assert (pair and pair.drafter) == drafter


def test_each_line_of_the_table_can_be_reached():
    for pair in all_pairs()["trained"]:
        assert trained_drafter(f"maker/{pair.target}-GGUF:Q4_0", pair.sizes) is pair


@pytest.mark.parametrize(
    ("name", "vocabulary", "megabytes", "drafters"),
    [
        ("deepseek-ai/DeepSeek-R1-0528-Qwen3-8B", QWEN3, 4300, ["Qwen/Qwen3-0.6B", SMOL]),
        ("Qwen/Qwen3-4B-Instruct-2507", QWEN3, 2300, [SMOL]),
        ("HuggingFaceTB/SmolLM3-3B", LLAMA, 1730, [SMOL]),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", 49155, 460, []),
    ],
)
def test_a_small_model_is_taken_where_its_step_is_cheap(name, vocabulary, megabytes, drafters):
    assert small_models(name, {"vocabulary": vocabulary}, True, megabytes) == drafters


def test_smollm2_1_7b_is_paired_with_135m():
    sizes = {"layers": 24, "hidden": 2048, "feed_forward": 8192, "vocabulary": 49152, "heads": 32}
    assert small_models("any", sizes, True, 1000) == [SMOL]
    assert small_models("any", sizes, False, 500) == [SMOL.removesuffix("-Instruct")]
    assert small_models("any", sizes | {"layers": 30}, True, 500) == []


def test_an_mtp_file_goes_by_its_models_name():
    heads = ["mtp-X2-4B-Q4_0.gguf", "mtp-X2-4B-Q8_0.gguf", "mtp-X2-4B-BF16.gguf", "mtp-X2-F16.gguf"]
    others = ["mtp-X2-9B-Q4_0.gguf", "mtp-X2-4B-Tuned-Q4_0.gguf", "X2-4B-Q8_0.gguf"]
    assert mtp_files("X2-4B-Q4_0.gguf", [*others, *reversed(heads)]) == heads
    assert mtp_files("X2-0.8B-F16.gguf", heads) == ["mtp-X2-F16.gguf"]
