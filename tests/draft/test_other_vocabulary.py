"""A draft model whose tokens are not the target's."""

import itertools
import json
import random

import pytest

from support.llms import engine_of, first_guesses, load, outcome
from support.memorising import KINDS, make_memoriser, mixed_text, train_tokenizer
from support.tiny import HYBRID, TEMPLATE, make_model, make_tokenizer, save_model

OPENING = "One pass"
CHAT = [{"role": "user", "content": "Recite it."}]
OTHER_TEMPLATE = TEMPLATE.replace("{{ m.role }}", "From {{ m.role }}:")


class Pair:
    """Two models that know the same text, each in its own tokens."""

    def __init__(self, folder, seed, kinds, chat=False, words=26, text=None, **draft_config):
        chance = random.Random(seed)
        self.text = text or " " + mixed_text(chance, words).lstrip()
        self.prompt = CHAT if chat else OPENING
        self.folders, self.counts = [], []
        settings = zip(kinds, (TEMPLATE, OTHER_TEMPLATE), ({}, draft_config), strict=True)
        for kind, template, config in settings:
            corpus = [mixed_text(chance, 60) for _ in range(20)] + [text or ""] * 20
            tokenizer = train_tokenizer(kind, corpus, chance.randrange(380, 560), template)
            start = OPENING
            if chat:
                start = tokenizer.apply_chat_template(CHAT, None, None, None, True, tokenize=False)
            reply = tokenizer.encode(self.text)
            ids = tokenizer.encode(start) + reply
            model = make_memoriser(ids, len(tokenizer), **config)
            self.folders.append(
                save_model(folder / str(len(self.folders)), model, tokenizer=tokenizer)
            )
            self.counts.append(len(reply))

    def load(self, **options):
        return load(self.folders[0], self.folders[1], **options)

    def recite(self, llm, **options):
        return llm.generate(self.prompt, **({"max_tokens": self.counts[0], "rows": 8} | options))


def acceptance(reply):
    [(right, tested)] = reply.stats.first_choices.values()
    assert tested > 0.6 * len(reply.tokens)
    return right / tested


def pairs_of_kinds():
    """Each kind is a target and a drafter once in the quick tests."""
    for seed, kinds in enumerate(itertools.product(KINDS, KINDS)):
        quick = KINDS.index(kinds[0]) == (KINDS.index(kinds[1]) + 1) % len(KINDS)
        yield pytest.param(seed, kinds, marks=[] if quick else [pytest.mark.extended])


@pytest.mark.parametrize(("seed", "kinds"), list(pairs_of_kinds()))
def test_a_drafter_that_knows_the_text_is_accepted_whatever_the_tokenizers(tmp_path, seed, kinds):
    pair = Pair(tmp_path, seed, kinds)
    llm = pair.load()
    reply = pair.recite(llm)
    assert reply.text == pair.text
    assert outcome(reply) == outcome(pair.recite(llm, rows=1))
    assert acceptance(reply) >= 0.9


@pytest.mark.parametrize("kinds", [("gpt4", "lone digits"), ("lone digits", "gpt4")])
def test_a_blank_line_is_split_in_one_way_before_a_word_and_another_before_a_digit(tmp_path, kinds):
    text = " pass.\n\nthe tree.\n\n7 words.\n\nnext one.\n\n42 rows.\n\nsmall"
    pair = Pair(tmp_path, 22, kinds, text=text)
    assert len(load(pair.folders[kinds.index("lone digits")]).tokenize("\n\n")) == 1
    llm = pair.load()
    whole = llm.tokenize(OPENING + text)
    ends = [at for at in range(1, len(whole) - 1) if llm.detokenize(whole[: at + 1])[-1] == "\n"]
    assert len(ends) >= 5
    for end in ends:  # as the first token of a reply, so that the next is the first guess
        reply = llm.generate(whole[:end], max_tokens=3, rows=16, trace=True)
        assert first_guesses(reply)[0] == whole[end + 1]


@pytest.fixture(scope="module")
def chat_pair(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("pair"), 20, ("gpt4", "lone digits"), chat=True, words=20)


def test_it_reads_messages_under_its_own_template(chat_pair):
    llm = chat_pair.load()
    assert acceptance(chat_pair.recite(llm)) >= 0.9
    as_ids = llm.generate(llm.tokenize(CHAT), max_tokens=chat_pair.counts[0], rows=8)
    assert as_ids.text == chat_pair.text
    assert acceptance(as_ids) < 0.9


def test_it_knows_the_text_after_a_cache_hit_and_in_a_batch(chat_pair):
    llm = chat_pair.load(cache_mb=16)
    llm.generate([*CHAT, {"role": "assistant", "content": "No."}, *CHAT], max_tokens=9, rows=8)
    replies = llm.generate_batch([CHAT] * 3, max_tokens=chat_pair.counts[0], rows=8)
    for reply in [*replies, chat_pair.recite(llm)]:
        assert reply.text == chat_pair.text
        assert reply.stats.cached_tokens == reply.stats.prompt_tokens - 1
        assert acceptance(reply) >= 0.9
    assert engine_of(llm).kv_blocks_in_use == 0


def test_a_drafter_with_recurrent_layers_follows_too(tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    pair = Pair(tmp_path, 21, ("gpt4", "gpt2"), words=20, family=HYBRID, **layers)
    llm = pair.load(cache_mb=16)
    assert min(acceptance(pair.recite(llm)) for _ in range(2)) >= 0.9


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    """Random weights, other tokens, and a context of 80."""
    model = make_model(vocab_size=300, max_position_embeddings=80)
    tokenizer = make_tokenizer([mixed_text(random.Random(0), 200)], size=300)
    return save_model(tmp_path_factory.mktemp("stranger"), model, tokenizer=tokenizer)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.5, "seed": 1, "top_k": 40}])
@pytest.mark.parametrize("prompt", [[0], [0, 1, 0], list(range(300)), "日本語", CHAT])
def test_any_bytes_and_any_length_leave_it_guessing(tiny, stranger, prompt, sampling):
    llm = load(tiny, stranger)
    options = {"max_tokens": 100, "ignore_eos": True, "trace": True} | sampling
    reply = llm.generate(prompt, rows=6, **options)
    assert outcome(reply) == outcome(llm.generate(prompt, speculate=False, **options))
    assert all(len(item.tree) > 1 for item in reply.rounds[-40:])


def test_its_noise_is_keyed_by_the_targets_ids(tiny, tmp_path):
    """The target itself with its ids reversed: by the drafter's ids, the noise would mislead."""
    tokenizer, model = make_tokenizer(size=258), make_model(vocab_size=258)
    model.lm_head.weight.data *= 3
    target = save_model(tmp_path / "target", model, tokenizer=tokenizer)
    order = [0, 1, *range(257, 1, -1)]
    for table in (model.lm_head, model.model.embed_tokens):
        table.weight.data = table.weight.data[order]
    draft = save_model(tmp_path / "draft", model, tokenizer=tokenizer)
    definition = json.loads((draft / "tokenizer.json").read_text())
    ids = definition["model"]["vocab"]
    ids |= {name: order[token] for name, token in ids.items()}
    (draft / "tokenizer.json").write_text(json.dumps(definition))
    no_special = {"logit_bias": {0: -100, 1: -100}, "max_tokens": 80}
    llm = load(target, draft)
    reply = llm.generate(OPENING, temperature=1, seed=3, rows=4, **no_special)
    assert reply.tokens != llm.generate(OPENING, **no_special).tokens
    assert acceptance(reply) > 0.85


def test_different_texts_in_one_pass_get_the_guesses_that_each_gets_alone(chat_pair):
    """Each has a scope of its own, so that no translator learns from another's text."""
    prompts = [CHAT, [{"role": "user", "content": chat_pair.text[:40]}], chat_pair.text[:25]]
    options = {"max_tokens": 12, "rows": 4, "chain": True, "trace": True, "cache_prompt": False}
    llm = chat_pair.load()
    for prompt, reply in zip(prompts, llm.generate_batch(prompts, **options), strict=True):
        assert reply.stats.drafted > 0
        assert [(r.tree, r.draft_probs) for r in reply.rounds] == [
            (r.tree, r.draft_probs) for r in llm.generate(prompt, **options).rounds
        ]
