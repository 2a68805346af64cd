"""Whatever a grammar does to llguidance, only its own request fails."""

import itertools
import json
import os
import signal

import psutil
import pytest

from kapitsa._base.errors import SchemaError
from kapitsa._chat.grammar import matcher, strict
from support.gate import wait_until
from support.serving import ASK, CHAT, GOOD, RESPONSES, assert_refused

CHAIN = "start: R0\n" + "".join(f"R{n}: R{n + 1}\n" for n in range(4000)) + 'R4000: "a"'
LOWEST = f'start: %json {{"const": {-(2**63)}}}'
PATTERNS = {"patternProperties": {f"^{n}$": {} for n in range(20_000)}}
SLOW = f"start: %json {json.dumps(PATTERNS)}"


def custom(definition, name="c"):
    form = {"type": "grammar", "syntax": "lark", "definition": definition}
    return {"type": "custom", "name": name, "format": form}


def offering(*tools):
    return {"input": "hi", "max_output_tokens": 1, "tools": tools}


@pytest.fixture
def asked(monkeypatch):
    """The grammar and the request of each exchange with llguidance."""
    seen, ask = [], matcher.Grammar._ask

    def noted(self, seconds, request, *arguments):
        seen.append((self, request))
        return ask(self, seconds, request, *arguments)

    monkeypatch.setattr(matcher.Grammar, "_ask", noted)
    return seen


@pytest.mark.parametrize("lark", [CHAIN, LOWEST, SLOW], ids=["rules", "number", "slow"])
def test_a_grammar_that_ends_its_process_is_an_error(monkeypatch, lark):
    monkeypatch.setattr(matcher, "COMPILE_SECONDS", 0.2)
    checker = matcher.Grammar(matcher.OVER_BYTES)
    with pytest.raises(SchemaError, match="too deep, or needs more than"):
        checker.accepts(lark, "a")
    assert checker.accepts('start: "a"', "a")


def test_a_custom_tools_grammar_is_refused_by_its_field(server, monkeypatch):
    monkeypatch.setattr(matcher, "COMPILE_SECONDS", 0.2)
    response = server.ask(RESPONSES, offering(custom(LOWEST)))
    assert_refused(server, response, RESPONSES, 400, "tools[0].format.definition cannot be used")


def test_tools_beyond_the_context_are_refused_before_any_is_compiled(server, asked):
    tools = (custom(f'start: "{n}"', f"c{n}") for n in range(500))
    assert_refused(server, server.ask(RESPONSES, offering(*tools)), RESPONSES, 400, "too long")
    assert asked == []


def test_equal_grammars_are_compiled_once(server, asked):
    tools = (custom('start: "a"', f"c{n}") for n in range(5))
    assert server.ask(RESPONSES, offering(*tools)).status == 200
    assert [request for _, request in asked].count("accepts") == 1
    asked.clear()  # the grammar of their calls was compiled too
    for _ in range(2):
        assert server.ask(CHAT, GOOD | {"n": 3, "json_schema": {"const": "once"}}).status == 200
    assert [request for _, request in asked].count("compile") == 1


def test_compiling_ends_when_the_client_leaves(server, asked, monkeypatch):
    monkeypatch.setattr(matcher, "COMPILE_SECONDS", 600)
    monkeypatch.setattr(strict, "_check_entries", lambda _: None)
    connection = server.send(CHAT, GOOD | {"json_schema": PATTERNS})
    wait_until(lambda: asked and asked[0][0]._process)
    connection.close()

    def has_ended():
        try:
            os.kill(asked[0][0]._process, 0)
        except ProcessLookupError:
            return True

    wait_until(has_ended)


def test_a_process_that_ends_while_masking_fails_only_the_reply_that_asked(cold):
    grammar = cold._runtime.preparer.grammars.json({"enum": ["north"]}, False)
    first, second = grammar.matcher(), grammar.matcher()
    second.advance(*cold.tokenize('"'))
    expected = second.mask()
    os.kill(grammar._process, signal.SIGSEGV)
    with pytest.raises(SchemaError, match="cannot be followed"):
        first.mask()
    assert second.mask() == expected


@pytest.fixture
def launched():
    """A launcher that is idle, its process, and that one's spare fork."""
    before, launcher = psutil.Process().children(), matcher.Launcher()
    launcher.start()
    [parent] = set(psutil.Process().children()) - set(before)
    wait_until(parent.children)
    yield launcher, parent, *parent.children()
    launcher.close()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("victim", ["parent", "spare"])
def test_grammars_go_on_after_an_idle_process_was_killed(launched, victim):
    launcher, parent, spare = launched
    (parent if victim == "parent" else spare).kill()
    wait_until(lambda: is_gone(parent))
    for _ in range(3):
        assert matcher.Grammar(launcher).accepts('start: "a"', "a")
    assert not parent.is_running()  # not even as a zombie
    wait_until(lambda: is_gone(spare))


def test_closing_ends_the_spare_though_a_fork_of_the_host_holds_the_socket(launched):
    launcher, _, spare = launched
    with launcher._control.dup():
        launcher.close()
        wait_until(lambda: is_gone(spare))


def test_a_process_that_ends_over_a_guess_fails_no_reply(cold):
    grammar = cold._runtime.preparer.grammars.json({"enum": ["south"]}, False)
    reply = grammar.matcher()
    expected = grammar.matcher().mask()
    os.kill(grammar._process, signal.SIGSEGV)
    assert reply.look_ahead([cold.tokenize('"')]) == []
    assert reply.mask() == expected


@pytest.mark.parametrize("guessed", [True, False], ids=["a guess", "another reply"])
def test_a_lexer_that_ran_into_its_limit_serves_no_other_mask(guessed):
    costly = {"type": "string", "pattern": "e.{8}$", "maxLength": 200}
    schema = {"type": "array", "items": {"anyOf": [costly, {"type": "null"}]}}
    words = [
        bytes(word) for word in itertools.product(b"ea", repeat=14)
    ]  # each leads to new states
    spellings = [*(bytes([byte]) for byte in range(256)), b"", *words]
    grammar = matcher.Grammar(matcher.Launcher(lambda: (spellings, [256])))
    grammar.compile(f"start: %json {json.dumps(schema)}")
    (bracket, quote), tokens = b'["', b"[null,"

    def masks(reply):
        return [(reply.advance(token), reply.mask())[1] for token in tokens]

    expected, reply, other = masks(grammar.matcher()), grammar.matcher(), grammar.matcher()
    if guessed:
        reply.expect([[bracket], [quote], [quote]])
        assert not reply._may_guess
    else:
        other.advance(bracket)
        other.advance(quote)
        with pytest.raises(SchemaError, match="lexer error"):
            other.mask()
    assert masks(reply) == expected


@pytest.mark.parametrize("wrap", ["{}", "```json\n{}\n```"], ids=["bare", "fenced"])
@pytest.mark.parametrize(("code", "delivered"), [("AB", True), ("ab", False)])
def test_a_call_that_no_grammar_held_must_fit_a_strict_schema(server, wrap, code, delivered):
    properties = {"code": {"type": "string", "pattern": "^[A-Z]+$"}, "n": {"type": "integer"}}
    function = {"name": "f", "strict": True, "parameters": {"properties": properties}}
    said = wrap.format(json.dumps({"name": "f", "arguments": {"n": 1, "code": code}}))
    with server.saying(said):
        tools = [{"type": "function", "function": function}]
        message = server.chat(ASK, tools=tools, reasoning_effort="none").choices[0].message
    assert (bool(message.tool_calls), message.content) == (delivered, None if delivered else said)
