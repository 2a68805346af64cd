"""Any history renders with any template, keeps its text, and is changed no more than it must be."""

import functools
import json

import pytest
from hypothesis import example, given, settings

from kapitsa._chat.prompt.history import _AFTER_RESULTS
from kapitsa._chat.prompt.template import ChatTemplate, with_tool_template
from kapitsa._chat.tools import Tool
from support.call_forms import FORMS
from support.checkpoints import edit_json
from support.histories import ANY_ROLES, conversation, lost_words
from support.llms import load

NOTE = Tool("note", None, {"type": "object", "properties": {"text": {"type": "string"}}}, False)
TOOLS = [NOTE]


@functools.cache
def template(name):
    return ChatTemplate(FORMS[name].template, {})


def turns_of(name, roles):
    """The prompt from the first question on, with its words numbered."""
    prompt = template(name).render(conversation(roles), {}, TOOLS)
    return prompt[prompt.index("[user]") :].replace("WORD", "").removesuffix("[assistant]")


@pytest.mark.parametrize("name", FORMS)
@settings(max_examples=settings().max_examples // 4)
@given(ANY_ROLES)
@example("su2rrautr")
def test_no_text_is_lost(name, roles):
    messages = conversation(roles)
    for tools in ([], TOOLS):
        assert lost_words(messages, template(name).render(messages, {}, tools)) == []


CALL = '{"name": "note", "arguments": {"text": "call_1_0."}}'
OWN = '{{"name": "note", "parameters": {{"text": "call_1_{}."}}}}'


@pytest.mark.parametrize(
    ("name", "roles", "expected"),
    [
        ("xml", "uuaau", "[user]0.[user]1.[assistant]2.[assistant]3.[user]4."),
        ("generic", "uuaau", "[user]0.\n\n1.[assistant]2.\n\n3.[user]4."),
        ("generic", "au", "[user](Go on.)[assistant]0.[user]1."),
        ("generic", "ur", f"[user]0.\n\nThe tool returned: 1.\n{_AFTER_RESULTS}"),
        ("smollm3", "ucr", f"[user]0.[assistant]<tool_call>\n{CALL}\n</tool_call>[tool]2."),
        ("granite", "utr", f"[user]0.[assistant]1.\n\n<|tool_call|>[{CALL}][tool]2."),
        ("llama", "utr", f"[user]0.[assistant]1.[assistant]{OWN.format(0)}[tool]2."),
        (
            "llama",
            "u2rr",
            f"[user]0.[assistant]{OWN.format(0)}[tool]3.[assistant]{OWN.format(1)}[tool]2.",
        ),
        (
            "nemo",
            "ucru",
            f"[user]0.[assistant][TOOL_CALLS]{CALL}[tool]2.[assistant](No reply.)[user]3.",
        ),
    ],
)
def test_a_repair_is_the_least_that_the_template_needs(name, roles, expected):
    assert turns_of(name, roles) == expected


@pytest.mark.parametrize("name", ["generic", "hermes", "smollm3", "llama", "granite", "ministral"])
def test_an_agents_next_prompt_starts_with_its_last(name):
    roles = "su2rrtrauucr"
    prompts = [turns_of(name, roles[:end]) for end in (2, 5, 7, 9, 10, 12)]
    assert all(map(str.startswith, prompts[1:], prompts))


def test_text_beside_a_call_does_not_end_a_turn_that_goes_on():
    assert "thought\nhm\n\n1.<channel|>" in turns_of("gemma", "utr")
    assert "analysis<|message|>hm\n\n1.<|end|>" in turns_of("harmony", "utr")


def test_a_template_that_words_a_schema_gets_a_plain_one_and_loses_nothing():
    place = {"type": "object", "properties": {"city": {"type": "string"}}}
    where = {"anyOf": [{"$ref": "#/$defs/place"}, {"type": "null"}]}
    schema = {"properties": {"where": where}, "$defs": {"place": place}}

    def shown(schema):
        tools = [Tool("go", None, schema)]
        return template("gemma").render(conversation("u"), {}, tools)

    assert shown(schema).startswith("go(where: object ['city'])")
    schema["properties"]["days"] = {"type": "integer", "default": 3}
    assert json.dumps(schema) in shown(schema)


def test_a_form_that_cannot_be_read_is_replaced():
    unknown = ChatTemplate("{{ tools | length if tools }}{{ messages[0].content }}", {})
    assert "<tool_call>" in unknown.render(conversation("u"), {}, TOOLS)


def test_tools_go_into_the_system_message_of_a_template_that_looks_there():
    assert '[system]<|tool|>[{"name": "note"' in template("phi").render(
        conversation("u"), {}, TOOLS
    )


def test_a_system_message_does_not_hide_how_to_call():
    source = "{{ tools }}{{ messages }}{{ '<|tool_call|>' if messages | length == 1 }}"
    prompt = ChatTemplate(source, {}).render(conversation("su"), {}, TOOLS)
    assert '<|tool_call|>[{"name": "NAME"' in prompt.partition("WORD0.")[2]


def test_two_named_templates_each_render_as_they_would_alone():
    sources = ["\n  {% macro f() %}a{% endmacro %}{{ f() }}\n  \n", "\n{{ tools }} <tool_call> \n"]
    both = ChatTemplate(with_tool_template(*sources), {})
    for source, tools in zip(sources, ([], TOOLS), strict=True):
        alone = ChatTemplate(source, {}).render(conversation("u"), {}, tools)
        assert both.render(conversation("u"), {}, tools) == alone


@pytest.mark.parametrize("place", ["config", "file"])
def test_a_checkpoints_template_for_tools_is_found(folder, place):
    usual = folder / "chat_template.jinja"
    if place == "config":
        usual.unlink()
        edit_json(
            folder / "tokenizer_config.json",
            chat_template={
                "default": "a",
                "tool_use": "b{{ tools[0].function.name }}{# <tool_call> #}",
            },
        )
    else:
        usual.write_text("a")
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text(
            "b{{ tools[0].function.name }}{# <tool_call> #}"
        )
    llm, ask = load(folder), conversation("u")
    assert llm.tokenize(ask) + llm.tokenize(ask, tools=[{"name": "f"}]) == llm.tokenize("abf")


def test_a_template_with_another_syntax_between_the_tags_gets_the_generic_form():
    source = (
        "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls %}"
        "<tool_call>{{ c.function.name }}{% for k, v in c.function.arguments | items %}"
        "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>"
        "{% endfor %}{% endfor %}"
    )
    prompt = ChatTemplate(source, {}).render(conversation("ucr"), {}, TOOLS).replace("WORD", "")
    assert ("<arg_key>" in prompt, CALL in prompt, '"name": "NAME"' in prompt) == (
        False,
        True,
        True,
    )


@pytest.mark.parametrize("shown", ["messages[-1:]", "messages if m.role == 'user'"])
def test_a_template_that_drops_turns_gets_a_transcript(shown):
    source = "{% for m in " + shown + " %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    roles = zip(("user", "assistant", "user"), "abc", strict=True)
    messages = [{"role": role, "content": text} for role, text in roles]
    forgetful = ChatTemplate(source, {})
    assert forgetful.render(messages[:1], {}, []) == "[user]a"
    assert forgetful.render(messages, {}, []) == "[user]User: a\n\nAssistant: b\n\nUser: c"
