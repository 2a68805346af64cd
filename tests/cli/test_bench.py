import dataclasses
import json
import re
import statistics

import pytest

import kapitsa
from kapitsa._cli.bench import comparison
from kapitsa._cli.bench.prompt_set import BenchPrompt, read_prompt_set
from kapitsa._cli.bench.scaling import thread_counts
from kapitsa._engine.runtime import Runtime

CATEGORIES = ["chat", "translation", "summarization", "qa", "math", "rag", "code", "edit"]


@pytest.fixture
def two_prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("one tree\n\ntwo rows\n")
    return tmp_path / "prompts.txt"


def test_the_report_covers_our_own_prompts(kapitsa_command, tiny):
    flags = ["--max-tokens", 9, "--fixed-length", "--json", "--draft", tiny, "--rows", 4]
    result = kapitsa_command("bench", tiny, *flags, "--temperature", 0.8)
    report = json.loads(result.out)
    plain, speculative = report["overall"]["plain"], report["overall"]["speculative"]

    assert result.status == 0
    assert list(report["categories"]) == CATEGORIES
    assert report["overall"]["tokens_match"]
    assert plain["tokens"] == speculative["tokens"] == 16 * 9
    assert (plain["tokens_per_round"], plain["drafted"]) == (1, 0)
    assert speculative["tokens_per_round"] == 16 * 8 / speculative["rounds"] > 1.5
    assert speculative["decode_tok_s"] == pytest.approx(8 / speculative["decode_s"])
    assert report["speedup"]["geometric_mean"] == pytest.approx(
        statistics.geometric_mean(
            entry["speculative"]["decode_tok_s"] / entry["plain"]["decode_tok_s"]
            for entry in report["categories"].values()
        )
    )


def test_the_table_names_each_phase(kapitsa_command, tiny, two_prompts):
    out = kapitsa_command("bench", tiny, "--prompts", two_prompts, "--max-tokens", 8).out
    for label in ("tokens per round", "drafting", "verifying", "first token", "total", "yes"):
        assert label in out


def test_there_is_one_overall_speed_up(kapitsa_command, tiny, two_prompts):
    flags = ("--prompts", two_prompts, "--max-tokens", 8, "--fixed-length")
    lines = kapitsa_command("bench", tiny, *flags).out.splitlines()
    ratios = [line.split()[0] for line in lines if re.search(r"\d\.\d\dx", line)]
    assert ratios == ["text", "Speed-up:"]


def test_replies_of_one_token_have_no_speed(kapitsa_command, tiny, two_prompts):
    result = kapitsa_command("bench", tiny, "--prompts", two_prompts, "--max-tokens", 1)
    assert result.status == 0
    assert "Speed-up: -" in result.out


def test_scaling_has_a_row_for_each_thread_count(kapitsa_command, tiny, two_prompts):
    flags = ["--scaling", "--threads", 3, "--max-tokens", 6, "--fixed-length"]
    report = json.loads(kapitsa_command("bench", tiny, *flags, "--json").out)
    assert [row["threads"] for row in report["scaling"]] == [1, 2, 3, "learned"]
    for row in report["scaling"]:
        assert row["tokens_match"]
        assert row["prompt_tok_s"] > 0
        assert row["speedup"] == pytest.approx(row["speculative_tok_s"] / row["plain_tok_s"])
    assert all(1 <= count <= 3 for count in report["learned"].values())

    out = kapitsa_command("bench", tiny, *flags, "--prompts", two_prompts).out
    for label in ("prompt tok/s", "plain tok/s", "spec tok/s", "\nlearned ", "for drafting"):
        assert label in out
    assert thread_counts(64) == [1, 2, 4, 8, 16, 24, 32, 48, 64]


@pytest.mark.parametrize("flags", [[], ["--scaling", "--threads", 1]])
def test_changed_tokens_fail(kapitsa_command, tiny, two_prompts, monkeypatch, flags):
    generate = Runtime.generate

    def faulty(runtime, prompt, options):
        reply = generate(runtime, prompt, options)
        plain = options.get("speculate") is False
        return reply if plain else dataclasses.replace(reply, tokens=[-1, *reply.tokens[1:]])

    monkeypatch.setattr(Runtime, "generate", faulty)
    result = kapitsa_command("bench", tiny, "--prompts", two_prompts, "--max-tokens", 4, *flags)
    result.assert_fails_with("changed")
    assert "NO" in result.out


def test_no_repeat_profits_from_an_earlier_one(tiny):
    prompts = [BenchPrompt("text", "one tree")]
    options = {"max_tokens": 40, "ignore_eos": True, "rows": 8}
    llm = kapitsa.load(tiny, draft="context")
    messages = [{"role": "user", "content": "one tree"}]
    llm.generate(messages, **options)
    practised = llm.generate(messages, **options).stats.accepted

    first, second = comparison.run_pairs(llm._runtime, prompts, options, repeats=2)
    assert first.speculative.stats.accepted == second.speculative.stats.accepted < practised


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompt_files_are_read_as_people_save_them(tmp_path, encoding):
    record = {"question_id": 1, "category": "qa", "turns": ["Ça va\u2028?", "And then?"]}
    lines = json.dumps(record, ensure_ascii=False) + '\r\n\r\n{"turns": ["x"]}'
    (tmp_path / "set").write_bytes(lines.encode(encoding))
    assert read_prompt_set(str(tmp_path / "set")) == [
        BenchPrompt("qa", "Ça va\u2028?"),
        BenchPrompt("text", "x"),
    ]


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        ("\n", [], "no prompts"),
        ('{"turns": ["a"]}\n{"turns": []}', [], "line 2"),
        ('{"turns": ["a"]}\n{"turns": ', [], "line 2 is not JSON"),
        ("a\n" + "xyz" * 40, ["--max-context", 64], "prompt 2 is too long"),
        ("a", ["--repeats", 0], "--repeats"),
        ("a", ["--scaling", "--device", "metal"], "--scaling"),
        ("a", ["--fixed-length", "--stop", "x"], "--stop"),
    ],
)
def test_bad_input_fails_before_any_timing(kapitsa_command, tiny, tmp_path, content, flags, cause):
    (tmp_path / "set").write_text(content)
    kapitsa_command("bench", tiny, "--prompts", tmp_path / "set", *flags).assert_fails_with(cause)
