"""OpenAI's embeddings, and reranking in the fields that Cohere, Jina and vLLM share.

Each is an iterator that does a short piece of work for each item, so that a long request takes
turns with others and can be given up. The last item is the reply, and the others are None.
"""

import base64
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np

from kapitsa._base import checks
from kapitsa._embedding.encoder import Encoder, Floats, passes, unit
from kapitsa._embedding.inputs import Tokens, TooLongError
from kapitsa._protocol.endpoint import new_id
from kapitsa._protocol.fields import ApiError, Fields, Json, checked, refuse

MOST_INPUTS = 2048

_READ_AT_ONCE = 32


def embed(encoder: Encoder, name: str, body: Fields) -> Iterator[bytes | None]:
    given = body.take("input")
    listed = _listed("input", [given] if isinstance(given, str) else given)
    if type(listed[0]) is int or (isinstance(listed[0], list) and _are_ids(listed[0])):
        refuse(
            "input",
            "holds token ids, which are usually OpenAI's and mean other words to this model: send "
            "text. In LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False",
        )
    texts = [(_text(f"input[{at}]", text),) for at, text in enumerate(listed)]
    as_base64 = body.choice("encoding_format", "float", "base64", default="float") == "base64"
    width = _count(body, "dimensions", encoder.width)
    vectors, tokens = yield from _outputs(encoder, body, "input", texts)
    if width is not None and width < encoder.width:
        vectors = unit(vectors[:, :width]) if encoder.source.normalize else vectors[:, :width]
    rows = np.ascontiguousarray(vectors, "<f4")
    worded: Any = [base64.b64encode(row.tobytes()).decode() for row in rows] if as_base64 else rows
    data = [{"object": "embedding", "index": at, "embedding": row} for at, row in enumerate(worded)]
    yield _reply({"object": "list", "data": data}, name, tokens)


def rerank(encoder: Encoder, name: str, body: Fields) -> Iterator[bytes | None]:
    query = _text("query", body.need("query", str))
    documents = [
        _text(f"documents[{at}]", item.get("text") if isinstance(item, dict) else item)
        for at, item in enumerate(_listed("documents", body.take("documents")))
    ]
    best, with_text = _count(body, "top_n", checks.INT32[-1]), body.get("return_documents", bool)
    logits, tokens = yield from _outputs(
        encoder, body, "documents", [(query, d) for d in documents]
    )
    scores = np.exp(-np.logaddexp(0, -logits[:, 0].astype(np.float64))).tolist()  # the sigmoid
    results = [
        {"index": at, "relevance_score": scores[at]}
        | ({} if with_text is False else {"document": {"text": documents[at]}})
        for at in np.argsort(-logits[:, 0], kind="stable")[:best].tolist()
    ]
    yield _reply({"id": new_id("rerank-"), "results": results}, name, tokens)


def _are_ids(items: list[object]) -> bool:
    return bool(items) and type(items[0]) is int


def _text(field: str, value: object) -> str:
    return checks.text(field, checked(field, value, str))


def _listed(field: str, value: object) -> list[Any]:
    if value is None:
        refuse(field, "is required")
    items = checked(field, value, list)
    if not items or (len(items) > MOST_INPUTS and not _are_ids(items)):
        refuse(field, f"must have from 1 to {MOST_INPUTS} texts, not {len(items)}")
    return items


def _count(body: Fields, field: str, most: int) -> int | None:
    if (count := body.get(field, int)) is not None and not 1 <= count <= most:
        refuse(field, f"must be from 1 to {most}, not {count}")
    return count


def _cut_to(body: Fields, length: int) -> int | None:
    """vLLM's field gives a length, or -1 for the model's."""
    whole = body.get("truncate", bool) or body.peek("truncate_prompt_tokens") == -1
    body.ignore_if("truncate_prompt_tokens", -1)
    return _count(body, "truncate_prompt_tokens", length) or (length if whole else None)


def _outputs(
    encoder: Encoder, body: Fields, field: str, texts: Sequence[tuple[str, ...]]
) -> Generator[None, None, tuple[Floats, int]]:
    """A row for each input, and their tokens. It first reads what is left of the body."""
    cut_to = _cut_to(body, encoder.context)
    body.ignore("user")
    body.finish()
    inputs: list[Tokens] = []
    for start in range(0, len(texts), _READ_AT_ONCE):
        if start:
            yield
        try:
            inputs += encoder.reader.read(texts[start : start + _READ_AT_ONCE], cut_to)
        except TooLongError as error:
            query = " with the query" * (len(texts[0]) > 1)
            message = (
                f"{field}[{start + error.index}] is too long{query}: {error} > {encoder.context} "
                'tokens maximum. Split it, or send "truncate": true to have its end left out'
            )
            raise ApiError(message, 400, field, "context_length_exceeded") from None
    rows = np.empty((len(inputs), encoder.width), np.float32)
    for number, chosen in enumerate(passes(inputs)):
        if number:
            yield
        rows[chosen] = encoder.run([inputs[at] for at in chosen])
    return rows, sum(tokens.shape[1] for tokens in inputs)


def _reply(fields: Json, name: str, tokens: int) -> bytes:
    import orjson  # with `json`, writing a vector takes a good part of the time for making it

    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return orjson.dumps(fields | {"model": name, "usage": usage}, option=orjson.OPT_SERIALIZE_NUMPY)
