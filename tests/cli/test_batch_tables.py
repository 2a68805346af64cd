"""kapitsa batch on tables, as spreadsheets save them and will open them."""

import codecs
import csv
import io
import json
import shutil
import signal
import tracemalloc
from pathlib import Path

import pytest

from kapitsa._batch.answerer import Answerer
from kapitsa._batch.input_file import open_file
from kapitsa._batch.table.input import TableInput
from kapitsa._batch.table.output import TableOutput
from kapitsa._batch.table.prompt import RowPrompt
from kapitsa._batch.table.writer import as_text, encode_row
from support.llms import load
from support.text_files import SAVED

PROMPT = "Is {city} in {country}?"
CLEAN = 'city,zip,country\nZürich,08001,"Swiss; or, not"\n"New\nYork",010,{city}\n'
ASKED = ["Is Zürich in Swiss; or, not?", "Is New\nYork in {city}?"]
MANY = "city,country\n" + "".join(f"town {n},{'land ' * (n % 5)}x\n" for n in range(80))
IN, OUT, JOURNAL = Path("in.csv"), Path("out.csv"), Path("out.csv.journal")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def batch(kapitsa_command, tiny):
    def run(text, *flags, out=OUT):
        IN.write_bytes(text if isinstance(text, bytes) else text.encode())
        usual = ("--prompt", PROMPT, "--max-tokens=6", "--threads=1", "--quantize=none")
        return kapitsa_command("batch", tiny, IN, out, *usual, *flags)

    return run


def table(path=OUT, separator=","):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=separator))


def asked(data, prompt=PROMPT, encoding=None):
    IN.write_bytes(data if isinstance(data, bytes) else data.encode())
    with open_file(IN) as file:
        rows = TableInput(file, RowPrompt(prompt), None, encoding).rows()
        return [row.fault or json.loads(row.body)["messages"][0]["content"] for row in rows]


def resaved(**dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(csv.reader(io.StringIO(CLEAN)))
    return text.getvalue()


def test_each_row_keeps_its_cells_and_gets_the_librarys_reply(batch, tiny):
    assert batch(CLEAN, "--system", "Be {brief}").status == 0
    llm, system = load(tiny), {"role": "system", "content": "Be {brief}"}
    replies = [
        as_text(llm.generate([system, {"role": "user", "content": q}], max_tokens=6).text.strip())
        for q in ASKED
    ]
    assert table() == [
        ["city", "zip", "country", "reply", "error"],
        ["Zürich", "08001", "Swiss; or, not", replies[0], ""],
        ["New\nYork", "010", "{city}", replies[1], ""],
    ]


FORMS = {name: save(CLEAN) for name, save in SAVED.items()} | {
    "semicolons": resaved(delimiter=";"),
    "tabs in UTF-16": SAVED["UTF-16"](resaved(delimiter="\t")),
    "all in quotes": resaved(delimiter=";", quoting=csv.QUOTE_ALL),
    "a title": '"Cities", by the way, and more, of the world\n,,\n' + resaved(delimiter=";"),
    "details of an export": "City,Country,\nDate,today,\n\n" + CLEAN,
    "a line for Excel": "sep=;\n" + resaved(delimiter=";"),
    "empty rows": CLEAN.replace('not"\n', 'not"\n\n,,\n  \n') + ",,\n",
    "padding": CLEAN.replace("city,zip,country", ' City , zip, "COUNTRY "').replace('1,"', '1, "'),
    "a further separator": CLEAN.replace("country\n", "country,\n"),
    "other columns of one name": CLEAN.replace("country\n", "country,zip\n"),
    "no-break spaces": CLEAN.replace(" ", "\u00a0"),
    "accents apart": CLEAN.replace("ü", "u\u0308"),
}


@pytest.mark.parametrize("form", FORMS)
def test_how_the_table_was_saved_changes_no_prompt(form):
    assert asked(FORMS[form]) == ASKED


def test_a_code_page_must_be_named(batch):
    data = CLEAN.encode("cp1252")
    batch(data).assert_fails_with("line 2 of in.csv is not UTF-8 text")
    batch(data, "--encoding=klingon").assert_fails_with("not a known encoding")
    assert asked(data, encoding="cp1252") == ASKED


def test_one_column_is_not_split():
    assert asked('Text\na, b; c\n"d, ""e"""\n', "{text}") == ["a, b; c", 'd, "e"']


@pytest.mark.parametrize("at", range(4))
@pytest.mark.parametrize(("header", "start"), [("title", ""), ("id,title", "7,")])
def test_a_cell_that_holds_a_columns_name_is_no_header(header, start, at):
    cells = ["a", "b", "c"]
    cells.insert(at, "Home | Title | Shop")
    assert asked("\n".join([header, *(start + cell for cell in cells)]), "{title}") == cells


def test_a_title_that_is_a_columns_name_is_left_out_with_a_warning(batch, caplog):
    assert batch("City\ncity;zip\na;1\nb\n", "--prompt={city}", "--quiet").status == 0
    assert [row[:2] for row in table(separator=";")] == [["city", "zip"], ["a", "1"], ["b", ""]]
    assert "the header of in.csv is at line 2" in caplog.text


def test_a_name_in_braces_is_only_a_name():
    prompt = '{No. 1} {2024} {a.__class__} {{"x": {two lines}}}'
    assert asked('No. 1,2024,a.__class__,"two\nlines"\na,b,c,d\n', prompt) == ['a b c {"x": d}']


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("Title\ntown;land\na,b,c,d;e\n", [], "no column 'city': line 2 has 'town', 'land'"),
        ("city,countri\na,b\n", [], "Did you mean 'countri'?"),
        ("city,country,city\na,b,c\n", [], "columns 1 and 3 of in.csv are both called 'city'"),
        ('city,country\n"a,b\nc,d\n"e",f\n', [], "line 2 of in.csv has a stray or unclosed quote"),
        ("city,country\n,\n", [], "has no rows"),
        ("", [], "has no rows"),
        ("city,country\na\nb,c,d\n", [], "no row of in.csv is valid; line 2"),
        (CLEAN, ["--prompt=Hello"], "must name a column"),
    ],
)
def test_a_bad_table_is_refused_before_the_model_loads(batch, monkeypatch, text, flags, cause):
    monkeypatch.delattr(Answerer, "__init__")
    batch(text, *flags).assert_fails_with(cause)
    assert list(Path().iterdir()) == [IN]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--max-context=8", "no row of in.csv got a reply"),
        ('--json-schema={"type": "object", "required": ["a very long name"]}', "--max-tokens"),
        ('--json-schema={"type": "tree"}', "schema"),
    ],
)
def test_a_job_without_any_reply_does_not_block_the_next(batch, flag, cause):
    batch(CLEAN, flag).assert_fails_with(cause)
    assert list(Path().iterdir()) == [IN]
    assert batch(CLEAN).status == 0


def test_a_ragged_row_fails_alone_and_keeps_its_cells(batch):
    batch("city,country,note\na,b\nc\nd,e,f,g\n,,h\ni,j,k,,\n").assert_fails_with("3 of 5 rows")
    _, short, cut, long, blank, padded = table()
    assert (short[:3], short[4], padded[:3], padded[4:]) == (["a", "b", ""], "", list("ijk"), [""])
    assert cut == ["c", "", "", "", "line 3: the row ends before its cell for 'country'"]
    assert (long[:4], "4 cells" in long[4], long[5:]) == (["d", "e", "f", ""], True, ["g"])
    assert "nothing in 'city' or 'country'" in blank[4]


def test_a_schema_gives_columns_and_replaces_none(batch):
    fields = {"Reply": {"const": "=1+1"}, "error": {"const": -2.5}, "tags": {"const": ["é", True]}}
    schema = {"properties": fields, "required": list(fields), "additionalProperties": False}
    flags = ("--max-tokens=200", "--json-schema", json.dumps(schema | {"type": "object"}))
    assert batch("city,country,reply\n=A1,-007,mine\n", *flags).status == 0
    assert table() == [
        ["city", "country", "reply", "Reply_2", "error_2", "tags", "error"],
        ["'=A1", "-007", "mine", "'=1+1", "-2.5", '["é", true]', ""],
    ]


@pytest.mark.parametrize(
    "cell", ["=1", " =1", "\t@A", "\r+A1", "-1+A1", "- item", "\uff1d1", "-1-1"]
)
def test_a_formula_stays_text(cell):
    assert as_text(cell) == f"'{cell}"


@pytest.mark.parametrize("cell", ["-5", "+5", "-.5", "-1 234,5", "-2E-3", "-5%", "-$5", "-", "a=b"])
def test_a_number_stays_a_number(cell):
    assert as_text(cell) == cell


def test_another_separator_cannot_free_a_formula():
    assert encode_row(["a;=1", "b"], ",") == b'"a;=1","b"\r\n'


def test_the_output_suits_the_spreadsheet_that_saved_the_input(batch):
    batch(SAVED["a mark"](resaved(delimiter=";")))
    assert OUT.read_bytes().startswith(codecs.BOM_UTF8 + b"city;zip;country;reply;error\r\n")
    batch(CLEAN, out="out.tsv")
    assert Path("out.tsv").read_bytes().startswith(b"city\tzip")


def test_an_interrupted_table_resumes_and_loses_nothing(batch, monkeypatch):
    batch(MANY, "--temperature=1", out="whole.csv")
    assert [row[0] for row in table(Path("whole.csv"))[1:]] == [f"town {n}" for n in range(80)]

    def write(self, result, write=TableOutput.write):
        if self.done == 30:
            signal.raise_signal(signal.SIGINT)
        write(self, result)

    with monkeypatch.context() as patch:
        patch.setattr(TableOutput, "write", write)
        assert batch(MANY, "--temperature=1").status == 130
    done = len(JOURNAL.read_bytes().splitlines())
    assert 30 < done < 80
    OUT.write_bytes(OUT.read_bytes()[:-3])  # as a kill may leave them
    JOURNAL.write_bytes(JOURNAL.read_bytes() + b'{"id": "batch_r')
    assert f"{80 - done} rows done | {done} done before" in batch(MANY, "--temperature=1").err
    assert "0 rows done | 80 done before" in batch(MANY, "--temperature=1").err
    assert OUT.read_bytes() == Path("whole.csv").read_bytes()


def test_no_file_is_overwritten(batch):
    batch(CLEAN)
    shutil.copy(OUT, "copy.csv")
    Path("link.csv").symlink_to(IN)
    Path("new.csv.journal").write_text("mine")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    batch(CLEAN, "--prompt={city}").assert_fails_with("another table, --prompt or --system")
    batch(CLEAN.replace("010", "011")).assert_fails_with("another table")
    batch(CLEAN, "--json").assert_fails_with("other options")
    batch(CLEAN, out="copy.csv").assert_fails_with("has no journal")
    batch(CLEAN, out="new.csv").assert_fails_with("not the output of kapitsa batch")
    batch(CLEAN, out="new.xlsx").assert_fails_with("another format")
    for name in (IN, "link.csv"):
        batch(CLEAN, out=name).assert_fails_with("is the input itself")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_an_edited_output_stays_an_emptied_one_returns_and_a_deleted_one_starts_over(batch):
    batch(CLEAN)
    whole = OUT.read_bytes()
    for edited in (whole.replace(b"08001", b"8001"), whole + b"my,row\r\n"):
        OUT.write_bytes(edited)
        batch(CLEAN).assert_fails_with("not as the job left it")
        assert OUT.read_bytes() == edited
    OUT.write_bytes(b"")
    assert "0 rows done" in batch(CLEAN).err
    assert OUT.read_bytes() == whole
    OUT.unlink()
    assert "2 rows done" in batch(CLEAN, "--prompt={city}").err


def test_a_table_needs_a_prompt_and_a_workbook_saving_as_one(kapitsa_command, tiny):
    kapitsa_command("batch", tiny, "in.CSV", OUT).assert_fails_with("add a prompt")
    kapitsa_command("batch", tiny, "in.xlsx", OUT).assert_fails_with("CSV UTF-8")


def test_a_table_is_never_held_in_memory(batch):
    assert batch(CLEAN, out="first.csv").status == 0  # which converts, and imports what it needs
    text = b"city,country,note\n" + b"Lima,Peru,%s\n" % (b"a note " * 10_000) * 400
    tracemalloc.start()
    try:
        assert batch(text, "--max-tokens=1").status == 0
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert OUT.stat().st_size > len(text)
    assert peak < len(text) / 2
