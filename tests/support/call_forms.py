"""Each family's way of writing calls: how its models write one, and a template that behaves as the
published one does, quirks included."""

import json
from collections.abc import Callable
from dataclasses import dataclass


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def _tagged(calls):
    bodies = (dumps({"name": name, "arguments": arguments}) for name, arguments in calls)
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


def _xml(calls):
    def body(arguments):
        texts = {k: v if isinstance(v, str) else dumps(v) for k, v in arguments.items()}
        return "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in texts.items())

    return "\n".join(
        f"<tool_call>\n<function={name}>\n{body(arguments)}</function>\n</tool_call>"
        for name, arguments in calls
    )


def _listed(opening, closing=""):
    return lambda calls: opening + dumps([{"name": n, "arguments": a} for n, a in calls]) + closing


def _gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{_gemma_value(v)}" for k, v in sorted(value.items())) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma_value, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else dumps(value)


def _gemma(calls):
    return "".join(f"<|tool_call>call:{n}{_gemma_value(a)}<tool_call|>" for n, a in calls)


def _pythonic(calls):
    def written(arguments):
        keys = {
            key: key if key.isascii() and key.isidentifier() else dumps(key) for key in arguments
        }
        return ", ".join(f"{keys[key]}={dumps(value)}" for key, value in arguments.items())

    listed = ", ".join(f"{name}({written(arguments)})" for name, arguments in calls)
    return f"<|tool_call_start|>[{listed}]<|tool_call_end|>"


def _harmony(calls):
    header = "<|start|>assistant<|channel|>commentary to=functions.{} <|constrain|>json<|message|>"
    return "<|end|>".join(header.format(name) + dumps(arguments) for name, arguments in calls)


def _fails_if(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('refused') }}}}{{% endif %}}"


def _turns(body, first="", opening="[assistant]"):
    each = "{% for m in messages %}" + body + "{% endfor %}"
    return first + each + "{% if add_generation_prompt %}" + opening + "{% endif %}"


def _each_call(text):
    return "{% for call in m.tool_calls %}{% set f = call.function %}" + text + "{% endfor %}"


_SAID = "[{{ m.role }}]{{ m.content }}"
_UNLESS_CALLS = "[{{ m.role }}]{{ m.content if not m.tool_calls }}"
_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
_JSON_CALL = _each_call("<tool_call>{{ f | tojson }}</tool_call>")
_ALTERNATES = (
    "{% for m in messages if m.role in ['user', 'assistant'] and not m.tool_calls %}"
    + _fails_if("(m.role == 'user') != loop.index is odd")
    + "{% endfor %}"
)
_FIRST_SYSTEM = _fails_if("m.role == 'system' and not loop.first")
# It words a schema itself, and fails on a missing description or on a default that is no string.
_WORDED_TOOLS = (
    "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
    "{% for key, p in t.function.parameters.properties.items() %}({{ key }}: {{ p.type }}"
    "{{ '=' + p.default if p.default is defined }} {{ p.properties | list }}){% endfor %}"
    "{% endfor %}"
)


@dataclass(frozen=True)
class Form:
    template: str
    write: Callable  # a list of names and arguments
    special: tuple = ()
    think: str = ""  # a format for the reasoning
    say: str = "{}"  # for an answer
    parallel: bool = True


FORMS = {
    "generic": Form(
        _turns("{% if m.role != 'tool' %}" + _FIRST_SYSTEM + _SAID + "{% endif %}", _ALTERNATES),
        _tagged,
    ),
    "hermes": Form(
        _turns(_UNLESS_CALLS + _JSON_CALL, "{% for t in tools %}{{ t | tojson }}{% endfor %}"),
        _tagged,
    ),
    "smollm3": Form(
        _turns(_SAID, _TOOLS + "{# <think> <tool_call> #}"), _tagged, think="<think>{}</think>"
    ),
    "xml": Form(
        _turns(
            "[{{ m.role }}]{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
            "{% endif %}{{ m.content }}"
            + _each_call("<tool_call><function={{ f.name }}>{{ f.arguments }}"),
            _TOOLS,
        ),
        _xml,
        think="<think>{}</think>",
    ),
    "llama": Form(
        _turns(
            _UNLESS_CALLS
            + _fails_if("m.tool_calls | length > 1")
            + _each_call('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
            _TOOLS,
        ),
        lambda calls: "; ".join(dumps({"name": n, "parameters": a}) for n, a in calls),
        ("<|python_tag|>",),
        parallel=False,
    ),
    "granite": Form(
        _turns(_SAID, _TOOLS + "{# <|tool_call|> #}"), _listed("<|tool_call|>"), ("<|tool_call|>",)
    ),
    "phi": Form(
        _turns(_SAID + "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}<|end|>"),
        _listed("<|tool_call|>", "<|/tool_call|>"),
        ("<|tool_call|>", "<|/tool_call|>", "<|end|>"),
    ),
    "lfm2": Form(
        _turns(_SAID, "{% if tools %}List of tools: [{{ tools | tojson }}]{% endif %}"),
        _pythonic,
        ("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    "nemo": Form(
        _turns(
            "{% if m.role != 'system' or messages[-1].role == 'user' %}"
            + _UNLESS_CALLS
            + "{% endif %}"
            + _fails_if("m.role == 'tool' and m.tool_call_id | length != 9")
            + _each_call(_fails_if("call.id | length != 9") + "[TOOL_CALLS]{{ f | tojson }}"),
            _TOOLS + _ALTERNATES,
        ),
        _listed("[TOOL_CALLS]"),
        ("[TOOL_CALLS]",),
    ),
    "ministral": Form(
        _turns(
            _FIRST_SYSTEM
            + _fails_if("m.role == 'assistant' and not (m.content or m.tool_calls)")
            + "[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
            "{% for p in m.content %}{{ p.text or '' if p.type == 'text' else "
            "'[THINK]' + p.thinking + '[/THINK]' }}{% endfor %}{% endif %}"
            + _each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
            _TOOLS + _ALTERNATES,
        ),
        lambda calls: "".join(f"[TOOL_CALLS]{n}[ARGS]{dumps(a)}" for n, a in calls),
        ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
        "[THINK]{}[/THINK]",
    ),
    "gemma": Form(
        _turns(
            "{% if m.role != 'tool' %}[{{ m.role }}]{% if m.reasoning %}"
            "<|channel>thought\n{{ m.reasoning }}<channel|>{% endif %}"
            + _each_call(
                "<|tool_call>{{ f }}{% for r in messages if r.tool_call_id == call.id %}"
                "{{ r.content }}{% endfor %}"
            )
            + "{{ m.content }}{% endif %}",
            _WORDED_TOOLS,
        ),
        _gemma,
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
        "<|channel>thought\n{}<channel|>",
    ),
    "harmony": Form(
        _turns(
            _fails_if("m.tool_calls and m.content and m.thinking")
            + "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
            + _UNLESS_CALLS
            + "{{ m.tool_calls[0].function if m.tool_calls }}",
            _WORDED_TOOLS + "{{ reasoning_effort }}",
            "<|start|>assistant",
        ),
        _harmony,
        ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"),
        "<|channel|>analysis<|message|>{}<|end|>",
        "<|start|>assistant<|channel|>final<|message|>{}",
        parallel=False,
    ),
}
