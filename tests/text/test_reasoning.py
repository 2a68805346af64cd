"""Template options pass through, and reasoning is kept apart from the answer."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kapitsa
from kapitsa._chat.reply.formats import ReplyFormat
from kapitsa._chat.reply.reasoning import ReasoningSplitter, ReasoningStart
from support.gguf_files import contents_of
from support.llms import load
from support.tiny import END, TEMPLATE, make_reciter, make_tokenizer, save_model

THINKING = TEMPLATE + (
    "{% if effort is defined %}effort {{ effort }}\n{% endif %}"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% elif enable_thinking %}<think>\n"
    "{% endif %}{{ ending }}"
)
MESSAGES = [{"role": "user", "content": "Why?"}]
SCRIPT = ["<think>", "a", "b", "</think>", " ", "c", END]


def start_after(prompt):
    return prompt and ReasoningStart.after(prompt, ReplyFormat.of(THINKING).reasoning)


def split(prompt, pieces):
    splitter = ReasoningSplitter(start_after(prompt))
    parts = [splitter.feed(piece) for piece in pieces] + [splitter.feed("", final=True)]
    return tuple("".join(side) for side in zip(*parts, strict=True))


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("x<think>\n", "so\n\nthus\n</think>\n\nyes\n", ("so\n\nthus", "yes\n")),
        ("x<think>\n", "cut off </thi", ("cut off </thi", "")),
        ("x<think>\n", "a</think>b</think>", ("a", "b</think>")),
        ("x<think>\n", "</think>\n\n    indented", ("", "    indented")),
        ("x", "\n<think>\nso\n</think>\n\nyes", ("so", "yes")),
        ("x", " write <think>a</think>", ("", " write <think>a</think>")),
        ("x", "<thin", ("", "<thin")),
        ("x<think>\n\n</think>\n\n", "yes</think>", ("", "yes</think>")),
        (None, "<think>a</think>b", ("", "<think>a</think>b")),
    ],
)
def test_a_reply_is_split_at_the_tags(prompt, text, expected):
    assert split(prompt, [text]) == split(prompt, text) == expected


@given(
    st.sampled_from(["x", "x<think>\n"]),
    st.lists(st.sampled_from(["<think>", "</think>", "<", "</", "think>", " ", "\n", "a"])),
)
def test_the_cuts_between_pieces_change_nothing(prompt, pieces):
    text = "".join(pieces)
    assert split(prompt, pieces) == split(prompt, [text]) == split(prompt, text)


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
    form = ReplyFormat.of(WRAPPING)
    for pieces in ([text], text):
        splitter = ReasoningSplitter(ReasoningStart.after("x", form.reasoning, None, form.answer))
        parts = [*map(splitter.feed, pieces), splitter.feed("", final=True)]
        assert "".join(part[1] for part in parts) == answer
    assert split("x", text)[1].count("<response>") == text.count("<response>")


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
    assert ReasoningSplitter(start_after("<think>")).feed("so far <") == ("so far", "")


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
        ({"enable_thinking": False}, "", "ab</think> c"),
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
