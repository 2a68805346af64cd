"""kapitsa batch answers each row as the library would, and keeps going past bad ones."""

import json

import openai.types.chat
import pytest

import kapitsa
from kapitsa._batch import rows as batch_rows
from kapitsa._batch.answerer import Answerer, JobSpec
from kapitsa._chat.reply.constraint import ModelGrammars
from support.batches import choices, read_lines, sampled_rows, write_rows
from support.llms import engine_of, load
from support.text_files import SAVED
from support.tiny import HYBRID, make_model, save_model

MESSAGES = [{"role": "user", "content": "naïve trees"}]
OPTIONS = {"max_tokens": 12, "temperature": 1.5, "seed": 3}


@pytest.fixture
def batch(kapitsa_command, tiny, tmp_path):
    """Runs a new job, and gives its lines in the order of their rows."""

    def run(rows, *flags):
        source, out = tmp_path / "in", tmp_path / "out"
        source.write_bytes(rows) if isinstance(rows, bytes) else write_rows(source, rows)
        out.unlink(missing_ok=True)
        result = kapitsa_command("batch", tiny, source, out, "--threads=1", *flags)
        lines = read_lines(out) if out.exists() else []
        return result, sorted(lines, key=lambda line: int(line["id"].rpartition("_")[2]))

    return run


def openai_row(custom_id, url, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "any", **body}}


def body_of(line):
    assert (line["error"], line["response"]["status_code"]) == (None, 200)
    return line["response"]["body"]


def test_each_form_of_row_gets_the_librarys_reply(batch, tiny):
    result, lines = batch(
        [
            openai_row("a", "/v1/chat/completions", messages=MESSAGES, **OPTIONS),
            openai_row("b", "/v1/completions", prompt="the tree", **OPTIONS),
            {"messages": MESSAGES, "prompt": None, **OPTIONS},
            {"custom_id": 7, "prompt": "the tree", **OPTIONS},
            openai_row("e", "/v1/messages", messages=MESSAGES, **OPTIONS),
            openai_row("f", "/v1/responses", input=MESSAGES, stream=True, max_output_tokens=12),
        ]
    )
    assert (result.status, result.out) == (0, "")
    assert "6/6 rows" in result.err
    assert [line["custom_id"] for line in lines] == ["a", "b", "row-3", 7, "e", "f"]
    llm, bodies = kapitsa.load(tiny), list(map(body_of, lines))
    for body in bodies[0], bodies[2]:
        reply = openai.types.chat.ChatCompletion.model_validate(body)
        assert reply.choices[0].message.content == llm.generate(MESSAGES, **OPTIONS).text
    for body in bodies[1], bodies[3]:
        assert body["choices"][0]["text"] == llm.generate("the tree", **OPTIONS).text
    assert bodies[4]["content"][0]["text"] == llm.generate(MESSAGES, **OPTIONS).text
    assert (
        bodies[5]["output"][0]["content"][0]["text"] == llm.generate(MESSAGES, max_tokens=12).text
    )


def test_a_seed_comes_from_the_id_and_the_flag(batch, tmp_path):
    rows = sampled_rows(8)  # the first and the last differ only in their ids
    batch(rows)
    first = choices(tmp_path / "out")
    assert first["r0"] != first["r7"]
    batch([row | {"seed": -1} for row in rows[:2:-1]], "--draft=none")
    assert choices(tmp_path / "out").items() <= first.items()
    batch(rows, "--seed=1")
    assert all(reply != first[name] for name, reply in choices(tmp_path / "out").items())


def test_flags_are_defaults(batch):
    rows = [{"prompt": "a", "ignore_eos": True} | own for own in ({}, {"max_tokens": 2})]
    _, lines = batch(rows, "--max-tokens=5")
    assert [body_of(line)["usage"]["completion_tokens"] for line in lines] == [5, 2]


BAD_ROWS = [
    ('{"prompt": "a"', "not JSON"),
    ("[1, 2]", "must be a JSON object"),
    ("[" * 100_000, "nests too deeply"),
    ('{"prompt": "a", "top_k": ' + "9" * 5000 + "}", "too many digits"),
    ('{"prompt": "a", "temperature": NaN}', "NaN"),
    ('{"prompt": "\\ud800"}', "not valid Unicode"),
    ({"prompt": "a" * 200_000}, "longer than 150000 characters"),
    ({"custom_id": ["x"], "prompt": "a"}, "custom_id must be a string"),
    ({"messages": [{"role": "user", "contents": "a"}]}, "content is required"),
    ({"text": "a"}, "one of prompt, messages"),
    ({"prompt": "a", "temprature": 1}, "temprature"),
    ({"prompt": "a", "top_p": 7}, "top_p"),
    ({"prompt": "xyz " * 2000}, "too long"),
    (openai_row("url", "/v1/images", input="a"), "/v1/images"),
    (openai_row("get", "/v1/completions", prompt="a") | {"method": "GET"}, "method"),
    (openai_row("key", "/v1/completions", prompt="a") | {"seed": 1}, "'seed' cannot stand beside"),
    ({"url": "/v1/completions"}, "body must be an object"),
]


def test_a_bad_row_gets_its_cause_and_line_and_the_rest_go_on(batch, monkeypatch):
    monkeypatch.setattr(batch_rows, "LONGEST_LINE", 150_000)
    good = {"prompt": "a", "max_tokens": 2}
    result, lines = batch([good, "", *(row for row, _ in BAD_ROWS), good])
    result.assert_fails_with(f"{len(BAD_ROWS)} of {len(BAD_ROWS) + 2} rows failed")
    assert body_of(lines[0])["choices"] == body_of(lines[-1])["choices"]
    for number, (line, (_, cause)) in enumerate(zip(lines[1:-1], BAD_ROWS, strict=True), 3):
        assert (line["response"], line["error"]["line"]) == (None, number)
        assert line["error"]["message"].startswith(f"line {number}: ")
        assert cause in line["error"]["message"]


def test_other_columns_can_be_let_through(batch):
    assert batch([{"prompt": "a", "label": 1}], "--no-strict")[0].status == 0


def test_a_row_in_another_encoding_fails_alone(batch):
    data = '{"custom_id": "a", "prompt": "café"}\n{"prompt": "a"}\n'.encode("cp1252")
    _, (bad, good) = batch(data)
    assert (bad["custom_id"], good["error"]) == ("a", None)
    assert "not UTF-8 at column 34" in bad["error"]["message"]


@pytest.mark.parametrize("form", SAVED)
def test_how_the_file_was_saved_changes_nothing(batch, form):
    rows = [
        json.dumps({"prompt": text, "temperature": 1}, ensure_ascii=False) for text in "é\u2028"
    ]
    outcomes = [
        [(line["custom_id"], line["job"]["input"], body_of(line)["choices"]) for line in lines]
        for _, lines in (batch(rows), batch(SAVED[form]("\n" + "\n \n".join(rows))))
    ]
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize(
    ("rows", "flags", "cause"),
    [
        (
            [*sampled_rows(3), "", sampled_rows(2)[1]],
            [],
            "lines 2 and 5 have the same custom_id, 'r1'",
        ),
        (["", " "], [], "has no rows"),
        (json.dumps(sampled_rows(2), indent=1).splitlines(), [], "is not JSON lines"),
        (["city,country", "Paris,France"], [], "is valid; line 1: the row is not JSON"),
        ([{"prompt": "a", "temprature": 1}] * 2, [], "got a reply; line"),
        (sampled_rows(1), ["--system=brief"], "needs --prompt"),
        (sampled_rows(1), ["--top-p=7"], "top_p"),
        (sampled_rows(1), ["--accept=ratio"], "--accept ratio"),
    ],
)
def test_a_job_that_cannot_be_right_does_not_start(batch, rows, flags, cause):
    result, lines = batch(rows, *flags)
    result.assert_fails_with(cause)
    assert lines == []


def test_the_input_and_the_output_must_be_files(kapitsa_command, tiny, tmp_path):
    source = write_rows(tmp_path / "in", sampled_rows(1))
    for files, cause in [
        ((tmp_path / "none", tmp_path / "out"), "cannot read"),
        (("/dev/null", tmp_path / "out"), "must be a file"),
        ((source, tmp_path), "must be a file"),
        ((source, tmp_path / "no" / "out"), "cannot write"),
    ]:
        kapitsa_command("batch", tiny, *files).assert_fails_with(cause)


def test_rows_with_the_same_instructions_go_together(tmp_path):
    rows = [
        openai_row(n, "/v1/responses", instructions="ab"[n % 2], input=f"{n}") for n in range(4)
    ]
    with batch_rows.open_input(write_rows(tmp_path / "in", rows)) as source:
        assert [row.custom_id for row in batch_rows.alike_together(source.rows())] == [0, 2, 1, 3]


def test_a_shared_start_is_read_once(batch):
    """The two starts take turns, and the cache has room for only one."""
    starts = [[token] * 900 for token in (5, 6)]
    rows = [{"prompt": [*starts[n % 2], 10 + n], "max_tokens": 1} for n in range(12)]
    _, lines = batch(rows, "--cache-mb=1", "--draft=none")
    cached = [body_of(line)["usage"]["prompt_tokens_details"]["cached_tokens"] for line in lines]
    assert sorted(cached) == [0] * 2 + [900] * 10


@pytest.mark.parametrize("family", ["llama", HYBRID])
def test_a_job_keeps_few_snapshots_and_still_shares_starts(tmp_path, family):
    llm = load(save_model(tmp_path / "model", make_model(family)))
    prompts = [[5 + n % 2] * 200 + [10 + n] * 20 for n in range(120)]
    rows = [{"prompt": prompt, "max_tokens": 1 + 7 * n % 50} for n, prompt in enumerate(prompts)]
    spec = JobSpec(lambda _: llm._runtime, 1, None, "tiny", {}, True, "", "2026-01-01T00:00:00")
    answerer, results = Answerer(spec), []
    with batch_rows.open_input(write_rows(tmp_path / "in", rows)) as source:
        answerer.answer(batch_rows.alike_together(source.rows()), len(rows), results.append)
    cached = [result.body["usage"]["prompt_tokens_details"]["cached_tokens"] for result in results]
    # The very first row may start before the second is known, too early to keep recurrent state.
    assert cached.count(200) >= (117 if family == HYBRID else 118)
    assert engine_of(llm).kv_blocks_in_use <= 2 * 3 + 16 * 2
    answerer.close()


@pytest.mark.parametrize(
    ("fields", "flags", "early"),
    [
        ({}, (), False),
        ({"tools": None}, (), False),
        ({}, ("--json",), True),
        ({"response_format": {"type": "json_object"}}, (), True),
    ],
)
def test_grammars_start_with_the_model_only_if_the_job_has_one(
    batch, monkeypatch, fields, flags, early
):
    started, start_early = [], ModelGrammars.start_early
    monkeypatch.setattr(ModelGrammars, "start_early", lambda own: started.append(start_early(own)))
    result, [line] = batch([{"messages": MESSAGES, "max_tokens": 3} | fields], *flags)
    assert (result.status, len(started)) == (0, early)
    assert line["response"]["body"]["choices"][0]["message"]["content"].startswith("{") == early
