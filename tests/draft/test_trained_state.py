"""A trained drafter's scores depend on the text alone, however its context came to be read."""

import pytest
import tokenizers
import transformers

from kapitsa._engine.job import round_of
from support.checkpoints import IDS
from support.draft_scores import GREEDY, LONG
from support.drafters import Scripted
from support.llms import engine_of, load, path_to, request_of, set_clock
from support.tiny import HYBRID, make_model, save_model
from support.trained import KINDS, add_mtp_head, save_drafter

CHAIN = GREEDY | {"rows": 5, "chain": True, "max_tokens": 12}
PAIRS = [("qwen3", "dflash"), ("qwen3", "lilicorr"), *((HYBRID, kind) for kind in (*KINDS, "mtp"))]


@pytest.fixture(params=PAIRS, ids="-".join)
def open_llm(request, targets, tmp_path):
    family, kind = request.param
    folder = targets(family)[0]
    keen = {"enable_confidence_head": False}  # so that the budget gives its guesses rows
    draft = kind if kind == "mtp" else save_drafter(tmp_path, folder, kind, **keen)
    return lambda *others, **options: load(folder, [draft, *others], **options)


def drafts(reply):
    assert reply.stats.drafted > 0
    return [(item.tree, item.draft_probs) for item in reply.rounds]


def test_a_cached_prompt_gives_the_same_bits(open_llm):
    cold, warm = open_llm(cache_mb=0), open_llm()
    first = warm.generate(LONG, **CHAIN)
    assert drafts(first) == drafts(cold.generate(LONG, **CHAIN))
    for prompt, least in [
        (LONG, 0.95 * len(LONG)),
        ([*LONG, *first.tokens, *IDS], len(LONG)),
        (LONG[:100] + IDS, 0),
        (LONG[:100] + IDS[::-1], 90),
    ]:
        reply = warm.generate(prompt, **CHAIN)
        assert reply.stats.cached_tokens >= least
        assert drafts(reply) == drafts(cold.generate(prompt, **CHAIN))


def test_a_prompt_that_was_cached_without_drafting_gives_the_same_bits(open_llm):
    cold, warm = open_llm(cache_mb=0), open_llm()
    warm.generate(LONG, speculate=False, max_tokens=4)
    assert drafts(warm.generate(LONG, **CHAIN)) == drafts(cold.generate(LONG, **CHAIN))


def test_a_batch_gives_the_same_bits(open_llm):
    llm = open_llm(cache_mb=0)
    prompts = [IDS[:1], LONG, IDS, LONG[5:70]]
    alone = [drafts(llm.generate(prompt, **CHAIN)) for prompt in prompts]
    assert [drafts(reply) for reply in llm.generate_batch(prompts, **CHAIN)] == alone


def test_positions_that_went_by_without_drafting_are_all_read(open_llm):
    """The budget passes the drafter over while a script is always right, until it is reset."""
    scripted, options = Scripted(), GREEDY | {"max_tokens": 600}
    llm = set_clock(open_llm(scripted))
    budget = engine_of(llm).budget
    unlearned = budget.save()
    text = IDS + llm.generate(IDS, speculate=False, **options).tokens
    scripted.follow(text)

    engine = engine_of(llm)
    sequence = engine.add(request_of(llm, IDS, options))
    length = last_asked = len(IDS)
    tested = 0
    while length - last_asked <= 100:
        engine.step()
        output = engine.take(sequence)
        length += len(output.tokens)
        if output.progress.tested[0] > tested:
            tested, last_asked = output.progress.tested[0], length
    scripted.follow([])
    budget.load(unlearned)
    engine.step()
    (late,) = (round_of(trace, llm._runtime.drafters) for trace in engine.take(sequence).rounds)

    cold = open_llm(cache_mb=0).generate(text[: length - 1], **GREEDY, rows=64, max_tokens=2)
    known = probabilities_by_path(cold.rounds[0])
    shared = {path: p for path, p in probabilities_by_path(late).items() if path in known}
    assert shared
    assert shared.items() <= known.items()


def probabilities_by_path(item):
    tree = item.tree
    return {
        tuple(tree.tokens[at] for at in path_to(tree, row)): item.draft_probs[row]
        for row in range(1, len(tree))
    }


@pytest.fixture(scope="module")
def large_vocabulary(tmp_path_factory):
    words = {f"w{n}": n for n in range(65536)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(words, []))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    model = make_model(HYBRID, vocab_size=len(words), tie_word_embeddings=True)
    return add_mtp_head(save_model(tmp_path_factory.mktemp("large"), model, tokenizer=wrapped))


@pytest.mark.parametrize("kind", [*KINDS, "mtp"])
def test_a_quantised_drafter_scores_the_ids_that_the_text_uses(large_vocabulary, tmp_path, kind):
    draft = kind if kind == "mtp" else save_drafter(tmp_path, large_vocabulary, kind)

    def highest_guess(llm, prompt):
        (item,) = llm.generate(prompt, **GREEDY, rows=64, max_tokens=2).rounds
        return max(item.tree.tokens[1:])

    llm = load(large_vocabulary, draft, quantize="q8")
    assert highest_guess(llm, LONG) < 32768
    assert highest_guess(llm, [65000 + token for token in LONG]) >= 32768
    assert highest_guess(load(large_vocabulary, draft), LONG) >= 32768
