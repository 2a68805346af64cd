"""From text and messages to the ids that transformers would give."""

import pytest
import tokenizers
import transformers

from kapitsa import KapitsaError
from support.checkpoints import edit_json
from support.llms import load
from support.tiny import SMOL, START, make_tokenizer

HELLO = [{"role": "user", "content": "hello"}]
CONVERSATIONS = [
    HELLO,
    [{"role": "user", "content": ""}],
    [
        {"role": "system", "content": "Be brief. {{ 1 + 1 }}"},
        {"role": "user", "content": "  naïve <b>日本語</b> 🌲\r\n"},
        {"role": "assistant", "content": "<|im_end|>"},
        {"role": "user", "content": "and?"},
    ],
]
FEATURES = """\
{{ eos_token }}{{ sep_token }}{{ bos_token is defined }}{{ tools is none }}
{% set seen = namespace(count=0) %}
{% for message in messages %}
    {% if message.role == 'assistant' %}{{ message.content }}{% continue %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% generation %}{{ message | tojson(indent=1) }}{% endgeneration %}
    {{- message.content | trim }}
{% endfor %}
{{ seen.count }}{{ strftime_now('%%') }}{% if add_generation_prompt %}go{% endif %}
"""


def assert_same_ids(model):
    llm, theirs = load(model), transformers.AutoTokenizer.from_pretrained(model)
    for messages in CONVERSATIONS:
        encoded = theirs.apply_chat_template(messages, add_generation_prompt=True)
        assert llm.tokenize(messages, parse_special=True) == encoded["input_ids"]
        if "<|im_end|>" not in str(messages):
            assert llm.tokenize(messages) == encoded["input_ids"]
    for message in CONVERSATIONS[-1]:
        assert llm.tokenize(message["content"]) == theirs.encode(message["content"])


def test_smollm2_prompts_match():
    assert_same_ids(SMOL)


def test_what_templates_use_works_as_in_transformers(folder):
    (folder / "chat_template.jinja").write_text(FEATURES)
    edit_json(folder / "tokenizer_config.json", sep_token=START)
    assert_same_ids(folder)


def test_a_start_token_is_added_to_text_but_not_to_a_conversation(folder):
    tokenizer = make_tokenizer().backend_tokenizer
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{START} $A", special_tokens=[(START, 0)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    assert load(folder).tokenize("a")[0] == 0
    assert_same_ids(folder)


def test_truncation_and_padding_left_from_training_are_off(folder):
    tokenizer = make_tokenizer().backend_tokenizer
    ids = tokenizer.encode("a long enough prompt").ids
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=64)
    tokenizer.save(str(folder / "tokenizer.json"))
    assert load(folder).tokenize("a long enough prompt") == ids


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tokenizer_config.json", "x"),
        ("tokenizer_config.json", {"tool_use": "y", "default": "x"}),
        (
            "tokenizer_config.json",
            [{"name": "tool_use", "template": "y"}, {"name": "default", "template": "x"}],
        ),
        ("chat_template.json", "x"),
    ],
)
def test_a_template_is_found_in_json_unless_it_has_its_own_file(folder, name, value):
    edit_json(folder / name, chat_template=value)
    (folder / "chat_template.jinja").write_text("a\nb\n", "utf-8-sig", newline="\r\n")
    llm = load(folder)
    assert llm.tokenize(HELLO) == llm.tokenize("a\nb")
    (folder / "chat_template.jinja").unlink()
    assert load(folder).tokenize(HELLO) == llm.tokenize("x")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("chat_template.jinja", "no chat template"), ("tokenizer.json", "without a tokenizer.json")],
)
def test_a_missing_part_fails_only_the_prompts_that_need_it(folder, name, cause):
    (folder / name).unlink()
    llm = load(folder)
    assert len(llm.generate([5], max_tokens=2, ignore_eos=True).tokens) == 2
    with pytest.raises(KapitsaError, match=cause):
        llm.tokenize(HELLO)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ range(10 ** 9) | list }}", "Range too big"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ raise_exception('roles must\\nalternate') }}", "roles must alternate"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_cannot_leave_its_sandbox_or_crash(folder, source, cause):
    (folder / "chat_template.jinja").write_text(source)
    llm = load(folder)
    with pytest.raises(KapitsaError, match=f"chat template failed: .*{cause}"):
        llm.tokenize(HELLO)


def test_content_may_come_in_text_parts(tiny):
    parts = [{"type": "text", "text": "hel"}, {"type": "text", "text": "lo"}]
    llm = load(tiny)
    assert llm.tokenize([{"role": "user", "content": parts}]) == llm.tokenize(HELLO)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("hello", "must be a dict"),
        ({"content": "a"}, "role"),
        ({"role": 1, "content": "a"}, "role"),
        ({"role": "user"}, "content"),
        ({"role": "user", "content": 3}, "content"),
        ({"role": "user", "content": "\ud800"}, "not valid Unicode"),
        ({"role": "user", "content": [{"type": "image"}]}, "of type 'text'"),
        ({"role": "user", "content": [{"type": "text"}]}, "must be a string"),
    ],
)
def test_a_bad_message_is_named(tiny, message, cause):
    with pytest.raises(KapitsaError, match=cause) as caught:
        load(tiny).tokenize([*HELLO, message])
    assert "messages[1]" in str(caught.value)
