"""A grammar prevents a slip in a call that has opened. One that never opened is read if it fits."""

import json

import pytest

from kapitsa._chat.reply.parser import ArgumentsPiece, CallBegun, CallDropped
from kapitsa._chat.tools import Tool, ToolCall
from support.call_forms import FORMS
from support.replies import SPELLED, PreventedError, model_of, tags_of

TEXT = {"type": "string"}
NOTE = {"path": TEXT, "text": TEXT, "mode": {"enum": ["a", "w"]}, "on": {"type": "boolean"}}
SCHEMAS = {"note": {"properties": NOTE, "required": ["path", "text"]}, "files.list": {}}
MILK = {"path": "a", "text": "milk"}
CALL = ToolCall("note", MILK)
XML, JSON, GEMMA = (FORMS[name].write([("note", MILK)]) for name in ("xml", "hermes", "gemma"))
BARE = JSON.split("\n")[1]
each_form = pytest.mark.parametrize("name", FORMS)


def read(name, text, **options):
    return model_of(name).read(text, SCHEMAS, **options)


@each_form
@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("note", MILK | {"other": 1}),
        ("note", MILK | {"on": "yes"}),
        ("note", MILK | {"mode": "x"}),
        ("note", {"path": "a"}),
        ("notes", MILK),
    ],
    ids=["key", "type", "value", "required", "name"],
)
def test_a_wrong_call_is_prevented(name, tool, arguments):
    tag = "<|python_tag|>" if name == "llama" else ""
    tokens = [
        *model_of(name).tokenizer._ids(tag),
        *model_of(name).tokens(FORMS[name].write([(tool, arguments)])),
    ]
    with pytest.raises(PreventedError):
        read(name, tokens)


@each_form
@pytest.mark.parametrize("tokens", [True, False], ids=["tokens", "spelled"])
def test_keys_come_in_any_order(name, tokens):
    arguments = {"on": True, "text": "milk", "mode": "w", "path": "a"}
    text = FORMS[name].write([("note", arguments)])
    assert model_of(name, tokens).read(text, SCHEMAS).items == [ToolCall("note", arguments)]


def test_python_calls_may_have_pythons_own_spellings():
    more = {"a": [None, 1.5, "it's"], "b": False}
    text = f"[note(path='a\\'\\n\"', text='1\n2', mode='w', on=True), files.list(more={more!r})]"
    assert read("lfm2", f"<|tool_call_start|>{text}<|tool_call_end|>").items == [
        ToolCall("note", {"path": "a'\n\"", "text": "1\n2", "mode": "w", "on": True}),
        ToolCall("files.list", {"more": more}),
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("xml", XML.replace("=text", "=path")),
        ("xml", XML.replace("=path", '="path"')),
        ("xml", XML.replace("</function>\n", "")),
        ("xml", XML.replace("=note", "=functions.note")),
        ("xml", JSON),
        ("hermes", JSON.replace('"text"', '"path"')),
        ("hermes", JSON.replace('"', "'")),
        ("hermes", JSON.replace("}}", ",}}")),
        ("hermes", JSON.replace("}}", "}")),
        ("hermes", JSON.replace(BARE, f"```json\n{BARE}\n```")),
        ("hermes", JSON.replace("milk", r"C:\new\dir")),
        ("hermes", JSON.removesuffix("</tool_call>")),
        ("gemma", GEMMA.replace("{", "(").replace("}", ")")),
        ("gemma", GEMMA.replace("call:note", "call:home:mcp:note")),
        ("ministral", f"[TOOL_CALLS]note{json.dumps(MILK)}"),
        ("harmony", "<|channel|>commentary to=browser.open<|message|>{}"),
    ],
)
def test_a_slip_in_the_syntax_is_prevented(name, text):
    with pytest.raises(PreventedError):
        read(name, text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("xml", XML.removeprefix("<tool_call>\n")),
        ("xml", XML.replace("a\n</parameter>", "a")),
        ("xml", XML.replace("a\n</parameter>", "a</parameter>")),
        ("hermes", BARE),
        ("hermes", f"<tools>\n{BARE}\n</tools>"),
        ("hermes", f"```xml\n<function_call>{BARE}</function_call>\n```"),
        ("hermes", f"```json\n{BARE}\n```\n"),
        ("hermes", f"```\n[{BARE}]\n```"),
        ("hermes", JSON.removeprefix("<tool_call>")),
        ("hermes", f'{{"type": "function", "function": {BARE}}}'),
        ("hermes", JSON.replace(" ", "").replace("\n", "")),
        ("hermes", JSON.replace("<", f"<{SPELLED}")),
        ("nemo", f'[TOOL_CALLS] [{BARE[:-1]}, "id": "123456789"}}]'),
        ("granite", f"<tool_call>[{BARE}]</tool_call>"),
        ("ministral", f"[TOOL_CALLS]note[CALL_ID]123456789[ARGS]{json.dumps(MILK)}"),
        ("gemma", GEMMA.replace("<", f"<{SPELLED}")),
        ("llama", f'{{"type": "function", {BARE[1:]}'),
        ("harmony", f" to=functions.note<|channel|>commentary json<|message|>{json.dumps(MILK)}"),
        ("harmony", f"<|channel|>analysis to=functions.note<|message|>{json.dumps(MILK)}"),
    ],
)
def test_a_call_with_one_reading_is_delivered(name, text):
    assert read(name, text).items == [CALL]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("xml", f"Like so:\n```\n{XML[12:-13]}\n```"),
        ("hermes", f"For example:\n```json\n{BARE}\n```"),
        ("hermes", f"{BARE} is how."),
        ("hermes", f"<tools>{BARE}</tools> are what I have."),
        ("hermes", BARE.replace('"milk"', "7")),
        ("hermes", BARE.replace('"text"', '"path"')),
        ("hermes", BARE.replace("}}", ', "mode": "x"}}')),
        ("hermes", BARE.replace("milk", r"\ud83d")),
        ("hermes", '{"name": "files.list", "arguments": {"a": NaN}}'),
        ("hermes", '{"name": "files.list"}'),
        ("hermes", f"Write this:\n{JSON.replace('<', f'<{SPELLED}')}"),
        ("llama", '{"name": "Ada", "parameters": {}}'),
    ],
)
def test_anything_else_that_never_opened_is_text(name, text):
    assert read(name, text).items == [text.replace(SPELLED, "")]


def test_text_stays_around_calls_and_comes_as_soon_as_it_is_certain():
    assert read("xml", f"Now:\n{XML}\n{XML}\nDone.").items == ["Now:", CALL, CALL, "Done."]
    assert read("hermes", f"I will.\n{BARE}\n</tool_call>").items == ["I will.", CALL]
    parser, _ = model_of("hermes").start(SCHEMAS)
    text = "```python\n{1: 2}"
    assert (
        "".join(e for token in model_of("hermes").tokens(text) for e in parser.feed(token)) == text
    )


def test_a_model_without_the_token_may_mention_the_tag():
    text = "I use <tool_call> for that."
    assert model_of("generic", False).read(f"{text}\n{JSON}", SCHEMAS).items == [text, CALL]


@each_form
@pytest.mark.parametrize("spelled", [False, True])
def test_an_argument_may_quote_any_tag(name, spelled):
    tags = [
        tag for tag in tags_of(FORMS[name]) if spelled or tag not in ('<|"|>', "<|python_tag|>")
    ]
    value = " ".join([*tags, "<function=note>", "<parameter=path>", "</function>", "</parameter>"])
    given = value.replace("<", "<~").replace("[", "[~") if spelled else value
    text = FORMS[name].write([("note", {"path": "a", "text": given})]).replace("~", SPELLED)
    assert read(name, text).items == [ToolCall("note", {"path": "a", "text": value})]


@each_form
def test_a_call_that_is_cut_anywhere_leaves_nothing(name):
    model = model_of(name)
    tokens = model.tokenizer._ids("<|python_tag|>" * (name == "llama"))
    tokens += model.tokens(FORMS[name].write([("note", MILK)]))
    for end in range(1, len(tokens) - 1, 3):
        assert read(name, tokens[:end], cut=True).items == []


@each_form
def test_a_long_argument_streams_and_a_cut_one_never_becomes_json(name):
    arguments = {"path": "a", "text": 'if a < b:\n    print("é")\n' * 10}
    text = FORMS[name].write([("note", arguments)])
    for cut in (False, True):
        reply = read(name, text[: len(text) * 4 // 5] if cut else text, cut=cut)
        begun, *pieces, last = reply.events
        sent = "".join(piece.text for piece in pieces if isinstance(piece, ArgumentsPiece))
        assert (begun, len(pieces) > 20, reply.cut_short) == (CallBegun("note"), True, cut)
        if cut:
            assert (last, sent.endswith("}")) == (CallDropped(), False)
        else:
            assert (last, json.loads(sent)) == (ToolCall("note", arguments), arguments)


def test_what_a_token_holds_beyond_an_opening_is_held_to_the_grammar():
    parser, _ = (model := model_of("generic", False)).start(SCHEMAS)
    parser._token_bytes = lambda token: (
        b"<tool_call>\n!" if token < 0 else model.tokenizer.spellings[token]
    )
    events = [e for token in [-1, *model.tokens(JSON[12:])] for e in parser.feed(token)]
    assert events[-1] == CALL


@pytest.mark.parametrize("required", [False, True])
def test_calls_leave_reasoning_only_if_the_model_ends_with_them(required):
    def split(text, **options):
        reply = read("xml", f"<think>{text}", required=required, **options)
        return reply.reasoning, reply.items

    assert split(f"So.\n{XML}\n{XML}\n") == ("So.", [CALL, CALL])
    assert split(f"So.\n{XML}", cut=True) == (f"So.\n{XML}", [])
    assert split(f"{XML}</think>{XML}") == (XML, [CALL])
    assert split(f"Use <tool_call> tags.</think>{XML}") == ("Use <tool_call> tags.", [CALL])
    if required:
        with pytest.raises(PreventedError):
            split(f"{XML}\nNo, wait.")
    else:
        assert split(f"{XML}\nNo, wait.") == (f"{XML}\nNo, wait.", [])


def test_harmony_goes_on_after_a_stray_header():
    form = FORMS["harmony"]
    stray = "<|channel|>commentary to=assistant<|channel|>commentary?<|end|><|start|>assistant"
    reply = read(
        "harmony", stray + form.think.format("A plan.") + form.say.format(f"a <|{SPELLED}end|>")
    )
    assert (reply.reasoning, reply.items) == ("A plan.", ["a <|end|>"])


def test_a_schema_that_cannot_be_compiled_still_leaves_the_name_and_the_syntax(monkeypatch):
    monkeypatch.setattr("kapitsa._chat.grammar.lark._MOST_IN_RULES", 3000)
    tools = [Tool("note", None, {"properties": {f"key{n}": TEXT for n in range(500)}})]
    assert model_of("hermes").read(JSON, tools).items == [CALL]
    assert not model_of("hermes").allows(JSON.replace("note", "other"), tools)


@pytest.mark.parametrize(
    ("name", "unit"),
    [
        ("xml", "<function=other>\n"),
        ("xml", " \n"),
        ("hermes", '{"name": "note"\n'),
        ("hermes", "```\n"),
        ("harmony", "<|channel|>a"),
        ("gemma", "<|channel>thought\n<channel|>a"),
    ],
)
def test_a_reply_that_loops_is_read_once(name, unit):
    parser, _ = (model := model_of(name)).start(SCHEMAS)
    for token in model.tokens(unit) * 300:
        parser.feed(token)
        assert len(parser.cursor._text) < 100
