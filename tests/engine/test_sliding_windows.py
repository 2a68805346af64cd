"""A sliding layer keeps only the blocks that it can still see."""

import random

import pytest

from support.agent import save_agent, text_of_length, turns
from support.llms import engine_of, load, outcome, request_of
from support.tiny import GEMMA4, make_model, save_model

WINDOW, BLOCK = 128, 64
OPTIONS = {"max_tokens": 8, "temperature": 0.8, "seed": 3, "ignore_eos": True, "logprobs": 1}
IDS = random.Random(0).choices(range(2, 300), k=10 * WINDOW)  # without the ends of turns


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    def folder(family):
        model = make_model(family, sliding_window=WINDOW)
        return save_model(tmp_path_factory.mktemp(family), model)

    return {family: folder(family) for family in ("mistral", GEMMA4)}


@pytest.mark.parametrize(("family", "full_groups"), [("mistral", 0), (GEMMA4, 1)])
def test_its_memory_stops_growing(folders, family, full_groups):
    llm = load(folders[family], "context", cache_mb=0)
    engine, options = engine_of(llm), OPTIONS | {"max_tokens": 10 * WINDOW, "rows": 4}
    sequence, length, sliding = engine.add(request_of(llm, IDS[:5], options)), 5, []
    while engine.step() or engine.busy():
        length += len(engine.take(sequence).tokens)
        sliding.append(engine.kv_blocks_in_use - full_groups * -(-length // BLOCK))
    assert length > 9 * WINDOW
    # The window may lie across one block more than it fills, and the tree may open another.
    assert WINDOW // BLOCK <= sliding[-1] <= max(sliding) <= WINDOW // BLOCK + 2 + full_groups


@pytest.mark.parametrize("family", ["mistral", GEMMA4])
def test_a_second_turn_hits_the_prefix_cache_at_ten_times_the_window(folders, family):
    warm, cold = load(folders[family]), load(folders[family], cache_mb=0)

    def computed(prompt):
        reply = warm.generate(prompt, **OPTIONS)
        assert outcome(reply) == outcome(cold.generate(prompt, **OPTIONS))
        return len(prompt) - reply.stats.cached_tokens, reply.tokens

    _, answer = computed(IDS)
    assert computed([*IDS, *answer, 7, 8])[0] == 3
    assert computed(IDS)[0] == 1
    assert computed([*IDS[:300], 7, 8])[0] == 302  # those keys are gone
    assert computed([*IDS[:300], 9])[0] == 1  # and then a snapshot is taken where prompts part


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_long_chat_leaves_its_system_prompt_cached(tmp_path, on_disk):
    """Each short turn's snapshot can be cut back to the one before it, but not much further."""
    folder = save_agent(tmp_path / "model", GEMMA4, sliding_window=WINDOW)
    llm = load(folder, **({"cache_dir": tmp_path, "cache_mb": 0} if on_disk else {}))
    system = ("system", text_of_length(400))
    chat = [system, ("user", "hi")]
    for n in range(10):
        llm.generate(turns(*chat), max_tokens=300, ignore_eos=True)
        chat += [("assistant", text_of_length(20, n)), ("user", text_of_length(20, n + 10))]
    assert llm.generate(turns(system, ("user", "new")), max_tokens=1).stats.cached_tokens >= 400
