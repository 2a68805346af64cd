"""What other servers' clients send, and what any client can be left holding in its history."""

import json

import pytest

from support.agent import turns, xml_call
from support.llms import load
from support.serving import ASK, CHAT, GOOD, MESSAGES, RESPONSES, TEXT, assert_refused, serving

PICTURE = "iVBORw0KGgo"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PICTURE}}
IMAGE_URL = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PICTURE}"}}
INPUT_IMAGE = {"type": "input_image", "image_url": f"data:image/png;base64,{PICTURE}"}
NO_IMAGE = "[An image was left out here"
TOOL = {"name": "f", "input_schema": {}}
CUT = '{"text": "mi'
BODIES = {CHAT: GOOD, MESSAGES: GOOD, TEXT: {"prompt": "a", "max_tokens": 1}}
BODIES[RESPONSES] = {"input": "a", "max_output_tokens": 1}


# With the values that their clients send by default.
OTHERS_FIELDS = {
    "llama.cpp": {
        **{"n_predict": -1, "n_keep": 0, "n_probs": 0, "min_keep": 0, "id_slot": -1, "seed": -1},
        **{"repeat_penalty": 1.1, "repeat_last_n": 64, "penalize_nl": False, "typical_p": 1},
        **{"tfs_z": 1, "mirostat": 0, "mirostat_tau": 5, "mirostat_eta": 0.1, "top_n_sigma": -1},
        **{"dynatemp_range": 0, "dynatemp_exponent": 1, "xtc_probability": 0, "xtc_threshold": 0.1},
        **{"dry_multiplier": 0, "dry_sequence_breakers": ["\n"], "samplers": "edkypmxt"},
        **{"cache_prompt": True, "timings_per_token": True, "reasoning_format": "auto"},
        **{"grammar": "", "logit_bias": [], "lora": [], "image_data": [], "max_tokens": -1},
    },
    "Ollama": {
        **{"num_ctx": 4096, "num_batch": 256, "num_gpu": -1, "num_thread": 8, "num_keep": 4},
        **{"num_predict": -2, "keep_alive": "5m", "format": "", "think": False, "raw": False},
        **{"use_mmap": True, "options": {"top_k": 40, "stop": [], "seed": 0}},
    },
    "vLLM": {
        **{"best_of": 1, "use_beam_search": False, "length_penalty": 1, "early_stopping": False},
        **{"top_k": -1, "skip_special_tokens": True, "spaces_between_special_tokens": True},
        **{"include_stop_str_in_output": False, "stop_token_ids": [], "min_tokens": 0},
        **{"guided_decoding_backend": "auto", "priority": 0, "bad_words": []},
    },
    "KoboldCpp and others": {
        **{"rep_pen": 1.07, "rep_pen_range": 320, "max_context_length": 4096, "top_a": 0},
        **{"sampler_order": [6, 0, 1], "custom_token_bans": "", "ban_eos_token": False},
        **{"max_new_tokens": 8, "do_sample": True, "truncation_length": 4096, "ttl": 300},
    },
}


def notes(caplog):
    return [line for line in caplog.messages if ", and is " in line]


def text(words):
    return {"type": "text", "text": words}


def chat(arguments="{}", result="ok", *more):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    later = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}]
    return CHAT, {"messages": [*ASK, *later, *more]}


def messages(result="ok", *more, used=None):
    use = {"type": "tool_use", "id": "1", "name": "f", "input": used}
    blocks = [{"type": "tool_result", "tool_use_id": "1", "content": result}, *more]
    return MESSAGES, {"messages": [*ASK, *turns(("assistant", [use]), ("user", blocks))]}


def responses(arguments="{}", result="ok", *more):
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": arguments}
    output = {"type": "function_call_output", "call_id": "1", "output": result}
    return RESPONSES, {"input": [*ASK, call, output, *more]}


PLAIN = {"type": "text", "media_type": "text/plain", "data": "minutes"}
FOUND = {"type": "search_result", "source": "wiki", "title": "Oka", "content": [text("a river")]}
HISTORIES = {
    "cut arguments": (chat(CUT), [CUT]),
    "cut arguments in an item": (responses(CUT), [CUT]),
    "cut input": (messages(used=CUT), [CUT]),
    "arguments in a list": (chat("[1, 77]"), ["[1, 77]"]),
    "arguments that nest without end": (chat("[" * 2000), ["[" * 2000]),
    "half an emoji": (chat("{}", "tree \ud83c"), ["tree \ufffd"]),
    "half an emoji in arguments": (chat(r'{"text": "tree \ud83c"}'), ["tree \ufffd"]),
    "an image in a result": (messages([text("seen"), IMAGE]), ["seen", NO_IMAGE]),
    "an image in a tool message": (chat("{}", [IMAGE_URL]), [NO_IMAGE]),
    "an image in an output": (responses("{}", [INPUT_IMAGE]), [NO_IMAGE]),
    "an image in a question that got no answer": (
        (CHAT, {"messages": turns(("user", [text("See"), IMAGE_URL]), ("user", "Never mind."))}),
        [NO_IMAGE, "Never mind."],
    ),
    "an image before a question that got no answer": (
        (CHAT, {"messages": turns(("user", [IMAGE_URL]), ("user", "See"), ("user", "Forget it."))}),
        [NO_IMAGE, "Forget it."],
    ),
    "an image in an earlier question": (
        (MESSAGES, {"messages": turns(("user", [IMAGE]), ("assistant", "No."), ("user", "Why?"))}),
        [NO_IMAGE, "Why?"],
    ),
    "a screenshot from a hosted tool": (
        responses("{}", "ok", {"type": "computer_call_output", "output": INPUT_IMAGE}),
        [NO_IMAGE],
    ),
    "references to stored items": (
        responses("{}", "ok", {"type": "item_reference", "id": "rs_1"}, {"id": "msg_1"}, *ASK),
        ["assistant\n[An earlier message or call was left out"],
    ),
    "a PDF": (messages([IMAGE | {"type": "document"}]), ["[A file was left out"]),
    "a document": (messages([{"type": "document", "source": PLAIN}]), ["minutes"]),
    "a search result": (messages("ok", FOUND), ["wiki", "Oka", "a river"]),
    "an unknown block": (messages("ok", {"type": "new", "note": {"a": "kept"}}), ["kept"]),
    "an unknown item": (
        responses("{}", "ok", {"type": "web_search_call", "action": {"query": "rivers"}}),
        ["rivers"],
    ),
    "a result that is a value": (chat("{}", {"sum": [7]}), ['{"sum": [7]}']),
    "no result": (chat("{}", None), ["<result><|im_end|>"]),
}


@pytest.fixture(scope="module")
def strict(agent):
    with serving(load(agent()), strict=True) as running:
        yield running


@pytest.mark.parametrize("name", HISTORIES)
def test_a_history_is_accepted_and_loses_no_text(server, strict, name):
    (path, body), kept = HISTORIES[name]
    response = server.ask(path, BODIES[path] | body)
    assert response.status == 200, response.json
    assert [words for words in kept if words not in server.prompt] == []
    assert PICTURE not in server.prompt
    if "emoji in arguments" not in name:
        assert strict.ask(path, BODIES[path] | body).status == 400


def test_other_shapes_of_calls_and_refusals_reach_the_template(server):
    old = {"role": "assistant", "function_call": {"name": "f", "arguments": '"{\\"n\\": 1}"'}}
    refusals = [
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "I cannot."}]},
        {"role": "assistant", "content": None, "refusal": "I will not."},
    ]
    history = [*ASK, old, *turns(("function", "2")), refusals[0], *ASK, refusals[1], *ASK]
    assert server.ask(CHAT, GOOD | {"messages": history}).status == 200
    for words in (xml_call("f", n=1), "<result>2", "I cannot.", "I will not."):
        assert words in server.prompt


def test_tools_that_a_history_adds_or_removes_are_offered_accordingly(server):
    late = {"type": "tool_definition", "definition": {"name": "late", "input_schema": {}}}
    changes = [
        {"type": "tool_addition"},
        {"type": "tool_addition", "tool": late},
        {"type": "tool_addition", "tool": late},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "early"}},
    ]
    tools = [{"name": "early", "input_schema": {}}]
    body = {"messages": [*ASK, *turns(("system", changes))], "tools": tools}
    assert server.ask(MESSAGES, GOOD | body).status == 200
    assert (server.prompt.count('"late"'), server.prompt.count('"early"')) == (1, 0)


@pytest.mark.parametrize("path", BODIES)
def test_an_unknown_field_is_named_once_in_the_log(server, strict, caplog, path):
    name = "num_ctx" + path.replace("/", "_")
    body = BODIES[path] | {name: "private", "grammar": "", "bad_words": []}
    assert [server.ask(path, body).status for _ in range(2)] == [200, 200]
    assert notes(caplog) == [f"kapitsa: {name} is not supported, and is ignored"]
    assert_refused(strict, strict.ask(path, body), path, 400, name)


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("name", OTHERS_FIELDS)
def test_the_fields_of_another_servers_clients_leave_the_reply_whole(server, path, name):
    body = {k: v for k, v in BODIES[path].items() if not k.startswith("max_")}
    with server.saying("12345"):
        response = server.ask(path, body | {"enable_thinking": False} | OTHERS_FIELDS[name])
    assert (response.status, '"12345"' in json.dumps(response.json)) == (200, True), response.json


def test_a_fields_name_cannot_forge_a_line_of_the_log(server, caplog):
    assert server.ask(CHAT, GOOD | {"a\nkapitsa: \x1b[2J": 1}).status == 200
    assert notes(caplog) == [r"kapitsa: a\nkapitsa: \x1b[2J is not supported, and is ignored"]


def test_a_template_option_of_another_model_is_ignored(server, strict, caplog):
    body = GOOD | {"chat_template_kwargs": {"enable_thinking": False, "preserve_thinking": True}}
    assert server.ask(CHAT, body).status == 200
    assert server.prompt.endswith("</think>\n\n")
    assert "preserve_thinking" in caplog.text
    assert_refused(strict, strict.ask(CHAT, body), CHAT, 400, "preserve_thinking")


@pytest.mark.parametrize(
    ("path", "kind"),
    [(CHAT, "web_search_preview"), (RESPONSES, "web_search"), (MESSAGES, "web_search_20250305")],
)
def test_a_hosted_tool_is_left_out_with_a_log_line(server, strict, caplog, path, kind):
    body = BODIES[path] | {"tools": [{"type": kind, "name": "search"}, {"name": "own"}]}
    assert server.ask(path, body).status == 200
    assert ("own" in server.prompt, "search" in server.prompt) == (True, False)
    assert [kind in line and "left out" in line for line in notes(caplog)] == [True]
    assert_refused(strict, strict.ask(path, body), path, 400, "tools[0].type")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 0.2}, {"repetition_penalty": 0.2}),
        ({"max_tokens": None, "n_predict": 3}, {"max_tokens": 3}),
        ({"max_tokens": None, "options": {"num_predict": 3, "num_ctx": 9}}, {"max_tokens": 3}),
        ({"temperature": 1, "random_seed": 4}, {"temperature": 1, "seed": 4}),
        ({"logit_bias": [[44, 100], [45, False]]}, {"logit_bias": {44: 100}}),
        ({"think": False}, {"enable_thinking": False}),
        ({"reasoning": {"enabled": False}}, {"enable_thinking": False}),
        ({"think": False, "guided_json": {"const": 7}}, {"json_schema": {"const": 7}}),
        ({"think": False, "json_schema": '{"const": 7}'}, {"json_schema": {"const": 7}}),
        ({"logprobs": 3, "repeat_penalty": 0, "think": False}, {"enable_thinking": False}),
        ({"think": False, "format": "json"}, {"json_schema": {"type": "object"}}),
    ],
    ids=str,
)
def test_another_servers_spelling_has_its_effect(server, cold, theirs, ours):
    ours = ours | ({"enable_thinking": False} if "json_schema" in ours else {})
    body = {"messages": ASK, "max_tokens": 12, "logprobs": True} | theirs
    (choice,) = server.ask(CHAT, body).json["choices"]
    tokens = [entry["id"] for entry in choice["logprobs"]["content"]]
    assert tokens == cold.generate(ASK, **{"max_tokens": 12} | ours).tokens
    assert tokens != cold.generate(ASK, max_tokens=12).tokens


@pytest.mark.parametrize("limit", [-1, 2**53 - 1])
def test_no_limit_lifts_the_default_one(server, strict, limit):
    body = {"prompt": "a", "max_tokens": limit}
    with server.saying("12345" * 8):
        assert server.ask(TEXT, body).json["choices"][0]["text"] == "12345" * 8
    assert_refused(strict, strict.ask(TEXT, body), TEXT, 400, "max_tokens")


@pytest.mark.parametrize("schema", [[], True])
def test_a_schema_that_is_no_object_refuses_only_a_strict_tool(server, strict, schema):
    loose, held = (
        {"tools": [{"name": "f", "parameters": schema, "strict": s}]} for s in (False, True)
    )
    assert server.ask(CHAT, GOOD | loose | {"tool_choice": "required"}).status == 200
    assert_refused(server, server.ask(CHAT, GOOD | held), CHAT, 400, "tools[0].parameters")
    assert_refused(strict, strict.ask(CHAT, GOOD | loose), CHAT, 400, "tools[0].parameters")


def test_a_budget_alone_turns_thinking_on(server):
    assert server.ask(MESSAGES, GOOD | {"thinking": {"budget_tokens": 5}}).status == 200
    assert server.prompt.endswith("<think>\n")


def test_a_system_field_in_chat_is_not_lost(server):
    assert server.ask(CHAT, GOOD | {"system": "Be brief."}).status == 200
    assert server.prompt.startswith("<|im_start|>system\nBe brief.")


def test_a_json_schema_without_a_schema_is_any_object(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "anything"}}
    bias = {server.llm.tokenize("}")[0]: 100}
    reply = server.chat(ASK, response_format=wanted, reasoning_effort="none", logit_bias=bias)
    assert json.loads(reply.choices[0].message.content) == {}


@pytest.mark.parametrize("earlier", [[], turns(("user", "a"), ("assistant", "b"))])
@pytest.mark.parametrize("tools", [[], [TOOL]])
@pytest.mark.parametrize(
    ("path", "key", "image"),
    [
        (CHAT, "messages", IMAGE_URL),
        (MESSAGES, "messages", IMAGE),
        (RESPONSES, "input", INPUT_IMAGE),
    ],
)
def test_a_picture_in_the_newest_question_is_refused(server, path, key, image, tools, earlier):
    asked = [*earlier, *turns(("user", [text("What is this?"), image]), ("system", "Be brief."))]
    response = server.ask(path, BODIES[path] | {key: asked, "tools": tools})
    assert_refused(server, response, path, 400, f"{key}[{len(earlier)}].content[1].type must be")


ANSWERED = turns(("user", "a"), ("assistant", "b"))


@pytest.mark.parametrize(
    ("messages", "field"),
    [
        (turns(("system", [IMAGE_URL]), ("user", "What?")), "[0].content[0].type"),
        ([*ANSWERED, {"role": "user", "content": "What?", "images": [PICTURE]}], "[2].images"),
        ([*ANSWERED, *turns(("user", [{"image_url": PICTURE}]))], "[2].content[0].type"),
    ],
)
def test_a_picture_beside_the_newest_question_is_refused(server, messages, field):
    response = server.ask(CHAT, GOOD | {"messages": messages})
    assert_refused(server, response, CHAT, 400, f"messages{field} must be")


@pytest.mark.parametrize(
    ("path", "key", "picture"),
    [
        (CHAT, "messages", {"content": [IMAGE_URL]}),
        (CHAT, "messages", {"content": "", "images": [PICTURE]}),
        (MESSAGES, "messages", {"content": [IMAGE]}),
        (RESPONSES, "input", {"content": [INPUT_IMAGE]}),
    ],
)
def test_pictures_alone_belong_to_the_question_after_them(server, path, key, picture):
    asked = [*ANSWERED, *[{"role": "user", **picture}] * 2, *ASK]
    assert_refused(server, server.ask(path, BODIES[path] | {key: asked}), path, 400, f"{key}[2].")


def test_a_picture_that_is_an_item_after_the_question_is_refused(server):
    response = server.ask(RESPONSES, BODIES[RESPONSES] | {"input": [*ANSWERED, *ASK, INPUT_IMAGE]})
    assert_refused(server, response, RESPONSES, 400, "input[3].type must be")


def test_images_beside_an_earlier_question_leave_a_note(server):
    messages = [ANSWERED[0] | {"images": [PICTURE]}, ANSWERED[1], *ASK]
    assert server.ask(CHAT, GOOD | {"messages": messages}).status == 200
    assert NO_IMAGE in server.prompt


def test_a_thinking_part_is_earlier_reasoning(server):
    thought = {"type": "thinking", "thinking": [text("A plan.")], "closed": True}
    for turn in ({"content": [thought, text("So.")]}, {"content": "So.", "reasoning": "A plan."}):
        server.ask(CHAT, GOOD | {"messages": [*ASK, {"role": "assistant", **turn}]})
        assert "<think>\nA plan.\n</think>\n\nSo." in server.prompt
