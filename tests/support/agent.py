"""Tiny chat models whose templates behave as Qwen's do, with reasoning and tools."""

import functools

from support.tiny import make_model, make_tokenizer, save_model

_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_CORPUS = [
    *["system\n", "user\n", "assistant\n", "\n\n"] * 9,
    "the tree of guesses is checked in one pass, and the text is the same either way",
    "naïve café 日本語 🌲 ``` >` >\n",
]
_XML_CALL = """<function={{ call.function.name }}>
{% for key, value in call.function.arguments | items %}
<parameter={{ key }}>
{{ value | tojson if value is mapping or (value is sequence and value is not string) else value }}
</parameter>
{% endfor %}
</function>"""
_JSON_CALL = """{"name": "{{ call.function.name }}", \
"arguments": {{ call.function.arguments | tojson }}}"""
# One system message, which must be first. Reasoning stays only after the last question.
_TEMPLATE = """\
{% set asked = namespace(at=0) %}
{% for m in messages %}{% if m.role == 'user' %}{% set asked.at = loop.index %}{% endif %}\
{% endfor %}
{% if tools %}
<|im_start|>system
{% for tool in tools %}
{{ tool | tojson }}
{% endfor %}
<|im_end|>
{% endif %}
{% for m in messages %}
{% if m.role not in ['user', 'assistant', 'tool'] and not (m.role == 'system' and loop.first) %}
{{ raise_exception('no ' ~ m.role ~ ' message may stand here') }}
{% endif %}
<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}
{% if m.role == 'assistant' and loop.index > asked.at %}
<think>
{{ m.reasoning_content }}
</think>

{% endif %}
{{ '<result>' if m.role == 'tool' }}{{ m.content | trim }}{% for call in m.tool_calls %}
<tool_call>
CALL
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
<think>
{% if enable_thinking is false %}

</think>

{% endif %}
{% endif %}
"""
_TEMPLATES = {
    "xml": _TEMPLATE.replace("CALL", _XML_CALL),
    "json": _TEMPLATE.replace("CALL", _JSON_CALL),
}


@functools.cache
def agent_tokenizer(form="xml"):
    tokenizer = make_tokenizer(_CORPUS, size=316)
    tokenizer.add_tokens(_TAGS[:3])
    tokenizer.add_tokens(_TAGS[3:], special_tokens=True)  # publishers mark them either way
    tokenizer.chat_template = _TEMPLATES[form]
    return tokenizer


def save_agent(folder, family="llama", form="xml", seed=0, **sizes):
    model = make_model(family, seed, max_position_embeddings=8192, **sizes)
    save_model(folder, model, tokenizer=agent_tokenizer(form))
    (folder / "generation_config.json").write_text('{"do_sample": false}')  # though it reasons
    return folder


def xml_call(name, **arguments):
    values = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


def count_tokens(text):
    return len(agent_tokenizer().encode(text))


def text_of_length(tokens, salt=0):
    """Digits are a token each."""
    text = "".join(str((salt + n * n) % 9973) for n in range(tokens))[:tokens]
    assert count_tokens(text) == tokens
    return text


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]
