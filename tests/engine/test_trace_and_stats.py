"""What a reply says about how it was made."""

import pytest

import kapitsa
from support.drafters import Scripted
from support.llms import PROMPT, load, path_to, set_clock

OPTIONS = {"max_tokens": 80, "temperature": 0.8, "seed": 4, "ignore_eos": True}


@pytest.mark.parametrize("rows", [None, 1, 3, 24])
def test_the_trace_replays_to_the_reply(tiny, rows):
    llm = set_clock(load(tiny, ["context", tiny]))
    reply = llm.generate(PROMPT, rows=rows, trace=True, **OPTIONS)
    done = 1
    for item in reply.rounds:
        tree, path = item.tree, item.path
        assert len(tree) == (rows or len(tree)) == len(item.draft_probs)
        assert item.draft_probs[0] == 1
        assert all(0 <= probability <= 1 for probability in item.draft_probs)
        assert len(set(zip(tree.parents, tree.tokens, strict=True))) == len(tree)
        assert path == path_to(tree, path[-1])
        assert [tree.tokens[row] for row in path] == reply.tokens[done - 1 : done - 1 + len(path)]
        done += len(path)
        if done < len(reply.tokens):
            choices = [0] * len(tree)
            for row, token in zip(path, reply.tokens[done - len(path) : done], strict=True):
                choices[row] = token
            assert kapitsa.kf_accept(tree, choices) == (path, reply.tokens[done - 1])

    stats = reply.stats
    assert done == len(reply.tokens) == 1 + stats.rounds + stats.accepted
    assert stats.rounds == len(reply.rounds)
    assert stats.drafted == sum(len(item.tree) - 1 for item in reply.rounds)
    assert (stats.prompt_tokens, stats.cached_tokens) == (len(PROMPT), 0)
    assert 0 < sum(item.seconds for item in reply.rounds) <= stats.decode_s


def test_the_phases_fit_inside_the_total(tiny):
    stats = load(tiny, tiny).generate("the tree of guesses " * 20, rows=4, **OPTIONS).stats
    assert min(stats.tokenize_s, stats.prefill_s, stats.draft_s, stats.verify_s) > 0
    assert stats.tokenize_s + stats.queue_s + stats.prefill_s == pytest.approx(stats.ttft_s)
    assert stats.verify_s < stats.decode_s < stats.total_s - stats.ttft_s


def test_traces_and_logprobs_come_only_on_request(plain):
    reply = plain.generate(PROMPT, **OPTIONS)
    assert (reply.rounds, reply.logprobs) == ([], None)


def test_a_reply_in_a_batch_does_not_count_the_wait_for_earlier_ones(tiny):
    llm = load(tiny, max_context=64)
    long, short = (reply.stats for reply in llm.generate_batch([[5], [6] * 62], **OPTIONS))
    assert short.ttft_s + short.decode_s < short.total_s < long.ttft_s + long.decode_s


def test_drafters_of_one_name_are_counted_apart(tiny):
    llm = load(tiny, draft=[Scripted(), Scripted()])
    assert list(llm.generate(PROMPT, max_tokens=2).stats.first_choices) == [
        "Scripted",
        "Scripted 2",
    ]
