"""Under a grammar for tools, when a model may end its turn without closing its reasoning."""

import pytest

from kapitsa._chat.reply.thinking import Thinking
from kapitsa._chat.reply.tool_calls import Tool
from kapitsa._protocol.tools import ToolUse
from support.agent import save_agent, turns
from support.llms import load
from support.tiny import END_TOKEN, START

SCHEMA = {"type": "object", "properties": {"code": {"type": "string", "pattern": "^[0-9]+$"}}}
TOOL = Tool("open", None, SCHEMA, True)
CALL = '<tool_call>\n{"name": "open", "arguments": {"code": "42"}}\n</tool_call>'


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    return load(save_agent(tmp_path_factory.mktemp("agent"), form="json"))._runtime


@pytest.mark.parametrize(
    ("reasoning", "choice", "may_end"),
    [
        (f"I will open it.\n{CALL}", {}, True),
        (f"I will open it.\n{CALL}\n{CALL}\n", {"required": True}, True),
        (f"{CALL}\n{CALL}", {"parallel": False}, False),
        (CALL.replace("42", "four"), {}, False),
        (CALL[:-20], {}, False),
        ("There is nothing to do.", {}, False),
    ],
)
def test_it_may_if_the_grammar_takes_the_answer_that_results(runtime, reasoning, choice, may_end):
    tokenizer, options = runtime.tokenizer, {"tools": [TOOL.for_template()]}
    start = runtime.requests.encode(turns(("user", "Open it.")), options).reasoning
    grammar = ToolUse((TOOL,), **choice).grammar(
        runtime.requests.grammars, tokenizer.reply_format.calls, None
    )
    reply = Thinking(tokenizer, start.tags, [END_TOKEN]).before(grammar, start, None)
    for token in tokenizer.spell_out(reasoning.encode()):
        reply.advance(token)
    allowed = int.from_bytes(reply.mask(), "little")
    assert allowed >> END_TOKEN & 1 == may_end
    assert allowed >> tokenizer.added_tokens()[START] & 1 == 0
