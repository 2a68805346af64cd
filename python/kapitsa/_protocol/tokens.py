"""Counting, tokenizing and detokenizing, in the fields of both vLLM and llama.cpp."""

from collections.abc import Iterator
from dataclasses import replace

from kapitsa._base import checks
from kapitsa._base.errors import PromptTooLongError
from kapitsa._base.forks import without_forks
from kapitsa._engine.request import Request
from kapitsa._protocol.anthropic import Messages
from kapitsa._protocol.endpoint import Endpoint, Served
from kapitsa._protocol.fields import Fields, Json, refuse, too_long
from kapitsa._protocol.openai_chat import Chat
from kapitsa._protocol.openai_responses import Responses

COUNTED: dict[str, type[Endpoint]] = {
    "/v1/messages/count_tokens": Messages,
    "/v1/responses/input_tokens": Responses,
}
MOST_DETOKENIZED = 1 << 18


def _request(endpoint: Endpoint) -> Request:
    return replace(endpoint.request, prompt=endpoint.prompts[0], speculate=False)


def counts(served: Served, url: str, body: Fields) -> Iterator[int]:
    """Whose sum is the prompt's length. A huge prompt is counted slice by slice."""
    request = _request(COUNTED[url](served, body))
    try:
        yield len(served.runtime.preparer.encode(request).ids)
    except PromptTooLongError as error:
        yield from error.counts


def tokenize(served: Served, body: Fields) -> Json:
    field = next((key for key in ("messages", "content") if key in body), "prompt")
    try:
        ids = _chat_ids(served, body) if field == "messages" else _text_ids(served, body, field)
    except PromptTooLongError as error:
        raise too_long(error, served.runtime.context, field) from None
    return {"tokens": ids, "count": len(ids), "max_model_len": served.runtime.context}


def _chat_ids(served: Served, body: Fields) -> list[int]:
    body.ignore("add_special_tokens")  # the template writes them
    request = _request(Chat(served, body))
    try:
        return served.runtime.preparer.encode(request).ids
    except PromptTooLongError as error:
        if not error.exact:
            raise
    return served.runtime.preparer.encode(request, bounded=False).ids


def _text_ids(served: Served, body: Fields, field: str) -> list[int]:
    """llama.cpp calls the text `content`, and by default adds no start token."""
    text = checks.text(field, body.need(field, str))
    flags = [body.get(key, bool) for key in ("add_special_tokens", "add_special")]
    with_start = next((flag for flag in flags if flag is not None), field == "prompt")
    body.refuse_unless("parse_special", True)
    body.refuse_unless("with_pieces", False)
    body.finish()
    tokenizer = served.tokenizer
    with without_forks():
        return (tokenizer.encode if with_start else tokenizer.encode_reply)(
            text, served.runtime.context
        )


def detokenize(served: Served, body: Fields) -> Json:
    ids = body.need("tokens", list)
    body.finish()
    if len(ids) > (most := max(MOST_DETOKENIZED, served.runtime.context)):
        refuse("tokens", f"may have at most {most} ids")
    return dict.fromkeys(("prompt", "content"), served.runtime.detokenize(ids))
