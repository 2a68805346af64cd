"""End tokens and sampling defaults, wherever the checkpoint states them."""

import json

import pytest

from support.checkpoints import IDS, edit_json
from support.llms import load
from support.tiny import make_tokenizer


def tokens(folder, **options):
    return load(folder).generate(IDS, max_tokens=24, seed=3, ignore_eos=True, **options).tokens


@pytest.mark.parametrize(
    ("name", "key", "form"),
    [
        ("config.json", "eos_token_id", lambda token, _: token),
        ("config.json", "eos_token_id", lambda token, _: [1, token]),
        ("generation_config.json", "eos_token_id", lambda token, _: token),
        ("generation_config.json", "eos_token_id", lambda token, _: [1, token]),
        ("tokenizer_config.json", "eos_token", lambda _, text: text),
        ("tokenizer_config.json", "eos_token", lambda _, text: {"content": text}),
        ("special_tokens_map.json", "eos_token", lambda _, text: text),
    ],
)
def test_an_end_token_in_any_config_ends_the_reply(folder, name, key, form):
    free = tokens(folder)
    end = free[5]
    edit_json(folder / name, **{key: form(end, make_tokenizer().convert_ids_to_tokens(end))})
    reply = load(folder).generate(IDS, max_tokens=24)
    assert (reply.tokens, reply.finish_reason) == (free[: free.index(end) + 1], "stop")


def test_suppressed_tokens_are_never_chosen(folder):
    free = tokens(folder)
    edit_json(folder / "generation_config.json", suppress_tokens=free[:3])
    assert not set(tokens(folder)) & set(free[:3])
    for bias in ({}, {free[5]: 0.5}):
        assert not set(tokens(folder, logit_bias=bias)) & set(free[:3])
    assert tokens(folder, logit_bias=dict.fromkeys(free[:3], 0)) == free


@pytest.mark.parametrize("option", [{"top_k": 30}, {"top_p": 0.9}, {"min_p": 0.01}], ids=str)
def test_a_filter_alone_implies_a_temperature(tiny, folder, option):
    assert tokens(tiny, **option) == tokens(tiny, temperature=1, **option) != tokens(tiny)
    assert tokens(tiny, temperature=0, **option) == tokens(tiny)
    edit_json(folder / "generation_config.json", do_sample=True, temperature=3.0)
    assert tokens(folder, **option) == tokens(tiny, temperature=3, **option)


def test_filters_that_are_off_imply_no_temperature(tiny):
    assert tokens(tiny, top_k=0, top_p=1, min_p=0) == tokens(tiny)


@pytest.mark.parametrize("end", [-1, 100_000, None])
def test_an_end_token_that_can_never_come_is_harmless(folder, end):
    free = tokens(folder)
    edit_json(folder / "config.json", eos_token_id=end)
    assert load(folder).generate(IDS, max_tokens=4).tokens == free[:4]


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": 0.4},
        {"top_k": 3},
        {"top_p": 0.3},
        {"min_p": 0.5},
        {"repetition_penalty": 0.3},
        {"presence_penalty": -2.0},
        {"frequency_penalty": -2.0},
    ],
    ids=str,
)
def test_sampling_defaults_act_like_the_same_options(tiny, folder, option):
    edit_json(folder / "generation_config.json", do_sample=True, **option)
    assert tokens(folder) == tokens(tiny, **({"temperature": 1.0} | option))
    assert tokens(folder) != tokens(tiny, temperature=1.0)


def test_an_option_overrides_its_default(tiny, folder):
    edit_json(folder / "generation_config.json", do_sample=True, temperature=2.0)
    assert tokens(folder, temperature=0) == tokens(tiny) != tokens(folder)


def test_a_temperature_without_do_sample_stays_greedy(tiny, folder):
    edit_json(folder / "generation_config.json", temperature=2.0)
    assert tokens(folder) == tokens(tiny, temperature=0)


def test_null_and_minus_one_mean_off(tiny, folder):
    stated = {"do_sample": True, "top_k": -1, "top_p": None}
    (folder / "generation_config.json").write_text(json.dumps(stated))
    assert tokens(folder) == tokens(tiny, temperature=1.0)


def test_max_new_tokens_is_the_default_length(folder):
    edit_json(folder / "generation_config.json", max_new_tokens=7)
    assert len(load(folder).generate(IDS, ignore_eos=True).tokens) == 7
