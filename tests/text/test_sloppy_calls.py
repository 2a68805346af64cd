"""A sloppy call with one reading is recovered, and no wrong call is ever delivered."""

import json

import pytest

from kapitsa._chat.reply.formats import ReplyFormat
from kapitsa._chat.reply.reasoning import ReasoningStart, splitter_for
from kapitsa._chat.reply.tool_calls import (
    ArgumentsPiece,
    CallBegun,
    CallDropped,
    ToolCall,
    ToolCallParser,
)
from support.call_forms import FORMS

TEXT = {"type": "string"}
NOTE = {"path": TEXT, "text": TEXT, "mode": {"enum": ["a", "w"]}, "on": {"type": "boolean"}}
SCHEMAS = {"note": {"properties": NOTE, "required": ["path", "text"]}, "files.list": {}}
MILK = {"path": "a", "text": "milk"}
XML, JSON = (FORMS[name].write([("note", MILK)]) for name in ("xml", "hermes"))
BARE = JSON.split("\n")[1]


def format_of(name):
    return ReplyFormat.of(FORMS[name].template)


def parse(text, name="xml", cut=False):
    """A character at a time. Gives the calls and the text."""
    parser = ToolCallParser(format_of(name).calls, SCHEMAS)
    items = [item for piece in text for item in parser.feed(piece)] + parser.feed("", True, cut)
    calls = [item for item in items if isinstance(item, ToolCall)]
    return calls, "".join(item for item in items if isinstance(item, str))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("xml", XML.removeprefix("<tool_call>\n")),
        ("xml", XML.replace("a\n</parameter>", "a")),
        ("xml", XML.replace("a\n</parameter>\n", "a")),
        ("xml", XML.replace("a\n</parameter>", "a</parameter>")),
        ("xml", XML.replace("milk\n</parameter>", "milk")),
        ("xml", XML.replace("</parameter>\n", "")),
        ("xml", XML.replace("</function>\n", "")),
        ("xml", XML.replace("\n", "").replace("a</parameter>", "a")),
        ("xml", XML.replace("=note", "=functions.note")),
        ("xml", XML.replace("=path", '="path"')),
        ("xml", XML.replace("\n", "\r\n")),
        ("hermes", BARE),
        ("hermes", f"<tools>\n{BARE}\n</tools>"),
        ("hermes", f"```xml\n<function_call>{BARE}</function_call>\n```"),
        ("hermes", JSON.replace(BARE, f"```json\n{BARE}\n```")),
        ("hermes", JSON.replace(BARE, f"{{{BARE}}}")),
        ("hermes", JSON.replace(BARE, f"{BARE};")),
        ("hermes", JSON.replace('"arguments"', '"args"')),
        ("hermes", f"```json\n{BARE}\n```\n"),
        ("hermes", f"```\n[{BARE}]\n```"),
        ("hermes", JSON.removeprefix("<tool_call>")),
        ("hermes", JSON.replace('"', "'")),
        ("hermes", JSON.replace('"path"', "path")),
        ("hermes", JSON.replace("}}", ",}}")),
        ("hermes", JSON.replace("}}", "}")),
        ("hermes", JSON.replace("}}", "}}}")),
        ("hermes", JSON.replace(BARE, f"[{BARE}]")),
        ("hermes", JSON.replace(BARE, f'{{"type": "function", "function": {BARE}}}')),
        ("hermes", JSON.replace(BARE, json.dumps({"arguments": json.dumps(MILK), "name": "note"}))),
        ("granite", f"<tool_call>[{BARE}]"),
        ("granite", f"<|tool_call|>{BARE}"),
        ("nemo", f'[TOOL_CALLS] [{BARE[:-1]}, "id": "123456789"}}'),
        ("ministral", f"[TOOL_CALLS]note[CALL_ID]123456789[ARGS]{json.dumps(MILK)}"),
        ("ministral", f"[TOOL_CALLS]note{json.dumps(MILK)}"),
        ("gemma", f"<|tool_call>call:note{json.dumps(MILK)}"),
        ("llama", f'{{"type": "function", {BARE[1:]}'),
    ],
)
def test_a_call_with_one_reading_is_recovered(name, text):
    assert parse(text, name) == ([ToolCall("note", MILK)], "")


OPTIONAL = FORMS["xml"].write([("note", MILK | {"mode": "w"})])
MISSPELT = ('<parameter name="mode">', "<parameter mode>", "<param=mode>", "<mode>")
QUOTING = FORMS["xml"].write([("note", {"path": "b", "text": XML + "\nand so on"})])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("xml", OPTIONAL.replace("milk\n</parameter>", "milk")),
        ("xml", OPTIONAL.replace("milk\n</parameter>", "milk").replace("mode", "other")),
        ("xml", XML.replace("a\n</parameter>", "a\n</path>")),
        ("xml", XML.replace("a\n</parameter>", "a\n</param>")),
        ("xml", XML.replace("a\n</parameter>", "a\n</parameter>\nand")),
        ("xml", XML.replace("=text", "=path")),
        ("xml", XML.replace("<parameter=text>\n", "")),
        ("xml", XML.replace("milk\n", "milk\n</parameter>\n")),
        *(("xml", OPTIONAL.replace("<parameter=mode>", tag)) for tag in MISSPELT),
        ("xml", QUOTING.replace("=note", "=other", 1)),
        ("xml", QUOTING.replace("function=", "function ", 1)),
        ("hermes", JSON.replace("note", "other").replace("milk", JSON.replace('"', "'"))),
        ("hermes", JSON.replace("milk", f'Say "this": {JSON} or {JSON}')),
        (
            "gemma",
            FORMS["gemma"].write([("other", {"text": "<|tool_call>call:list{}<tool_call|>"})]),
        ),
        ("xml", XML.replace("=note", "=other")),
        ("xml", QUOTING.replace("b\n</parameter>", "b")),
        ("xml", f"Like so:\n```\n{XML[12:-13]}\n```"),
        ("hermes", f"For example:\n```json\n{BARE}\n```"),
        ("hermes", f"{BARE} is how."),
        ("hermes", f"<tools>{BARE}</tools> are what I have."),
        ("hermes", JSON.replace(BARE, BARE + BARE.replace('"milk"', "7"))),
        ("hermes", JSON.replace(BARE, json.dumps({"name": "files.list", "input": MILK}))),
        ("xml", "<tool_call>\n<function=note>\n</tool_call>"),
        ("hermes", BARE.replace('"milk"', "7")),
        ("hermes", BARE.replace('"path"', '"on"')),
        ("hermes", BARE.replace("}}", ', "mode": "x"}}')),
        ("hermes", '{"name": "files.list"}'),
        ("hermes", JSON.replace(BARE, json.dumps({"name": "files.list", **MILK}))),
        ("hermes", JSON.replace('"text"', '"path"')),
        ("hermes", JSON.replace("milk", r"C:\new\dir")),
        ("hermes", JSON.replace("milk", r"\ud83d")),
        ("hermes", JSON.replace("milk", 'say "hi" now')),
        ("hermes", JSON.replace('"milk"}}', '"mi')),
        ("ministral", '[TOOL_CALLS]note[ARGS]{"path": "a", "text": "x = {"}"}'),
        ("llama", f"{BARE} would do it."),
        ("llama", '{"name": "Ada", "parameters": {}}'),
    ],
)
def test_anything_else_comes_back_as_text(name, text):
    assert parse(text, name) == ([], text)


def test_a_call_that_an_argument_quotes_is_not_run_even_if_the_reply_is_cut():
    assert parse(QUOTING) == ([ToolCall("note", {"path": "b", "text": XML + "\nand so on"})], "")
    for end in range(len(QUOTING)):
        assert parse([QUOTING[:end]], cut=True) == ([], QUOTING[:end])


@pytest.mark.parametrize("between", ["\n", ", "])
def test_several_calls_between_one_pair_of_tags_are_recovered(between):
    assert parse(JSON.replace(BARE, BARE + between + BARE)) == ([ToolCall("note", MILK)] * 2, "")


def test_a_call_without_arguments_may_leave_its_function_open():
    text = "<tool_call>\n<function=files.list>\n</tool_call>"
    assert parse(text) == ([ToolCall("files.list", {})], "")


def test_a_mended_call_leaves_the_text_and_calls_around_it():
    broken = XML.replace("milk\n</parameter>", "milk")
    assert parse(f"Now:\n{broken}\n{XML}\nDone.") == ([ToolCall("note", MILK)] * 2, "Now:Done.")


@pytest.mark.parametrize("name", ["xml", "hermes", "gemma"])
def test_a_call_counts_after_a_refused_one_or_a_mention_of_the_tag(name):
    good, bad = (FORMS[name].write([(tool, MILK)]) for tool in ("note", "other"))
    for before in (bad, f"I use {format_of(name).calls.opening} for that."):
        assert parse(f"{before}\n{good}", name) == ([ToolCall("note", MILK)], before)


def test_a_call_that_a_refused_one_quotes_is_not_run_if_the_reply_is_cut():
    text = QUOTING.replace("=note", "=other", 1).partition("and so on")[0]
    assert parse(text, cut=True) == ([], text)


def test_a_name_may_lack_its_namespace():
    text = FORMS["hermes"].write([("list", {})])
    assert parse(text) == ([ToolCall("files.list", {})], "")


def split(name, text, cut=False):
    reply = format_of(name)
    splitter = splitter_for(ReasoningStart(reply.reasoning, False, False, (reply.calls, SCHEMAS)))
    parts = [splitter.feed(piece) for piece in text] + [splitter.feed("", True, cut)]
    return tuple("".join(side) for side in zip(*parts, strict=True))


def test_calls_leave_reasoning_only_if_the_model_ends_with_them():
    assert split("xml", f"<think>So.\n{XML}") == ("So.", XML)
    assert split("xml", f"<think>So.\n{XML}", cut=True) == (f"So.\n{XML}", "")
    assert split("xml", f"<think>{XML}</think>No.") == (XML, "No.")
    for thought in (f"{XML}\nNo, wait.\n{XML}", XML.replace("=text", "=other")):
        assert split("xml", f"<think>{thought}") == (thought, "")


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.note <|constrain|>json",
        " to=functions.note<|channel|>commentary json",
        "<|channel|>analysis to=functions.note",
    ],
)
def test_harmony_names_the_tool_before_or_after_the_channel(header):
    call = f"{header}<|message|>{json.dumps(MILK)}"
    preamble = "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant"
    for before, text in (("", ""), (preamble, "On it.")):
        reasoning, answer = split("harmony", before + call)
        assert (reasoning, *parse(answer, "harmony")) == ("", [ToolCall("note", MILK)], text)


@pytest.mark.parametrize("name", [name for name in FORMS if name != "harmony"])
def test_a_long_argument_streams_and_a_cut_one_never_becomes_json(name):
    arguments = {"path": "a", "text": 'if a < b:\n    print("é")\n' * 20}
    text = FORMS[name].write([("note", arguments)])
    half = text[: len(text) * 2 // 3]
    for rest, cut in ((text[len(half) :], False), ("", True)):
        parser = ToolCallParser(format_of(name).calls, SCHEMAS)
        begun, *pieces = [item for piece in half for item in parser.stream(piece)]
        assert (begun, len(pieces) > 100) == (CallBegun("note"), True)
        last = parser.stream(rest, True, cut)
        sent = "".join(i.text for i in pieces + last if isinstance(i, ArgumentsPiece))
        if cut:
            assert (last, sent.endswith("}")) == ([CallDropped(), half], False)
        else:
            assert (last[-1], json.loads(sent)) == (ToolCall("note", arguments), arguments)
