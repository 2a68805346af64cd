"""A request gains nothing from those with another salt, so it can learn nothing of them."""

import random

import pytest

from support.llms import engine_of, load, outcome, request_of
from support.memorising import mixed_text, train_tokenizer
from support.tiny import GEMMA4, HYBRID, make_model, save_model

OPTIONS = {"max_tokens": 24, "ignore_eos": True, "logprobs": 1}
IDS = random.Random(0).choices(range(2, 300), k=200)
UNCACHED = {"cache_prompt": False}
STRANGERS = [
    ({"cache_salt": "a"}, {"cache_salt": "b"}),
    ({"cache_salt": "a"}, {"cache_salt": "a\0"}),
    ({"cache_salt": "a"}, {}),
    ({}, {"cache_salt": "a"}),
    (UNCACHED, {}),
    ({}, UNCACHED),
    (UNCACHED | {"cache_salt": "a"}, UNCACHED | {"cache_salt": "a"}),
]
FRIENDS = [({}, {"cache_prompt": True}), ({"cache_salt": "é"}, {"cache_salt": "é"})]
PAIRS = [(*pair, False) for pair in STRANGERS] + [(*pair, True) for pair in FRIENDS]


@pytest.fixture(scope="module", params=["llama", HYBRID, GEMMA4])
def folder(request, tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), make_model(request.param))


def test_in_memory_and_on_disk(folder, tmp_path):
    for n, (first, second, shares) in enumerate(PAIRS):
        llm = load(folder, cache_dir=tmp_path / str(n))
        expected = llm.generate(IDS, **OPTIONS, **first)
        for reader in (load(folder, cache_dir=tmp_path / str(n)), llm):
            reply = reader.generate(IDS, **OPTIONS, **second)
            assert reply.stats.cached_tokens == (199 if shares else 0), (first, second)
            assert outcome(reply) == outcome(expected)


def test_among_waiting_and_running_prompts(folder):
    for first, second, shares in PAIRS:
        llm = load(folder)
        engine = engine_of(llm)
        engine.add(request_of(llm, [*IDS, 5, 5], OPTIONS | first))
        later = engine.add(request_of(llm, [*IDS, 6, 6], OPTIONS | second))
        while later not in engine.ready():
            engine.step()
        assert engine.take(later).progress.cached == (200 if shares else 0), (first, second)


def test_an_uncached_prompt_leaves_nothing_even_in_unused_slots(tiny, tmp_path):
    def files(name, *earlier):
        llm = load(tiny, cache_dir=tmp_path / name)
        for prompt in earlier:
            llm.generate(prompt, **OPTIONS, **UNCACHED)
        assert engine_of(llm).cache_bytes == 0
        llm.generate([7] * 40, max_tokens=1)
        return {path.read_bytes() for path in (tmp_path / name).rglob("*.*")}

    assert files("after", IDS) == files("alone") != set()


def guesses(llm, prompt, options):
    """Each round's, when only one level is drafted and the budget so has no say."""
    reply = llm.generate(prompt, rows=2, chain=True, trace=True, **OPTIONS, **options)
    return reply.rounds[0].tree.tokens, reply.rounds[0].draft_probs


def test_the_context_drafter_recycles_only_its_own_salts_choices(tiny):
    fresh = guesses(load(tiny, "context"), IDS, {})
    for first, second, shares in PAIRS:
        llm = load(tiny, "context", cache_mb=0)
        guesses(llm, IDS, first)
        assert (guesses(llm, IDS, second) != fresh) == shares, (first, second)


@pytest.mark.parametrize("cache_mb", [0, 64])
def test_past_replies_serve_only_their_own_salt_and_only_with_the_prefix_cache(tiny, cache_mb):
    for first, second, shares in PAIRS:
        llm = load(tiny, "context", cache_mb=cache_mb)
        guesses(llm, IDS, first)
        _, probabilities = guesses(llm, IDS, second)
        # Recycled choices alone are never claimed to be this likely.
        assert (max(probabilities[1:], default=0) > 0.9) == (shares and cache_mb > 0), (
            first,
            second,
        )


def test_a_drafter_of_another_vocabulary_learns_only_its_own_salts_words(tmp_path):
    text = mixed_text(random.Random(0), 300)
    target, draft = (
        save_model(
            tmp_path / str(size), make_model(), tokenizer=train_tokenizer("gpt4", [text], size)
        )
        for size in (320, 260)
    )

    def heard(llm, options):
        return [guesses(llm, word, options) for word in ("a", "b", "7", "?")]

    fresh = heard(load(target, draft), {})
    for first, second, shares in [(*STRANGERS[0], False), (*STRANGERS[4], False), PAIRS[-1]]:
        llm = load(target, draft, cache_mb=0)
        guesses(llm, text[:600], first)
        assert (heard(llm, second) != fresh) == shares, (first, second)
