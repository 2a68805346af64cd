"""Published chat templates, from llama.cpp's tree."""

import functools
import itertools
import json

import pytest
from hypothesis import example, given
from transformers.utils.chat_template_utils import render_jinja_template

from kapitsa._chat.prompt.template import ChatTemplate
from kapitsa._chat.prompt.tokenizer import Tokenizer
from kapitsa._chat.tools import Tool, ToolCall
from kapitsa._formats.gguf.container import read_container
from kapitsa._models.gguf import read_tokenizer
from kapitsa._models.registry import gguf_family
from support.call_forms import FORMS
from support.histories import ANY_ROLES, conversation, lost_words
from support.replies import Model, model_of

WRITING_CALLS = [
    "Qwen3.5-4B",
    "Qwen3-Coder",
    "LFM3",
    "Qwen-Qwen3-0.6B",
    "Qwen-Qwen2.5-7B-Instruct",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
    "ibm-granite-granite-4.0",
    "meta-llama-Llama-3.1-8B-Instruct",
    "meta-llama-Llama-3.2-3B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "unsloth-mistral-Devstral-Small-2507",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "google-gemma-4-31B-it",
    "openai-gpt-oss-120b",
]
OTHERS = [
    "HuggingFaceTB-SmolLM3-3B",
    "ibm-granite-granite-3.3-2B-Instruct",
    "LFM2-8B-A1B",
    "LFM2.5-Instruct",
    "LFM2.5-8B-A1B",
    "google-gemma-2-2b-it",
    "microsoft-Phi-3.5-mini-instruct",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
]
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
ENDS = ("</s>", "<|im_end|>", "<|eot_id|>", "<|end_of_text|>", "<|tool_response>", "<|call|>")
KINDS = {"text": "string", "count": "integer", "more": "object"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in KINDS.items()}}
TOOL = Tool("note", "Notes it.", SCHEMA)
ARGUMENTS = {"text": 'a "b"\n\\ é', "count": 7, "more": {"list": [1.5, "c", True, None]}}


@pytest.fixture(scope="module")
def published(llama_cpp):
    @functools.cache
    def read(name):
        source = (llama_cpp / "models" / "templates" / f"{name}.jinja").read_text()
        return source, ChatTemplate(source, TOKENS)

    return read


def theirs(source, messages, **options):
    return render_jinja_template(
        [messages], [TOOL.for_template()], None, source, **TOKENS, **options
    )[0][0]


@pytest.mark.parametrize("name", WRITING_CALLS)
def test_a_call_as_the_template_writes_it_is_read_back(published, name):
    source, template = published(name)
    function = {"name": "note", "arguments": ARGUMENTS}
    call = {"id": "123456789", "type": "function", "function": function}
    messages = [*conversation("u"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    prompt = theirs(source, messages[:1], add_generation_prompt=True, enable_thinking=True)
    reply = theirs(source, messages, enable_thinking=True).removeprefix(prompt)
    reply = min((reply.partition(end)[0] for end in ENDS), key=len)
    start = "reasoning" if prompt.rstrip().endswith("<think>") else "turn"
    read = model_of("generic", False, source).read(reply, [TOOL], start)
    assert read.items == [ToolCall("note", ARGUMENTS)]

    messages.append({"role": "tool", "tool_call_id": "123456789", "content": "done"})
    expected = theirs(source, messages, add_generation_prompt=True)
    assert template.render(messages, {}, [TOOL]) == expected


@pytest.mark.parametrize("name", WRITING_CALLS + OTHERS)
@given(ANY_ROLES)
@example("su2rrautr")
def test_no_text_is_lost(published, name, roles):
    messages = conversation(roles)
    for tools in ([], [TOOL]):
        assert lost_words(messages, published(name)[1].render(messages, {}, tools)) == []


@pytest.mark.parametrize("name", WRITING_CALLS + OTHERS)
def test_any_schema_is_shown(published, name):
    inner = {"type": "object", "properties": {"innermost": {"type": "string"}}}
    odd = [
        {"anyOf": [{"$ref": "#/$defs/inner"}, {"type": "null"}], "default": None},
        {"type": "array", "items": {"$ref": "#/$defs/inner"}},
        {"enum": [1, 2], "default": 1, "description": None},
        {"type": ["string", "null"]},
        {"type": "array", "items": [inner]},
        True,
    ]
    for key, value in itertools.product(("outermost", "description"), odd):
        schema = {"properties": {key: value}, "$defs": {"inner": inner}}
        tools = [Tool("note", None, schema)]
        prompt = published(name)[1].render(conversation("u"), {}, tools)
        assert key in prompt
        assert "innermost" in prompt or "inner" not in json.dumps(value)


@pytest.mark.parametrize(
    ("name", "block"),
    [
        ("Qwen3.5-4B", "<think>\nhm\n</think>"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]hm[/THINK]"),
        ("google-gemma-4-31B-it", "<|channel>thought\nhm\n<channel|>"),
        ("openai-gpt-oss-120b", "<|channel|>analysis<|message|>hm<|end|>"),
    ],
)
def test_earlier_reasoning_goes_back_as_the_template_reads_it(published, name, block):
    question, call, result = conversation("ucr")
    messages = [question, call | {"reasoning_content": "hm"}, result]
    assert block in published(name)[1].render(messages, {}, [TOOL])


def test_gpt_oss_has_three_efforts(published):
    nearest = published("openai-gpt-oss-120b")[1].nearest_effort
    assert [nearest(level) for level in ("none", "medium", "max")] == ["low", "medium", "high"]


def test_gemma_4s_own_tokens_carry_its_reasoning_and_calls(llama_cpp, published):
    metadata = read_container(llama_cpp / "models" / "ggml-vocab-gemma-4.gguf")[0]
    family, gguf = gguf_family("gemma4")
    words = read_tokenizer(metadata, gguf, family.text)
    tokenizer = Tokenizer(words.to_str(), published("google-gemma-4-31B-it")[0], TOKENS)
    form, end = FORMS["gemma"], words.token_to_id("<|tool_response>")
    call = ("note", {"text": ARGUMENTS["text"], "count": 7})
    ids = tokenizer.spell_out((form.think.format("hm") + form.write([call])).encode())
    assert {words.token_to_id(name) for name in form.special} <= set(ids)

    for required in (False, True):
        reply = Model(tokenizer, end).read(ids, [TOOL], required=required)
        assert (reply.reasoning, reply.items) == ("hm", [ToolCall(*call)])
