"""Whole models through the real host. Each test's body runs in a process that has Metal."""

import numpy as np
import pytest

import kapitsa
from kapitsa import _core
from support.drafters import Scripted
from support.llms import PROMPT, VOCABULARY, load, outcome, path_lengths, path_to

# The backends sum in other orders, so a key or value may round to the next half. Even if all did,
# they would change by 2**-10 of their size at most.
TOLERANCE = 2**-10
OPTIONS = {"max_tokens": 12, "ignore_eos": True, "logprobs": 1}
SAMPLED = OPTIONS | {"temperature": 0.8, "seed": 1}
TARGETS = [
    "llama",
    "moe",
    "hybrid",
    "hybrid-moe",
    "smollm3",
    "granite",
    "gemma4",
    "gpt-oss",
    "ministral3",
    "lfm2-moe",
    "lfm3",
    "qwen4",
]


def check_logits(folder):
    gpu, cpu = load(folder, device="metal"), load(folder, device="cpu")
    ids = np.random.default_rng(0).integers(0, 300, 70).tolist()
    ours, theirs = gpu.logits(ids), cpu.logits(ids)
    errors = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
    assert 0 < errors.max() < TOLERANCE

    tree = kapitsa.Tree([9, 8, *ids[61:64], 7, 6, 5, 4], [-1, 0, 0, 2, 3, 2, 1, 4, 0])
    rows = gpu.logits(ids[:6], tree)
    for row in (6, 7, 8):
        tokens = [tree.tokens[at] for at in path_to(tree, row)]
        assert np.array_equal(rows[row], gpu.logits(ids[:6] + tokens)[-1])


def check_trees(folder, quantize):
    drafter = Scripted()
    kv = "f16" if quantize == "none" else "q8"  # measuring would take long under emulation
    llm = load(folder, drafter, device="metal", quantize=quantize, kv=kv)
    prompt = (PROMPT * 9)[:58]  # so that paths are compacted across the edge of a KV block
    for options, rows in ((OPTIONS, 8), (SAMPLED, 19)):
        plain = llm.generate(prompt, speculate=False, **options)
        drafter.follow(prompt + plain.tokens, decoys=1)
        reply = llm.generate(prompt, rows=rows, trace=True, **options)
        assert outcome(reply) == outcome(plain)
        assert max(path_lengths(reply)) >= 3
        assert reply.stats.cached_tokens > 0


def check_long_history(folder):
    """Beyond one split, a lone row's steps have a simdgroup each, and a large tree's do not."""
    llm = load(folder, device="metal")
    scorer = _core.Scorer(llm._runtime.model, llm._runtime.backend)
    ids = np.random.default_rng(0).integers(0, 300, 290).tolist()
    scorer.read(ids[:270], 0)
    together = np.array(scorer.branch(_core.Tree(ids[270:], list(range(-1, 19)))))
    for row, token in enumerate(ids[270:]):
        assert np.array_equal(scorer.read([token], 1)[0], together[row]), row


def check_bias_and_length(folder):
    drafter = Scripted()
    llm = load(folder, drafter, device="metal")
    first = llm.generate(PROMPT, speculate=False, **SAMPLED).tokens[0]
    for change in ({"logit_bias": {first: -100}}, {"min_tokens": 5, "stop_token_ids": [first]}):
        plain = llm.generate(PROMPT, speculate=False, **SAMPLED, **change)
        assert plain.tokens[0] != first
        drafter.follow(PROMPT + plain.tokens)
        assert outcome(llm.generate(PROMPT, rows=8, **SAMPLED, **change)) == outcome(plain)


def check_filters(folder):
    """The GPU filters, and the host does for the CPU."""
    drafter = Scripted()
    gpu, cpu = load(folder, drafter, device="metal"), load(folder, device="cpu")
    replies = set()
    for filters in (
        {"top_k": 20, "top_p": 0.5},
        {"top_k": 64, "min_p": 0.1},
        {"top_k": 3},
        {"top_k": 9, "top_p": 1e-60},
        {"top_k": 65},
    ):
        right = cpu.generate(PROMPT, **SAMPLED, **filters).tokens
        drafter.follow(PROMPT + right, decoys=1)
        assert gpu.generate(PROMPT, rows=8, **SAMPLED, **filters).tokens == right, filters
        replies.add(tuple(right))
    assert len(replies) == 5


def check_penalties(folder):
    """The GPU penalises each row by the text and its own path, and the host does for the CPU."""
    drafter = Scripted()
    gpu, cpu = load(folder, drafter, device="metal"), load(folder, device="cpu")
    for options, penalties in (
        (OPTIONS, {"repetition_penalty": 0.2}),
        (SAMPLED, {"presence_penalty": -6, "frequency_penalty": 2}),
        (SAMPLED | {"top_k": 20, "top_p": 0.8}, {"frequency_penalty": -1.5}),
    ):
        right = cpu.generate(PROMPT, **options, **penalties).tokens
        assert right != cpu.generate(PROMPT, **options).tokens, penalties
        drafter.follow(PROMPT + right, decoys=1)
        assert gpu.generate(PROMPT, rows=8, **options, **penalties).tokens == right, penalties


def check_batch(folder):
    llm = load(folder, "context", device="metal")
    prompts = [PROMPT * 2, PROMPT[:1], PROMPT[::-1]]
    options = SAMPLED | {"max_tokens": 6}
    together = llm.generate_batch(prompts, rows=3, **options)
    alone = [llm.generate(prompt, speculate=False, **options) for prompt in prompts]
    assert list(map(outcome, together)) == list(map(outcome, alone))
    assert alone[0].tokens == load(folder, device="cpu").generate(prompts[0], **options).tokens


def guesses(reply):
    """The drafter's probability for each path that it put in the tree of each round."""
    return {
        (number, *(item.tree.tokens[at] for at in path_to(item.tree, row))): item.draft_probs[row]
        for number, item in enumerate(reply.rounds)
        for row in range(1, len(item.tree.tokens))
    }


def check_drafters(folder, drafts):
    """The right text would not show a broken drafter, so its guesses must be the CPU's too."""
    options = OPTIONS | {"max_tokens": 8}
    # The context has something to offer only if the reply repeats a token of the prompt.
    llm = load(folder, device="cpu")
    prompts = ([*PROMPT, token] for token in range(VOCABULARY))
    prompt = next(ids for ids in prompts if llm.logits(ids)[-1].argmax() in PROMPT)
    plain = load(folder, device="metal").generate(prompt, **options)
    for draft in drafts:
        gpu, cpu = (
            load(folder, draft, device=device).generate(prompt, rows=8, trace=True, **options)
            for device in ("metal", "cpu")
        )
        assert outcome(gpu) == outcome(plain), draft
        ours, theirs = guesses(gpu), guesses(cpu)
        common = sorted(ours.keys() & theirs.keys())
        assert len(common) > len(theirs) / 2, draft  # a tree's shape also follows the clock
        # Logits below 8 pass through the target and the drafter, and a probability has two of them.
        logs = np.log([[ours[key], theirs[key]] for key in common])
        assert np.abs(logs[:, 0] - logs[:, 1]).max() < 2 * 2 * 8 * TOLERANCE, draft


@pytest.mark.parametrize("target", TARGETS)
def test_logits_are_near_the_cpus_and_exact_in_trees(on_metal, targets, target):
    on_metal(check_logits, targets[target])


@pytest.mark.parametrize(
    ("target", "quantize"),
    [
        ("llama", "q4"),
        ("moe", "q8"),
        ("hybrid", "none"),
        ("smollm3", "q4"),
        ("granite", "q8"),
        ("gemma4", "q8"),
        ("gpt-oss", "q4"),
        ("qwen4", "q8"),
    ],
)
def test_trees_give_the_reply_of_plain_decoding(on_metal, targets, target, quantize):
    on_metal(check_trees, targets[target], quantize)


def logits_on_metal(path, ids):
    return np.array(load(path, device="metal", kv="f16").logits(ids))


def test_ternary_bonsai_matches_transformers_and_is_exact_in_trees(on_metal, tmp_path):
    from support.bonsai import KINDS, bonsai_gguf, make_bonsai  # these import torch
    from support.reference import IDS, assert_implied

    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = make_bonsai(**sizes, **layers)
    path = bonsai_gguf(model, KINDS, block=64)[0].write(tmp_path / "model.gguf")
    ids = IDS[:20]
    assert_implied(on_metal(logits_on_metal, path, ids), model, ids=ids)  # nothing is rounded
    on_metal(check_trees, path, "auto")


def test_trees_give_the_reply_of_plain_decoding_on_mlx_weights(on_metal, tmp_path):
    from support.mlx_files import save_mlx  # these import torch
    from support.tiny import MOE, make_model

    assert save_mlx(tmp_path, make_model(MOE, moe_intermediate_size=64), [(4, 64)])
    on_metal(check_trees, tmp_path, "auto")


@pytest.mark.parametrize("target", ["hybrid", "gpt-oss"])
def test_a_lone_row_has_a_trees_bits_after_a_long_history(on_metal, targets, target):
    on_metal(check_long_history, targets[target])


def test_a_bias_and_a_least_length_hold_under_speculation(on_metal, targets):
    on_metal(check_bias_and_length, targets["llama"])


def test_filters_choose_the_tokens_that_the_host_would(on_metal, targets):
    on_metal(check_filters, targets["llama"])


def test_penalties_choose_the_tokens_that_the_host_would(on_metal, targets):
    on_metal(check_penalties, targets["llama"])


@pytest.mark.parametrize("target", ["hybrid-moe", "gemma4", "qwen4"])
def test_a_batch_gives_each_prompt_its_own_reply(on_metal, targets, target):
    on_metal(check_batch, targets[target])


@pytest.mark.parametrize("target", ["llama", "moe", "hybrid"])
def test_each_drafter_guesses_as_on_the_cpu(on_metal, targets, block_drafters, target):
    drafts = [folder for (_, name), folder in block_drafters.items() if name == target]
    drafts += ["context", targets[target]] + ["mtp"] * (target == "hybrid")
    on_metal(check_drafters, targets[target], drafts)


def test_an_mtp_head_with_experts_guesses_as_on_the_cpu(on_metal, targets):
    on_metal(check_drafters, targets["hybrid-moe"], ["mtp"])


def test_qwen4s_mtp_head_and_qwen4_itself_guess_as_on_the_cpu(on_metal, targets):
    on_metal(check_drafters, targets["qwen4"], ["mtp", targets["qwen4"]])


def check_long_budget(folder):
    """The budget is longer than a split, and half of all groups tie at a score of 0."""
    ids = np.random.default_rng(0).integers(0, 300, 300).tolist()
    rows = []
    for device in ("cpu", "metal"):
        llm = load(folder, device=device)
        scorer = _core.Scorer(llm._runtime.model, llm._runtime.backend)
        scorer.read(ids[:280], 0)
        rows.append(np.array(scorer.branch(_core.Tree(ids[280:], list(range(-1, 19))))))
    theirs, ours = rows
    assert (
        np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
    ).max() < TOLERANCE
    for row, token in enumerate(ids[280:286]):
        assert np.array_equal(scorer.read([token], 1)[0], ours[row]), row


def test_sparse_attention_with_ties_and_a_long_budget(on_metal, tmp_path):
    from support.tiny import QWEN4, make_model, save_model  # imports torch

    sizes = {"indexer_n_heads": 1, "indexer_budget": 258, "indexer_compress_ratio": 3}
    model = make_model(QWEN4, num_hidden_layers=1, layer_types=["full_attention"], **sizes)
    on_metal(check_long_budget, save_model(tmp_path, model))


def test_eagle_an_assistant_and_another_vocabulary_guess_as_on_the_cpu(on_metal, targets, tmp_path):
    from support.assistant import CLUSTERS, make_assistant  # these import torch
    from support.eagle import eagle_settings, eagle_tensors, save_eagle
    from support.tiny import GEMMA4, make_model, make_tokenizer, save_model

    settings = eagle_settings(fc_norm=True, norm_before_residual=True)
    shared_keys = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    assistant = make_assistant(make_model(GEMMA4), shared_keys, **CLUSTERS)
    drafts = [
        save_eagle(tmp_path / "eagle", settings, eagle_tensors(settings)),
        save_model(tmp_path / "assistant", assistant, tokenizer=False),
        save_model(tmp_path / "other", tokenizer=make_tokenizer(["other words, 123"], 270)),
    ]
    on_metal(check_drafters, targets["gemma4"], drafts)
