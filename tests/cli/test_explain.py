import json
import re
from dataclasses import replace

import pytest

import kapitsa
from kapitsa._base.terminal import visible
from kapitsa._cli.explain.data import Band, bands_of, explain
from kapitsa._cli.explain.page import render_page
from kapitsa._engine.proposers import TARGET, Piece
from support.checkpoints import IDS
from support.drafters import Scripted
from support.llms import load

SHORT = ("--max-tokens", 40, "--ignore-eos", "--threads", 1)
MARKUP = "</script><!--<img src=x onerror=document.title=1>[red]&amp;$data"
COMMANDS = "\x1b[2J\x07\r\x9b\u202e"


@pytest.fixture(scope="module")
def traced(tiny):
    plain = load(tiny).generate(IDS, max_tokens=41, ignore_eos=True)
    llm = load(tiny, draft=Scripted(IDS + plain.tokens, right=3, decoys=1))
    reply = llm.generate(IDS, max_tokens=41, ignore_eos=True, rows=8, trace=True)
    return reply, explain(llm._runtime, "tiny", "a prompt", {}, reply, plain)


def opened(browser, explanation, folder):
    (folder / "page.html").write_text(render_page(explanation), encoding="utf-8")
    browser.open(folder / "page.html")
    return browser


def test_each_token_is_credited_to_whoever_proposed_it(traced):
    reply, explanation = traced
    expected = ["Scripted" if at % 4 else TARGET for at in range(len(IDS), len(IDS) + 41)]
    assert [piece.proposer for piece in explanation.pieces] == expected
    assert explanation.proposers == {TARGET: 11, "Scripted": reply.stats.accepted}
    assert explanation.findings[0].startswith("A round gave 4.00 tokens")
    assert explanation.findings[0].endswith("for the same text.")


def test_only_guesses_that_were_put_to_the_test_count(traced):
    tree = kapitsa.Tree([1, 2, 3, 4, 5], [-1, 0, 0, 1, 2])
    probs = [1, 0.1, 0.9, 0.5, 0.7]
    item = replace(traced[0].rounds[0], tree=tree, calibrated_probs=probs, path=[0, 2])
    assert bands_of([item, item]) == [Band(0.1, 0, 2), Band(0.7, 0, 1), Band(0.9, 1, 2)]


def test_the_terminal_gets_the_reply_and_the_figures(kapitsa_command, tiny):
    result = kapitsa_command("explain", tiny, "the tree", "--draft", tiny, "--rows", 4, *SHORT)
    plain = kapitsa_command("run", tiny, "the tree", *SHORT)
    assert (result.status, result.out) == (0, visible(plain.out))
    assert "speed of plain decoding, for the same text" in result.err
    assert re.search(r"predicted +accepted +guesses", result.err)


def test_a_terminal_gets_colours_and_no_other_commands(kapitsa_command, tiny, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": ""}.items():
        monkeypatch.setenv(name, value)
    options = ("--draft", tiny, "--rows", 4, "--temperature", 50, "--seed", 1, "--ignore-eos")
    out = kapitsa_command("explain", tiny, "x", *options, "--max-tokens", 1000).out
    text, colours = re.subn(r"\x1b\[[\d;]+m", "", out)
    assert colours > 0
    assert r"\x1b" in text
    assert re.findall(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", text) == []


def test_commands_are_spelled_out_and_text_is_not():
    assert visible(f"a\n\té👩‍🔬{COMMANDS}") == "a\n\té👩‍🔬" + r"\x1b[2J\x07\r\x9b\u202e"


@pytest.mark.parametrize("flags", [("--draft", "none"), ("--max-tokens", 1)])
def test_a_reply_without_drafts_says_so_and_has_a_page(
    kapitsa_command, tiny, tmp_path, browser, flags
):
    page = tmp_path / "page.html"
    result = kapitsa_command("explain", tiny, "the tree", *SHORT, *flags, "--html", page)
    assert (result.status, "Nothing was drafted" in result.err) == (0, True)
    browser.open(page)
    assert "".join(browser.texts("#reply span")) + "\n" == result.out
    assert browser.complaints() == []


def test_a_page_that_cannot_be_written_is_refused_before_loading(kapitsa_command, tmp_path):
    result = kapitsa_command("explain", "./none", "x", "--html", tmp_path / "no" / "page.html")
    result.assert_fails_with("--html takes a file")


def test_a_page_replaces_only_an_earlier_page(kapitsa_command, tiny, tmp_path):
    page = tmp_path / "page.html"
    command = ("explain", tiny, "the tree", *SHORT, "--html", page)
    assert [kapitsa_command(*command).status for _ in range(2)] == [0, 0]
    page.write_text("<title>Mine</title>")
    kapitsa_command(*command).assert_fails_with("not a page of kapitsa explain")
    assert [path.read_text() for path in tmp_path.glob("page.*")] == ["<title>Mine</title>"]


def test_the_page_steps_through_every_round(browser, traced, tmp_path):
    reply, explanation = traced
    page = opened(browser, explanation, tmp_path)
    for number, item in enumerate(reply.rounds, 1):
        assert page.texts("#status")[0].startswith(f"Round {number} of {len(reply.rounds)}:")
        assert len(page.texts("#tree .node")) == len(item.tree) + 1
        titles = page.texts("#tree .node.accepted title")
        assert sorted(int(re.match(r"Row (\d+)", title)[1]) for title in titles) == item.path
        assert len(page.texts("#reply .current")) == len(item.path)
        masks = [0] * len(item.tree)
        for title in page.texts("#mask title"):
            row, column = map(int, re.findall(r"\d+", title))
            masks[row] |= 1 << column
        assert masks == item.tree.masks
        page.click("#next")
    assert page.evaluate("document.getElementById('next').disabled")
    assert len(page.texts("#calibration .band")) == len(explanation.bands) > 0

    page.press("ArrowLeft")
    assert page.texts("#status")[0].startswith(f"Round {len(reply.rounds) - 1} ")
    page.click("#reply span:nth-child(7)")
    assert page.texts("#status")[0].startswith("Round 2 ")
    assert page.complaints() == []
    assert page.requests() == [(tmp_path / "page.html").as_uri()]


def test_the_page_opens_on_the_first_round_with_a_tree(browser, traced, tiny, tmp_path):
    reply = traced[0]
    rounds = [replace(item, tree=kapitsa.Tree([1], [-1]), path=[0]) for item in reply.rounds[:2]]
    late = replace(reply, rounds=rounds + reply.rounds, tokens=[5, 5, *reply.tokens])
    explanation = explain(load(tiny)._runtime, "tiny", "a prompt", {}, late, None)
    assert opened(browser, explanation, tmp_path).texts("#status")[0].startswith("Round 3 ")


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (("--draft", "none"), "Try --draft auto"),
        (("--draft", "context", "--rows", 1), "Try it without --rows"),
        (("--max-tokens", 1), "Try a longer reply"),
    ],
)
def test_it_says_what_to_try_when_nothing_is_gained(kapitsa_command, tiny, flags, remedy):
    assert remedy in kapitsa_command("explain", tiny, "the tree", *SHORT, *flags).err


@pytest.mark.parametrize(("plain_seconds", "advised"), [(1, True), (2, False)])
def test_the_advice_follows_the_measured_gain(traced, tiny, plain_seconds, advised):
    stats = replace(traced[0].stats, decode_s=1, first_choices={"context": (0, 9)})
    reply = replace(traced[0], stats=stats)
    plain = replace(reply, stats=replace(stats, decode_s=plain_seconds))
    options = {"temperature": 1}
    found = " ".join(explain(load(tiny)._runtime, "tiny", "", options, reply, plain).findings)
    assert ("--draft MODEL" in found, "--temperature" in found) == (advised, advised)


def test_the_page_shows_the_budgets_choice(kapitsa_command, browser, tiny, tmp_path):
    path = tmp_path / "page.html"
    kapitsa_command("explain", tiny, "the tree", "--draft", tiny, *SHORT, "--html", path)
    browser.open(path)
    browser.evaluate("showRound(1)")
    steps, weighed = json.loads(browser.texts("#data")[0])["steps"], 0
    for step in steps:
        if any(size["cost_ms"] for size in step["sizes"]):
            weighed += 1
            assert len(browser.texts("#budget circle")) == len(step["sizes"])
            assert browser.texts("#budget text.chosen") == [f"chose n = {len(step['rows'])}"]
        assert "NaN" not in browser.evaluate("document.querySelector('main').innerHTML")
        browser.click("#next")
    assert weighed > 0
    assert browser.complaints() == []


def test_tokens_stay_text_in_the_page(browser, traced, tmp_path):
    usual = traced[1]
    steps = [
        replace(step, rows=[replace(row, label=MARKUP) for row in step.rows], choice=MARKUP)
        for step in usual.steps
    ]
    pieces = [Piece(MARKUP, piece.proposer, piece.round) for piece in usual.pieces]
    marked = replace(usual, model=MARKUP, prompt=MARKUP, findings=[MARKUP], steps=steps)
    page = opened(browser, replace(marked, pieces=pieces), tmp_path)
    assert set(page.texts("#reply span, #prompt, #model, #findings li")) == {MARKUP}
    assert all(MARKUP in title for title in page.texts("#tree title"))
    assert (page.texts("img"), len(page.texts("script")), page.complaints()) == ([], 2, [])
