"""Whole batches on 64 threads give the replies of plain decoding on one."""

import random

import pytest

from support.llms import load, outcome, pin_threads
from support.tiny import GEMMA4, HYBRID_MOE, LFM3, QWEN4_MOE, make_model, save_model

OPTIONS = {"max_tokens": 10, "ignore_eos": True, "logprobs": 2, "seed": 3}
SAMPLING = {"temperature": 0.1, "top_p": 0.9, "presence_penalty": 0.2}
# The longest has three splits of 8-bit attention, which many threads take apart.
PROMPTS = [random.Random(count).choices(range(2, 300), k=count) for count in (3, 70, 1100)]
TIES = {"indexer_n_heads": 1, "indexer_budget": 600}  # half of all scores are 0


@pytest.mark.parametrize(
    ("family", "config", "kv"),
    [
        ("llama", {}, "f16"),
        (HYBRID_MOE, {}, "q8"),
        (GEMMA4, {}, "q8"),
        (LFM3, {}, "q8"),
        (QWEN4_MOE, TIES, "q8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_64_threads_change_no_bit(tmp_path, family, config, kv):
    folder = save_model(tmp_path, make_model(family, **config))
    plain = load(folder, quantize="q8", kv=kv)
    llm = pin_threads(load(folder, [folder, "context"], quantize="q8", kv=kv, threads=64))
    replies = llm.generate_batch(PROMPTS, rows=9, **OPTIONS, **SAMPLING)
    expected = [plain.generate(prompt, **OPTIONS, **SAMPLING) for prompt in PROMPTS]
    assert [*map(outcome, replies)] == [*map(outcome, expected)]
    assert all(reply.stats.accepted > 0 for reply in replies)
