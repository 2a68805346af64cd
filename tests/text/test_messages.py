"""Messages are reshaped to suit a template, and nothing in them is lost."""

import pytest

from kapitsa import KapitsaError
from kapitsa._chat.prompt.template import ChatTemplate
from support.agent import turns

LISTING = "{% for m in messages %}RULE[{{ m.role }}:{{ m.content }}]{% endfor %}"
RULES = {
    "any": "",
    "first only": "{{ raise_exception('no') if m.role == 'system' and not loop.first else '' }}",
    "drops later ones": "{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}",
    "none": "{{ raise_exception('no') if m.role == 'system' else '' }}",
    "knows developers": "{{ '!' if m.role == 'developer' else '' }}",
}
_ARGUMENTS = "{{ m.tool_calls[0].function.arguments | items | list if m.tool_calls }}"
AGENT = turns(("system", "a"), ("developer", "b"), ("user", "c"), ("system", "d"), ("user", "e"))


def render(rule, messages):
    return ChatTemplate(LISTING.replace("RULE", RULES[rule]), {}).render(messages, {})


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("any", "[system:a][system:b][user:c][system:d][user:e]"),
        ("first only", "[system:a\n\nb][user:c][user:d\n\ne]"),
        ("drops later ones", "[system:a\n\nb][user:c][user:d\n\ne]"),
        ("none", "[user:a\n\nb\n\nc][user:d\n\ne]"),
        ("knows developers", "[system:a]![developer:b][user:c][system:d][user:e]"),
    ],
)
def test_each_kind_of_template_keeps_all_the_text(rule, expected):
    assert render(rule, AGENT) == expected


@pytest.mark.parametrize("before", ["user", "assistant", "tool"])
def test_a_late_system_message_leaves_the_start_of_later_prompts_alone(before):
    messages = turns(("system", "a"), ("user", "b"), (before, "c"), ("system", "d"))
    text = render("first only", messages)
    assert text.startswith("[system:a][user:b]")
    assert text.endswith("d]")
    later = [*messages, *turns(("assistant", "e"), ("system", "f"), ("user", "g"))]
    assert render("first only", later) == text + "[assistant:e][user:f\n\ng]"


def test_arguments_reach_the_template_as_a_dict_or_are_refused():
    def calling(arguments):
        return [
            {
                "role": "assistant",
                "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
            }
        ]

    template = ChatTemplate(LISTING.replace("RULE", _ARGUMENTS), {})
    assert template.render(calling('{"a": 1}'), {}) == template.render(calling({"a": 1}), {})
    assert template.render(calling(""), {}) == "[][assistant:]"
    with pytest.raises(KapitsaError, match=r"arguments of a tool call of messages\[0\]"):
        template.render(calling("[1]"), {})
    assert '<tool_call>\n{"name": "f", "arguments": {}}\n' in render("any", calling("{}"))
