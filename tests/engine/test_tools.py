"""Tools from Python, and the grammar as a drafter."""

import dataclasses
import datetime
import enum
import functools
import json
import pickle
from typing import Annotated, Literal

import pydantic
import pytest

import kapitsa
from kapitsa._chat.grammar.matcher import Grammar
from kapitsa._engine.python_tools import tool_set
from support.agent import agent_tokenizer, save_agent, turns
from support.checkpoints import refusal_of
from support.llms import load, outcome, path_to, set_clock
from support.serving import serving
from support.tiny import END, TEMPLATE, make_reciter, make_tokenizer, save_model

ASK = turns(("user", "Switch it."))
QUICK = {"enable_thinking": False, "temperature": 1, "seed": 1, "max_tokens": 300}
(OPEN,) = agent_tokenizer().encode("<tool_call>")


def switch(on: bool, room: Literal["hall", "attic"] = "hall") -> str:
    """Switches a light.

    Args:
        on: Whether it
            shines.
    """
    raise AssertionError("a tool is never run")


SWITCH = {
    "name": "switch",
    "description": "Switches a light.",
    "parameters": {
        "type": "object",
        "properties": {
            "on": {"type": "boolean", "description": "Whether it shines."},
            "room": {"type": "string", "enum": ["hall", "attic"]},
        },
        "required": ["on"],
    },
}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return load(save_agent(tmp_path_factory.mktemp("agent"), form="json"), "context")


def test_a_function_and_its_schema_give_the_servers_prompt(llm):
    nested = {"type": "function", "function": SWITCH}
    with serving(llm) as server:
        expected = server.ask("/tokenize", {"messages": ASK, "tools": [nested]}).json["tokens"]
    assert [llm.tokenize(ASK, tools=[tool]) for tool in (switch, SWITCH, nested)] == [expected] * 3
    assert llm.tokenize(ASK, template_options={"tools": [nested]}) == expected
    assert llm.tokenize(ASK, tools=[switch], tool_choice="none") == llm.tokenize(ASK)


def test_each_kind_of_annotation_becomes_its_schema():
    class Colour(enum.Enum):
        RED = "red"

    class Pet(pydantic.BaseModel):
        colour: Colour

    @dataclasses.dataclass
    class Point:
        x: float

    def f(a, b: list[int] | None, c: dict[str, Point], d: Annotated[Colour, "A hue."], e: Pet, *g):
        pass

    (tool,) = tool_set([f], None, None).tools
    point = {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]}
    pet = Pet.model_json_schema()
    assert tool.schema["$defs"] == pet.pop("$defs")
    assert tool.schema["properties"] == {
        "a": {},
        "b": {"anyOf": [{"type": "array", "items": {"type": "integer"}}, {"type": "null"}]},
        "c": {"type": "object", "additionalProperties": point},
        "d": {"type": "string", "enum": ["red"], "description": "A hue."},
        "e": pet,
    }


@pytest.mark.parametrize("choice", [{"tool_choice": "switch"}, {"logit_bias": {OPEN: 100}}])
def test_a_call_is_parsed_and_its_message_goes_back(llm, choice):
    options = QUICK | choice | {"tools": [switch], "parallel_tool_calls": False}
    reply = llm.generate(ASK, **options)
    (call,) = reply.tool_calls
    assert (call.name, type(call.arguments["on"]), reply.text) == ("switch", bool, "")
    assert (reply.finish_reason, pickle.loads(pickle.dumps(reply))) == ("stop", reply)
    assert [c.id for chunk in llm.stream(ASK, **options) for c in chunk.tool_calls] == [call.id]
    assert outcome(llm.generate(ASK, **options, speculate=False)) == outcome(reply)
    result = {"role": "tool", "tool_call_id": call.id, "content": "lit"}
    prompt = llm.detokenize(llm.tokenize([*ASK, reply.message, result], tools=[switch]))
    assert f'"arguments": {json.dumps(call.arguments)}' in prompt


def test_a_stop_string_inside_a_call_cuts_the_reply_short(llm):
    reply = llm.generate(ASK, tools=[switch], tool_choice="required", stop="arguments", **QUICK)
    assert (reply.text, reply.tool_calls, reply.finish_reason) == ("", [], "length")


def test_offering_tools_compiles_nothing_and_changes_no_token(llm, monkeypatch):
    monkeypatch.setattr(Grammar, "_ask", None)
    tools = [SWITCH | {"name": f"f{n}"} for n in range(20)]
    options = {"max_tokens": 20, "logit_bias": {OPEN: -100}}
    reply = llm.generate(ASK, tools=tools, **options)
    assert reply.tokens == llm.generate(llm.tokenize(ASK, tools=tools), **options).tokens
    assert reply.tool_calls == []


def takes_bytes(data: bytes):
    pass


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        (ASK, {"tools": switch}, "tools must be a list"),
        (ASK, {"tools": [7]}, "tools[0] must be a function or a dict"),
        (ASK, {"tools": [lambda: 1]}, "the name of tools[0]"),
        (ASK, {"tools": [takes_bytes]}, "arguments of tools[0]"),
        (ASK, {"tools": [switch, SWITCH]}, "different names"),
        (ASK, {"tools": [switch], "tool_choice": "other"}, "'other', which is not among"),
        (ASK, {"tool_choice": "required"}, "there are no tools"),
        ("raw", {"tools": [switch]}, "only messages"),
    ],
)
def test_bad_tools_are_refused(llm, prompt, options, cause):
    assert cause in refusal_of(llm.generate, prompt, **options)


class Lamp(pydantic.BaseModel, extra="forbid"):
    whether_the_lamp_is_shining: bool
    whether_the_lamp_is_broken: bool


def test_forced_text_is_a_certain_guess_and_no_forbidden_guess_gets_a_row(tmp_path):
    llm = set_clock(load(save_agent(tmp_path), "context"))
    reply = llm.generate(ASK, json_schema=Lamp, trace=True, **QUICK)
    Lamp.model_validate_json(reply.text)
    assert outcome(reply) == outcome(llm.generate(ASK, json_schema=Lamp, speculate=False, **QUICK))
    grammar, done, forced = (
        llm._runtime.preparer.grammars.json(Lamp.model_json_schema(), True),
        1,
        0,
    )
    for item in reply.rounds:
        for row in range(1, len(item.tree)):
            tokens = reply.tokens[:done] + [
                item.tree.tokens[r] for r in path_to(item.tree, row)[1:]
            ]
            assert grammar.matcher().count_allowed(tokens) == len(tokens)
            if item.proposers[row] == ["grammar"] and item.tree.parents[row] in item.path:
                assert (row in item.path, item.calibrated_probs[row]) == (True, 1)
                forced += 1
        done += len(item.path)
    assert forced > 20


def test_an_empty_reply_to_a_string_says_why(tmp_path, caplog):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = TEMPLATE
    llm = load(save_model(tmp_path, make_reciter(tokenizer, ["a", "?", END]), tokenizer=tokenizer))
    assert (llm.generate("a").text, caplog.text) == ("?", "")
    assert (llm.generate("a?").text, "continued as it is" in caplog.text) == ("", True)


def test_a_batch_generator_adds_the_calls(tmp_path):
    options = QUICK | {"tools": [switch], "tool_choice": "switch"}
    generator = kapitsa.BatchGenerator(save_agent(tmp_path), options, threads=1, quantize="none")
    (call,) = json.loads(generator({"messages": [ASK]})["tool_calls"][0])
    assert (call["name"], "on" in call["arguments"]) == ("switch", True)


def test_what_a_function_says_of_itself_is_kept_and_what_is_bound_is_not_offered():
    def read(
        root: str, day: "datetime.date", size: int = pydantic.Field(description="Bytes.")
    ) -> "Unknown":  # noqa: F821
        """Reads.

        Args:
            day: When.

        Note: it is slow.
        """

    (tool, model) = tool_set([functools.partial(read, root="/safe"), Lamp], None, None).tools
    assert (tool.name, tool.description) == ("read", "Reads.\n\nNote: it is slow.")
    assert tool.schema["required"] == ["day", "size"]
    assert tool.schema["properties"] == {
        "day": {"type": "string", "format": "date", "description": "When."},
        "size": {"type": "integer", "description": "Bytes."},
    }
    assert (model.name, model.description, model.schema) == ("Lamp", None, Lamp.model_json_schema())
