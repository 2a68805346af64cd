"""What a round costs, as the stand-in counts it."""

import gc

import pytest

import kapitsa
from kapitsa import _core
from support.emulation import counting, value
from support.llms import PROMPT, engine_of, load, request_of, set_clock

OPTIONS = {"ignore_eos": True, "temperature": 0.8, "seed": 1}


def start(llm, prompt=PROMPT, **options):
    """Reads the prompt, so that each further step of the engine is one round."""
    engine = engine_of(llm)
    number = engine.add(request_of(llm, prompt, OPTIONS | options))
    while not engine.take(number).tokens:
        engine.step()
    return engine


def cost_of_a_round(engine, *names):
    with counting(*names) as counts:
        engine.step()
    return counts


def count_dispatches(folder):
    engine = start(load(folder, device="metal"), max_tokens=9)
    return cost_of_a_round(engine, "dispatches", "waits")


def check_block_rounds(folder, drafters):
    for drafter in drafters:
        engine = start(load(folder, drafter, device="metal"), max_tokens=40, rows=8)
        engine.step()
        engine.step()  # the scratch memory has now grown to its size
        for _ in range(3):
            cost = cost_of_a_round(engine, "waits", "buffers")
            assert cost == {"waits": 2, "buffers": 0}, drafter


def check_running_ahead(folder, drafts):
    """A drafter's first round also reads the prompt."""
    for draft in drafts:
        llm = load(folder, draft, device="metal")
        engine = engine_of(llm)
        options = {"max_tokens": 40, "rows": 4, "chain": True, "trace": True}
        options |= {"top_k": 20, "top_p": 0.95, "presence_penalty": 1.5}
        number = engine.add(request_of(llm, PROMPT, OPTIONS | options))
        while not engine.take(number).rounds:
            engine.step()
        cost = cost_of_a_round(engine, "waits", "ran guess", "ran draw_filtered", "ran penalize")
        assert list(cost.values()) == [2, 2, 1, 1], (draft, cost)
        assert engine.take(number).rounds[0].tree.parents == [-1, 0, 1, 2]


def count_waits_for_eight_rows(folder):
    """A model that drafts for itself is right, if it applies the sampler's noise."""
    options = {"max_tokens": 80, "rows": 8, "chain": True, "top_k": 8}
    engine = start(load(folder, folder, device="metal", quantize="none"), **options)
    return [cost_of_a_round(engine, "waits")["waits"] for _ in range(8)]


def count_waits_by_sampling(folder, cases):
    """In the first three rounds of chains of 5 rows."""
    llm = load(folder, folder, device="metal")
    found = []
    for sampling in cases:
        engine = engine_of(llm)
        options = OPTIONS | {"max_tokens": 40, "rows": 5, "chain": True} | sampling
        number = engine.add(request_of(llm, PROMPT, options))
        while not engine.take(number).tokens:
            engine.step()
        found.append([cost_of_a_round(engine, "waits")["waits"] for _ in range(3)])
        engine.cancel(number)
    return found


def count_steps_ahead(folder, drafts):
    """In the first three trees of each drafter."""
    found = []
    for draft in drafts:
        engine = start(load(folder, draft, device="metal"), max_tokens=40, rows=6, temperature=0)
        found.append([cost_of_a_round(engine, "ran guess")["ran guess"] for _ in range(3)])
    return found


def modelled_ms():
    """The target's pass has 8 products or 9, in q8. Every pass of either model ranks its logits."""
    costs = {"ran product_q8_8": 2.5, "ran product_q8_16": 4, "ran product_q8_32": 8}
    costs |= {"ran merge_ranks": 2, "waits": 0.2}
    return sum(ms * value(name).value for name, ms in costs.items())


def count_waits_under_the_budget(folder, drafts):
    """For each drafter: the waits of a new budget's first 60 rounds, and the tokens a round."""
    llms = [load(folder, draft, device="metal", quantize="q8", kv="q8") for draft in drafts]
    value("product_us").value = 0  # or the emulation's time would count as other programs'
    found = []
    for llm in llms:
        engine = engine_of(set_clock(llm, modelled_ms))
        number = engine.add(request_of(llm, PROMPT, OPTIONS | {"max_tokens": 480}))
        while not engine.take(number).tokens:
            engine.step()
        waits = [cost_of_a_round(engine, "waits")["waits"] for _ in range(60)]
        found.append((waits, len(engine.take(number).tokens) / len(waits)))
    return found


def check_buffers_stay_flat(folder):
    """The kernels are not run, so every token is 0, and the host does all that it always does."""
    llm = load(folder, "context", device="metal", cache_mb=0)
    value("dry").value = 1
    live = set()
    for _ in range(3):
        llm.generate(PROMPT, max_tokens=200, speculate=False, **OPTIONS)
        live.add((value("live_buffers").value, value("live_objects").value))
    assert len(live) == 1

    engine = start(llm, PROMPT * 2, max_tokens=400, speculate=False)
    with counting("buffers") as counts:
        for _ in range(300):
            engine.step()
    assert counts["buffers"] <= 300 // 64 + 1  # KV blocks


def check_sharing(folder):
    with counting("shared_bytes") as counts:
        llm = kapitsa.load(folder, "none", "q8", "metal", kv="q8")
    assert counts["shared_bytes"] >= llm._runtime.model.weight_bytes
    llm.generate(PROMPT, max_tokens=2)
    assert value("unwired").value == 0
    del llm
    gc.collect()
    assert value("live_objects").value == 0


def bytes_loaded(folder, length, rows, history):
    """In a tree's pass, from buffers of this length."""
    llm = load(folder, device="metal")
    scorer = _core.Scorer(llm._runtime.model, llm._runtime.backend)
    value("dry").value = 1
    for _ in range(history // 8):
        scorer.read([1] * 8, 0)
    value("dry").value = 0
    value("watched_length").value = length
    with counting("watched_bytes") as counts:
        scorer.branch(_core.Tree([1] * rows, [-1] + [0] * (rows - 1)))
    return counts["watched_bytes"]


def check_reading_once(folder):
    pages = 4 * 16384  # only the six feed-forward matrices take that many
    for rows in (1, 32):
        assert bytes_loaded(folder, pages, rows, 0) == 6 * 208 * 64 * 4

    block = 64 * 2 * 2 * 2 * 32 * 2  # slots, layers, heads, key and value, padded size, bytes
    for rows in (1, 32):
        longer, shorter = (bytes_loaded(folder, block, rows, history) for history in (320, 64))
        assert longer - shorter == 4 * block


# Around the layers: the embedding, a norm, the head, two to rank, and two to sample and accept.
# A mixer is a norm, a product, attention or three for the delta rule, and a product. A feed-forward
# is a norm and two products. Experts add the router and routing, and their sum joins the next norm.
@pytest.mark.parametrize(
    ("target", "expected"),
    [("llama", 7 + 2 * (4 + 3)), ("moe", 7 + 2 * (4 + 5)), ("hybrid", 7 + 3 * 6 + 4 + 4 * 3)],
)
def test_a_plain_round_waits_once(emulation, targets, target, expected):
    assert emulation.call(count_dispatches, targets[target]) == {"dispatches": expected, "waits": 1}


def test_a_round_with_a_block_drafter_waits_twice_and_allocates_nothing(
    emulation, targets, block_drafters
):
    drafters = [folder for (_, name), folder in block_drafters.items() if name == "hybrid"]
    emulation.call(check_block_rounds, targets["hybrid"], drafters)


def test_a_chain_of_guesses_takes_one_wait(emulation, targets):
    drafts = ["mtp", targets["llama"], targets["hybrid"]]
    emulation.call(check_running_ahead, targets["hybrid"], drafts)


def test_a_chain_of_eight_rows_waits_twice_from_the_first_round(emulation, targets):
    assert emulation.call(count_waits_for_eight_rows, targets["llama"]) == [2] * 8


def test_filters_and_penalties_cost_a_chain_no_wait(emulation, targets):
    cases = [
        {"top_p": 0.3},
        {"min_p": 0.5},
        {"top_k": 2},
        {"top_k": 100, "top_p": 0.5, "presence_penalty": 1.5},
        {"temperature": 0, "top_k": 1, "repetition_penalty": 3, "frequency_penalty": 1},
    ]
    assert emulation.call(count_waits_by_sampling, targets["llama"], cases) == [[2] * 3] * 5


def test_a_trees_chain_grows_while_it_is_right_and_shrinks_otherwise(emulation, targets, tmp_path):
    from support.tiny import make_model, save_model  # imports torch

    model = make_model()
    model.model.norm.weight.data *= 100  # so sure of itself that its best tree is a chain
    sure = save_model(tmp_path, model)
    assert emulation.call(count_steps_ahead, sure, [sure, targets["moe"]]) == [[2, 3, 3], [2, 2, 1]]


def test_the_budget_buys_further_waits_mostly_while_it_learns(emulation, tmp_path):
    import torch

    from support.tiny import make_model, save_model

    folders = []
    for noise in (0, 0.03, 0.3):  # on the weights of the target, which is the first
        model = make_model()
        model.model.norm.weight.data *= 8
        for weights in model.model.layers.parameters():
            weights.data *= 1 + noise * torch.randn_like(weights)
        (tmp_path / str(noise)).mkdir()
        folders.append(save_model(tmp_path / str(noise), model))
    found = emulation.call(count_waits_under_the_budget, folders[0], folders, eager=1)
    for waits, tokens in found:
        first, later = sum(waits[:10]) / 10, sum(waits[10:]) / 50
        print(f"{tokens:.1f} tokens; {first} waits, then {later}; at most {max(waits)}")
        assert later < first
        assert 2 <= later <= 3
    assert found[0][1] > 3


def test_live_buffers_stay_flat_over_long_replies(emulation, targets):
    emulation.call(check_buffers_stay_flat, targets["hybrid"])


def test_weights_are_shared_kept_resident_and_released(emulation, targets):
    emulation.call(check_sharing, targets["moe"])


def test_weights_and_history_are_read_once_for_all_rows(emulation, tmp_path):
    from support.tiny import make_model, save_model  # the emulated process must not import torch

    folder = save_model(tmp_path, make_model(intermediate_size=208))
    emulation.metered().call(check_reading_once, folder)
