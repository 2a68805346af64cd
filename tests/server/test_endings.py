"""Where a reply, or its reasoning, begins and ends."""

import pytest
import tokenizers
import transformers

from support.agent import turns
from support.llms import load
from support.serving import ASK, serving
from support.tiny import END, START, TEMPLATE, make_reciter, make_tokenizer, save_model

CALL = ["<tool_call>", '\n{"name": "f", "arguments": {}}\n', "</tool_call>"]
_TEMPLATE = (
    TEMPLATE.replace("assistant\n", "assistant:")
    + "{# <think> <tool_call> #}{{ tools[9] if tools }}"
)


def reciting(folder, added, pieces):
    tokenizer = make_tokenizer(size=320 - len(added))
    tokenizer.add_tokens(added)
    tokenizer.chat_template = _TEMPLATE
    model = make_reciter(tokenizer, [":", *pieces])
    return serving(load(save_model(folder, model, tokenizer=tokenizer), "context"))


def test_without_parallel_calls_the_reply_ends_at_the_first(tmp_path):
    tools = [{"type": "function", "function": {"name": "f"}}]
    with reciting(tmp_path, CALL, [*CALL, "\n", CALL[0]]) as server:
        assert len(server.chat(ASK, tools=tools, max_tokens=40).choices[0].message.tool_calls) == 10
        for ask in (server.chat, server.chat_streamed):
            reply = ask(ASK, tools=tools, max_tokens=40, parallel_tool_calls=False)
            assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == (
                "tool_calls",
                4,
            )
        single = {"type": "auto", "disable_parallel_tool_use": True}
        reply = server.message(ASK, tools=[{"name": "f", "input_schema": {}}], tool_choice=single)
        assert (reply.stop_reason, reply.usage.output_tokens) == ("tool_use", 4)


@pytest.mark.parametrize(
    ("added", "opening"),
    [(["<think>"], ["<think>"]), (["<think>"], ["\n", "<think>"]), ([], [*"<think>"])],
    ids=["at once", "after a newline", "in pieces"],
)
def test_a_thinking_budget_holds_however_the_block_opens(tmp_path, added, opening):
    with reciting(tmp_path, added, [*opening, *"aba"]) as server:
        reply = server.message(ASK, 60, thinking={"type": "enabled", "budget_tokens": 5})
    assert reply.content[0].thinking == "ababa"


def test_a_continued_message_keeps_the_space_before_its_next_word(tmp_path):
    names = [START, END, "<unk>", "▁", "▁is", "▁Paris"]
    pieces = tokenizers.Tokenizer(tokenizers.models.Unigram([(name, -1) for name in names], 2))
    pieces.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    pieces.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    pieces.add_special_tokens(names[:2])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces, eos_token=END, chat_template=TEMPLATE
    )
    model = make_reciter(tokenizer, ["is", "Paris", END])
    with serving(load(save_model(tmp_path, model, tokenizer=tokenizer))) as server:
        reply = server.message([*ASK, *turns(("assistant", "It is"))], 5)
    assert reply.content[0].text == " Paris"
