"""A later prompt reuses what an earlier one read, and gets the reply of a cold run."""

import functools

import pytest

from support.agent import save_agent, text_of_length, turns
from support.llms import engine_of, first_guesses, load, outcome, request_of
from support.tiny import GEMMA4, HYBRID
from support.trained import add_mtp_head, save_drafter

OPTIONS = {"max_tokens": 16, "temperature": 0.8, "seed": 3, "ignore_eos": True, "logprobs": 1}
DRAFTED = OPTIONS | {"rows": 5, "trace": True}
SYSTEM = ("system", text_of_length(400))
FIRST = turns(SYSTEM, ("user", text_of_length(60, 1)))
ANSWER = {"role": "assistant", "content": text_of_length(40, 2), "reasoning_content": "dropped"}
SECOND = [*FIRST, ANSWER, *turns(("user", text_of_length(50, 3)))]
# A target, a kind of drafter and its family. These targets have one KV block for 64 tokens.
ONE_GROUP = [
    ("llama", "model", "llama"),
    ("llama", "model", HYBRID),
    ("llama", "block", "llama"),
    (HYBRID, "model", "llama"),
    (HYBRID, "model", HYBRID),
    (HYBRID, "block", HYBRID),
    (HYBRID, "mtp", None),
]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def make(family, kind="target"):
        place = tmp_path_factory.mktemp(kind)
        if kind == "block":
            return save_drafter(place, make(family), max_position_embeddings=8192)
        save_agent(place, family, seed=int(kind == "model"))
        return add_mtp_head(place) if family == HYBRID else place

    return make


@pytest.fixture(params=[*ONE_GROUP, (GEMMA4, "model", "mistral")], ids=str)
def pair(request, folder_of):
    """A model with a cache, and the same without."""
    family, kind, draft_family = request.param
    draft = "mtp" if kind == "mtp" else folder_of(draft_family, kind)
    return load(folder_of(family), draft), load(folder_of(family), draft, cache_mb=0)


def computed(pair, prompt):
    reply, expected = (llm.generate(prompt, **DRAFTED) for llm in pair)
    assert outcome(reply) == outcome(expected)
    assert first_guesses(reply) == first_guesses(expected)
    assert expected.stats.cached_tokens == 0
    return reply.stats.prompt_tokens - reply.stats.cached_tokens


def test_the_cache_survives_what_chat_clients_do(pair):
    length = computed(pair, FIRST)
    assert length == len(pair[0].tokenize(FIRST))
    assert computed(pair, FIRST) <= 0.05 * length  # regenerated
    assert computed(pair, SECOND) <= 40 + 50 + 20  # the template drops the reasoning
    assert computed(pair, [*SECOND[:-1], *turns(("user", text_of_length(50, 4)))]) <= 50 + 12
    assert computed(pair, turns(SYSTEM, ("user", text_of_length(30, 5)))) <= 30 + 12


def test_a_reply_can_be_continued_and_a_repeat_reuses_95_percent(pair):
    prompt = pair[0].tokenize(text_of_length(200))
    reply = pair[0].generate(prompt, **DRAFTED)
    assert computed(pair, [*prompt, *reply.tokens, 7, 8]) == 3
    assert computed(pair, prompt) <= 10


@pytest.mark.parametrize("pair", ONE_GROUP, indirect=True, ids=str)
def test_a_retry_goes_on_where_a_cancelled_prompt_stopped(pair):
    prompt, engine = pair[0].tokenize(text_of_length(900)), engine_of(pair[0])
    sequence = engine.add(request_of(pair[0], prompt, DRAFTED))
    while engine.kv_blocks_in_use < 4:
        engine.step()
    blocks = engine.kv_blocks_in_use
    engine.cancel(sequence)
    assert 900 - 64 * blocks <= computed(pair, prompt) < 900 - 64 * (blocks - 1)


def test_plain_and_drafting_requests_may_alternate(pair):
    for speculate in (False, True, False):
        options = DRAFTED if speculate else OPTIONS | {"speculate": False}
        reply, expected = (llm.generate(FIRST, **options) for llm in pair)
        assert outcome(reply) == outcome(expected)
        assert not speculate or first_guesses(reply) == first_guesses(expected)
    assert reply.stats.cached_tokens > 400


@pytest.mark.parametrize("family", ["llama", HYBRID, GEMMA4])
def test_a_batch_reads_its_shared_system_prompt_once(folder_of, family):
    prompts = [turns(SYSTEM, ("user", text_of_length(20, n))) for n in range(4)]
    replies = load(folder_of(family)).generate_batch(prompts, **OPTIONS)
    assert [reply.stats.cached_tokens >= 400 for reply in replies] == [False, True, True, True]
    expected = load(folder_of(family), cache_mb=0).generate_batch(prompts, **OPTIONS)
    assert [*map(outcome, replies)] == [*map(outcome, expected)]


def test_a_short_start_is_shared_with_a_reply_in_progress(tiny):
    llm, prompt = load(tiny), [7] * 20 + [9] * 9
    running = llm.stream([7] * 20 + [8] * 9, max_tokens=99, ignore_eos=True)
    next(running)
    reply = llm.generate(prompt, **OPTIONS)
    assert reply.stats.cached_tokens == 20
    assert outcome(reply) == outcome(load(tiny, cache_mb=0).generate(prompt, **OPTIONS))


def hit(llm, token):
    return llm.generate([token] * 300, max_tokens=1).stats.cached_tokens > 0


@pytest.mark.parametrize("family", ["llama", HYBRID])
def test_the_least_recently_used_goes_first(folder_of, family):
    llm = load(folder_of(family))
    engine = engine_of(llm)
    assert not any(hit(llm, token) for token in (10, 11, 12))
    cap = engine.cache_bytes
    engine.set_cache_capacity(cap)
    assert hit(llm, 10)
    assert not hit(llm, 13)
    assert engine.cache_bytes <= cap
    assert [hit(llm, token) for token in (10, 12, 13, 11)] == [True, True, True, False]
    engine.set_cache_capacity(0)
    assert (engine.cache_bytes, engine.kv_blocks_in_use) == (0, 0)


def test_a_prompt_beyond_the_cap_is_kept_in_part(folder_of):
    llm = load(folder_of("llama"), cache_mb=1)
    llm.generate([9] * 4000, max_tokens=1)
    assert 2**19 < engine_of(llm).cache_bytes <= 2**20
    assert 1000 < llm.generate([9] * 4000, max_tokens=1).stats.cached_tokens < 3000


def test_a_long_chain_of_tool_calls_does_not_push_out_the_turns_before_it(tmp_path):
    """The recurrent state of a large hybrid is so large that only a dozen snapshots fit."""
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    llm = load(save_agent(tmp_path, HYBRID, **sizes), cache_mb=14)
    messages = list(FIRST)
    for n in range(10):
        llm.generate(messages, max_tokens=2)
        messages += [ANSWER, *turns(("tool", text_of_length(40, n)))]
    assert engine_of(llm).cache_bytes > 12 * 2**20
    asked = llm.generate([*messages, ANSWER, *turns(("user", "and now?"))], max_tokens=1)
    assert asked.stats.cached_tokens >= 400 + 60
    assert llm.generate(turns(SYSTEM, ("user", "new")), max_tokens=1).stats.cached_tokens >= 400
