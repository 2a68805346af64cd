"""Drafting from the caller's prediction."""

import random

import pytest

from kapitsa import KapitsaError
from support.llms import load, outcome, set_clock
from support.memorising import make_memoriser, mixed_text, train_tokenizer
from support.tiny import save_model

OPENING = "One pass"


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    """A model without drafters, the words that it recites, and how many tokens they have."""
    chance = random.Random(0)
    tokenizer = train_tokenizer("gpt4", [mixed_text(chance, 60) for _ in range(40)], 640)
    text = " " + mixed_text(chance, 110).lstrip()
    reply = tokenizer.encode(text)
    model = make_memoriser(tokenizer.encode(OPENING) + reply, len(tokenizer))
    folder = save_model(tmp_path_factory.mktemp("known"), model, tokenizer=tokenizer)
    return folder, text, len(reply)


def recite(known, prediction, draft="none", **options):
    folder, text, count = known
    llm = set_clock(load(folder, draft))
    reply = llm.generate(OPENING, max_tokens=count, prediction=prediction, **options)
    assert reply.text == text
    return reply


def per_round(reply):
    return (len(reply.tokens) - 1) / reply.stats.rounds


def test_a_right_prediction_fills_every_tree(known):
    reply = recite(known, known[1], rows=8, trace=True)
    assert {len(item.path) for item in reply.rounds[:-1]} == {8}
    assert reply.rounds[0].proposers[1] == ["prediction"]
    assert reply.stats.accepted_prediction_tokens == known[2]
    assert reply.stats.rejected_prediction_tokens == 0


EDITS = {
    "a changed word": lambda words, at: [*words[:at], "zebra", *words[at + 1 :]],
    "an extra word": lambda words, at: [*words[:at], "zebra", *words[at:]],
    "a missing word": lambda words, at: [*words[:at], *words[at + 1 :]],
    "an extra passage": lambda words, at: [*words[:at], *["zebra"] * 12, *words[at:]],
}


@pytest.mark.parametrize("draft", ["none", "context"])
@pytest.mark.parametrize("edit", EDITS)
def test_it_finds_its_place_after_two_edits_in_a_hundred_tokens(known, edit, draft):
    words, edits = known[1].split(" "), round(known[2] / 50)
    for number in range(edits, 0, -1):
        words = EDITS[edit](words, number * len(known[1].split(" ")) // (edits + 1))
    reply = recite(known, " ".join(words), draft, rows=8)
    assert per_round(reply) >= 5
    assert 0.85 * known[2] < reply.stats.accepted_prediction_tokens <= known[2]
    assert (reply.stats.rejected_prediction_tokens > 0) or edit == "a missing word"


def test_it_finds_a_part_that_was_moved_or_that_starts_late(known):
    text = known[1]
    middle = text.index(" ", len(text) // 2)
    assert per_round(recite(known, text[middle:] + text[:middle], rows=8)) >= 6
    late = recite(known, text[middle:], rows=8).stats
    assert late.accepted_prediction_tokens > 0.4 * known[2]
    assert late.rejected_prediction_tokens < 5


def test_a_useless_prediction_is_hardly_ever_given_a_row(known):
    stats = recite(known, "Zqj xzq jjq; qzx! " * 8).stats
    assert stats.drafted <= 0.05 * known[2]
    assert stats.accepted_prediction_tokens == 0
    assert stats.rejected_prediction_tokens > 40
    assert stats.warning is None


@pytest.mark.parametrize("accept", ["match", "ratio"])
def test_a_seed_gives_its_text_and_an_empty_prediction_is_none(tiny, accept):
    llm = load(tiny, "context", cache_mb=16)
    options = {"max_tokens": 40, "temperature": 0.8, "seed": 5, "ignore_eos": True}
    plain = llm.generate(OPENING, speculate=False, prediction="unused", **options)
    assert outcome(llm.generate(OPENING, prediction="", **options)) == outcome(plain)
    reply = llm.generate(OPENING, prediction=plain.text, rows=4, accept=accept, **options)
    assert outcome(reply) == outcome(plain) or accept == "ratio"
    assert list(reply.stats.first_choices) == ["context", "prediction"]


@pytest.mark.parametrize(
    ("prediction", "message"),
    [
        ([1, 2], "prediction must be a string"),
        ("x " * 3000, "the prediction is too long"),
        ("x " * 3_000_000, "the prediction is too long"),
    ],
    ids=["ids", "long", "huge"],
)
def test_a_bad_prediction_is_refused(tiny, prediction, message):
    with pytest.raises(KapitsaError, match=message):
        load(tiny).generate(OPENING, prediction=prediction)


def test_it_needs_one_of_the_eight_places_for_drafters(tiny):
    llm = load(tiny, ["context"] * 8)
    with pytest.raises(KapitsaError, match="a prediction counts as a drafter"):
        llm.generate(OPENING, prediction="text")
    assert len(llm.generate(OPENING, max_tokens=3, ignore_eos=True).tokens) == 3


@pytest.mark.parametrize("draft", ["none", "context", "itself"])
def test_a_snapshot_on_disk_serves_with_or_without_one(tiny, tmp_path, draft):
    prompt, cached = list(range(2, 300)), []
    for prediction in ("the tree", None, "the text"):
        llm = load(tiny, tiny if draft == "itself" else draft, cache_dir=tmp_path)
        cached.append(llm.generate(prompt, max_tokens=4, prediction=prediction).stats.cached_tokens)
        llm.close()
    assert cached[0] == 0
    assert min(cached[1:]) >= 256
