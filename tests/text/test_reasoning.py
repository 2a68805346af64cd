"""Template options pass through, and reasoning is kept apart from the answer."""

import pytest

import kapitsa
from support.call_forms import FORMS
from support.gguf_files import contents_of
from support.llms import load
from support.replies import SPELLED, model_of
from support.tiny import END, TEMPLATE, make_reciter, make_tokenizer, save_model

THINKING = TEMPLATE + (
    "{% if effort is defined %}effort {{ effort }}\n{% endif %}"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% elif enable_thinking %}<think>\n"
    "{% endif %}{{ ending }}"
)
MESSAGES = [{"role": "user", "content": "Why?"}]
SCRIPT = ["<think>", "a", "b", "</think>", " ", "c", END]


def split(start, text, tokens=False, template=THINKING, name="smollm3"):
    reply = model_of(name, tokens, template).read(text, start=start)
    return reply.reasoning, "".join(reply.items)


@pytest.mark.parametrize(
    ("start", "text", "expected"),
    [
        ("reasoning", "so\n\nthus\n</think>\n\nyes\n", ("so\n\nthus", "yes\n")),
        ("reasoning", "cut off </thi", ("cut off </thi", "")),
        ("reasoning", "a</think>b</think>", ("a", "b</think>")),
        ("reasoning", "</think>\n\n    indented", ("", "    indented")),
        ("turn", "\n<think>\nso\n</think>\n\nyes", ("so", "yes")),
        ("turn", " write <think>a</think>", ("", " write <think>a</think>")),
        ("turn", "<thin", ("", "<thin")),
        ("no reasoning", "yes</think>", ("", "yes</think>")),
        ("text", "<think>a</think>b", ("", "<think>a</think>b")),
    ],
)
def test_a_reply_is_split_at_the_tags(start, text, expected):
    assert split(start, text) == expected


def test_a_control_token_is_never_content_and_its_name_is_never_a_control():
    text = f"<think>a</{SPELLED}think>b</think>c</think> <{SPELLED}think>d"
    assert split("turn", text, tokens=True) == ("a</think>b", "c <think>d")


@pytest.mark.parametrize("tokens", [False, True])
def test_a_model_may_reason_in_tags_that_its_template_does_not_name(tokens):
    assert split("turn", "<think>a</think>b", tokens, TEMPLATE) == ("a", "b")


def test_what_a_token_holds_beyond_a_spelled_closing_tag_is_held_to_the_schema():
    model = model_of("smollm3", False)
    parser, _ = model.start(start="reasoning", schema={"const": 7})
    tokens = [*model.tokens("a</think"), *model.tokens("7")]
    parser._token_bytes = lambda token: b">`" if token < 0 else model.tokenizer.spellings[token]
    events = [e for token in [*tokens[:-1], -1, tokens[-1]] for e in parser.feed(token)]
    assert events[1:] == ["7"]


def test_gemma_4_may_write_several_blocks():
    text = "".join(FORMS["gemma"].think.format(n) + said for n, said in ("1a", "2b"))
    assert split("turn", text, True, None, "gemma") == ("1\n\n2", "ab")


WRAPPING = TEMPLATE + "{{ 'Use <think></think> and <response></response>.' if thinking }}"


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<think>a</think><response>b < c</response>", "b < c"),
        ("<think>a</think>\n <response>\n  b\n</response>\n", "  b"),
        ("<think>a</think><response>b</response> c</response>", "b</response> c"),
        ("<think>a</think><response>b </resp", "b </resp"),
        ("<think>a</think> b <response>c</response>", " b <response>c</response>"),
        ("<think>a</think><resp", "<resp"),
        ("<response>b</response>", "<response>b</response>"),
    ],
)
def test_tags_that_the_template_asks_for_around_an_answer_are_taken_off(text, answer):
    assert split("turn", text, template=WRAPPING)[1] == answer
    assert split("turn", text)[1].count("<response>") == text.count("<response>")


def test_a_switch_named_thinking_is_enable_thinking_too(tmp_path):
    tokenizer = make_tokenizer(size=316)
    tokenizer.add_tokens(["<think>", "</think>", "<response>", "</response>"])
    tokenizer.chat_template = WRAPPING
    script = ["<think>", "a", "</think>", "<response>", "b", "</response>", END]
    model = make_reciter(tokenizer, script, [".", "<think>"])
    llm = load(save_model(tmp_path, model, tokenizer=tokenizer))
    reply = llm.generate(MESSAGES, enable_thinking=True)
    assert (reply.reasoning, reply.text) == ("a", "b")
    assert llm.tokenize(MESSAGES, enable_thinking=True) == llm.tokenize(MESSAGES, thinking=True)
    assert llm.tokenize(MESSAGES, enable_thinking=False) == llm.tokenize(MESSAGES)


def test_reasoning_streams_before_its_block_is_closed():
    parser, _ = (model := model_of("smollm3", False)).start(start="reasoning")
    assert "".join(e.text for t in model.tokens("so far <") for e in parser.feed(t)) == "so far"


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = make_tokenizer(size=318)
    tokenizer.add_tokens(["<think>"])
    tokenizer.add_tokens(["</think>"], special_tokens=True)  # publishers mark them either way
    tokenizer.chat_template = THINKING
    return tokenizer


@pytest.fixture(scope="module", params=["folder", "gguf"])
def llm(request, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    model = make_reciter(tokenizer, SCRIPT, ["\n", "a"], [":", "<think>"])
    if request.param == "gguf":
        return load(contents_of(model, tokenizer=tokenizer).write(folder / "model.gguf"))
    return load(save_model(folder, model, tokenizer=tokenizer))


@pytest.mark.parametrize(
    "options", [{}, {"enable_thinking": True}, {"enable_thinking": False, "effort": "low"}]
)
def test_options_reach_the_template_as_in_transformers(llm, tokenizer, options):
    expected = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, **options)
    assert llm.tokenize(MESSAGES, **options) == expected["input_ids"]
    assert llm.tokenize(MESSAGES, template_options=options) == expected["input_ids"]


@pytest.mark.parametrize(
    ("options", "reasoning", "text"),
    [
        ({"enable_thinking": True}, "ab", " c"),
        ({"enable_thinking": True, "max_tokens": 2}, "ab", ""),
        ({"ending": ":"}, "ab", " c"),  # the model opens the block itself
        ({"enable_thinking": False}, "", "ab c"),
    ],
)
def test_replies_and_streams_keep_reasoning_apart(llm, options, reasoning, text):
    reply, chunks = llm.generate(MESSAGES, **options), list(llm.stream(MESSAGES, **options))
    assert (reply.reasoning, reply.text) == (reasoning, text)
    assert "".join(chunk.reasoning for chunk in chunks) == reasoning
    assert "".join(chunk.text for chunk in chunks) == text


def test_greedy_reasoning_gets_one_notice_unless_it_was_chosen(tokenizer, tmp_path, caplog):
    folder = save_model(tmp_path, make_reciter(tokenizer, SCRIPT), tokenizer=tokenizer)
    llm = load(folder)
    llm.generate(MESSAGES, enable_thinking=False, max_tokens=1)
    llm.generate(MESSAGES, enable_thinking=True, max_tokens=1, temperature=0)
    assert "greedily" not in caplog.text
    for _ in range(2):
        llm.generate(MESSAGES, enable_thinking=True, max_tokens=1)
    assert caplog.text.count("reasons greedily") == 1
    (folder / "generation_config.json").write_text('{"do_sample": true}')
    load(folder).generate(MESSAGES, enable_thinking=True, max_tokens=1)
    assert caplog.text.count("reasons greedily") == 1


def test_a_raw_prompt_is_continued_as_it_is(llm):
    reply = llm.generate("x:")
    assert (reply.reasoning, reply.text) == ("", "<think>ab</think> c")


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        (MESSAGES, {"efort": 1}, "unknown option efort"),
        (MESSAGES, {"template_options": {"efort": 1}}, "no option efort"),
        (MESSAGES, {"template_options": {"messages": []}}, "no option messages"),
        (MESSAGES, {"template_options": ["effort"]}, "template_options"),
        (MESSAGES, {"enable_thinking": "no"}, "enable_thinking"),
        ("raw", {"enable_thinking": True}, "only messages"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(llm, prompt, options, cause):
    with pytest.raises(kapitsa.KapitsaError, match=cause):
        llm.generate(prompt, **options)


def test_a_model_that_never_thinks_can_only_be_told_not_to(tiny):
    llm = load(tiny)
    assert llm.tokenize(MESSAGES, enable_thinking=False) == llm.tokenize(MESSAGES)
    with pytest.raises(kapitsa.KapitsaError, match="no option enable_thinking"):
        llm.tokenize(MESSAGES, enable_thinking=True)
