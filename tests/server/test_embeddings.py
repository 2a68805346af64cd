"""Embeddings and reranking, against transformers and through real clients."""

import json
import shutil
from functools import partial

import numpy as np
import openai
import pytest
from langchain_openai import OpenAIEmbeddings
from scipy.special import expit

from kapitsa import KapitsaError
from kapitsa._embedding.inputs import CHARACTERS_PER_TOKEN
from kapitsa._loading.remote import without_downloads
from kapitsa._protocol.embeddings import MOST_INPUTS
from support.encoders import LENGTH, encoder, export, reference, write_modules
from support.llms import load
from support.mock_hub import REPO, MockHub
from support.serving import ASK, CHAT, EMBED, RERANK, assert_refused, serving_models, started

# Both sides compute in float32, in another order. Its epsilon is 1e-7, and sums have 1,536 terms.
close = partial(np.testing.assert_allclose, atol=2e-5, rtol=0)
TEXTS = ["a tree", "", "Naïve café 🌲", "one pass checks it all", "b [SEP] c"]
LONG = "the quick brown fox jumps over the lazy dog"


def unit(vector):
    return vector / np.linalg.norm(vector)


@pytest.fixture(scope="module")
def server(agent, tiny_encoder):
    loaders = {"chat": lambda: load(agent())._runtime}
    loaders |= {task: partial(encoder, tiny_encoder(task)) for task in ("embed", "rerank")}
    with serving_models(started(loaders)) as running:
        yield running


@pytest.fixture
def changed(tiny_encoder, tmp_path):
    return shutil.copytree(tiny_encoder("embed"), tmp_path / "encoder")


def vectors(server, texts, model="embed", **fields):
    reply = server.openai.embeddings.create(model=model, input=texts, **fields)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data])


def vector_of(model, text):
    return model.run(model.reader.read([(text,)], None))[0]


def test_vectors_are_those_of_transformers_in_the_order_asked(server, tiny_encoder):
    states = reference(tiny_encoder("embed"), "embed")
    expected = np.array([unit(states(text).mean(0)) for text in TEXTS])
    as_base64 = vectors(server, TEXTS * 30)  # the client's default, in several passes
    close(as_base64, np.tile(expected, (30, 1)))
    as_floats = vectors(server, TEXTS * 30, encoding_format="float")
    assert (as_floats.astype(np.float32) == as_base64).all()
    close(vectors(server, TEXTS, dimensions=5), [unit(row[:5]) for row in expected])
    reply = server.ask(EMBED, {"input": TEXTS[0]}).json
    close(reply["data"][0]["embedding"], expected[0])
    assert (reply["model"], reply["usage"]["prompt_tokens"]) == ("embed", len(states(TEXTS[0])))


@pytest.mark.parametrize(
    ("fields", "length"),
    [
        ({"truncate": True}, LENGTH),
        ({"truncate_prompt_tokens": -1}, LENGTH),
        ({"truncate_prompt_tokens": 9}, 9),
    ],
)
def test_a_long_text_is_cut_on_request(server, tiny_encoder, fields, length):
    expected = unit(reference(tiny_encoder("embed"), "embed")(LONG, length=length).mean(0))
    close(vectors(server, [LONG, f"{LONG} " * 100_000], extra_body=fields), [expected] * 2)


def test_scores_are_those_of_transformers_best_first(server, tiny_encoder):
    logit, documents = reference(tiny_encoder("rerank"), "rerank"), ["a tree", LONG, "x", "of it"]
    for query in ("why", "a longer query", LONG[:-4], LONG + " too"):
        body = {"query": query, "documents": [{"text": documents[0]}, *documents[1:]]}
        results = server.ask(RERANK, body | {"truncate": True}).json["results"]
        expected = expit([logit(query, text)[0] for text in documents])
        assert [item["index"] for item in results] == np.argsort(-expected).tolist()
        close([item["relevance_score"] for item in results], sorted(expected, reverse=True))
        assert all(item["document"]["text"] == documents[item["index"]] for item in results)
    few = server.ask(RERANK, body | {"truncate": True, "top_n": 2, "return_documents": False})
    assert few.json["results"] == [{k: r[k] for k in r if k != "document"} for r in results[:2]]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (EMBED, {}, "input is required"),
        (EMBED, {"input": []}, "from 1 to"),
        (EMBED, {"input": ["a"] * (MOST_INPUTS + 1)}, "from 1 to"),
        (EMBED, {"input": ["a", None]}, "input[1] must be a string"),
        (EMBED, {"input": [1, 2]}, "token ids"),
        (EMBED, {"input": ["a"] * 40 + ["a" * (LENGTH - 1)]}, f"[40] is too long: {LENGTH + 1} "),
        (EMBED, {"input": " " * (LENGTH * CHARACTERS_PER_TOKEN + 1)}, "characters"),
        (EMBED, {"input": "a", "dimensions": 17}, "dimensions must be from 1 to 16"),
        (EMBED, {"input": "a", "dimensions": 0}, "dimensions"),
        (EMBED, {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        (EMBED, {"input": "a", "truncate_prompt_tokens": LENGTH + 1}, "truncate_prompt_tokens"),
        (EMBED, {"input": "a", "model": "chat"}, "chat is no embedding model: use embed"),
        (CHAT, {"messages": ASK, "model": "embed"}, "embed is no language model: use chat"),
        (RERANK, {"documents": ["a"]}, "query is required"),
        (RERANK, {"query": "a", "documents": [{}]}, "documents[0] must be a string"),
        (RERANK, {"query": "a", "documents": ["a"], "top_n": 0}, "top_n"),
        (RERANK, {"query": "a", "documents": ["a", LONG]}, "[1] is too long with the query"),
    ],
)
def test_bad_input_is_named(server, path, body, cause):
    assert_refused(server, server.ask(path, body), path, 400, cause)


def test_langchain_is_told_how_to_send_text(server, monkeypatch):
    class Bytes:  # in place of OpenAI's vocabulary, which LangChain would download
        encode = encode_ordinary = staticmethod(lambda text, **_: list(text.encode()))

    for name in ("get_encoding", "encoding_for_model"):
        monkeypatch.setattr(f"tiktoken.{name}", lambda _: Bytes)
    settings = {"model": "embed", "client": server.openai.embeddings, "api_key": "unused"}
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(**settings).embed_documents(TEXTS[:1])
    advised = OpenAIEmbeddings(**settings, check_embedding_ctx_length=False)
    close(advised.embed_documents(TEXTS), vectors(server, TEXTS))


@pytest.mark.parametrize(
    ("pooling", "more", "pool"),
    [
        ({"pooling_mode_cls_token": True}, ["Normalize"], lambda states: unit(states[0])),
        ({"pooling_mode_max_tokens": True}, [], lambda states: states.max(0)),
        ({"pooling_mode": "lasttoken"}, [], lambda states: states[-1]),
        ({"pooling_mode": "mean"}, [], lambda states: states.mean(0)),
    ],
)
def test_the_models_own_pooling_is_followed(changed, pooling, more, pool):
    write_modules(changed, pooling, *more)
    model, states = encoder(changed, "mean"), reference(changed, "embed")
    found = model.run(model.reader.read([(text,) for text in TEXTS], None))
    close(found, [pool(states(text)) for text in TEXTS])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda f: write_modules(f, {"pooling_mode": "mean"}, "Dense"), "a Dense module"),
        (lambda f: write_modules(f, {"pooling_mode": ["cls", "mean"]}), "pooling cls and mean"),
        (lambda f: (f / "modules.json").write_text("[1]"), "cannot read .*modules.json"),
        (lambda f: (f / "tokenizer.json").unlink(), "cannot read .*tokenizer.json"),
        (lambda f: (f / "onnx/model.onnx").write_text("no"), "cannot load .*model.onnx"),
        (lambda f: shutil.rmtree(f / "onnx"), "lacks onnx/model.onnx"),
    ],
)
def test_a_model_that_would_give_wrong_vectors_is_refused(changed, change, cause):
    change(changed)
    with pytest.raises(KapitsaError, match=cause):
        encoder(changed)


def test_an_export_takes_its_pooling_from_its_original(changed, tmp_path, monkeypatch):
    first = unit(reference(changed, "embed")("a tree")[0])
    write_modules(changed, {"pooling_mode_cls_token": True}, "Normalize")
    (changed / "sentence_bert_config.json").write_text('{"max_seq_length": 12}')
    hub = MockHub()
    hub.publish(changed)
    hub.serve_this_process(monkeypatch, tmp_path / "hub")
    (changed / "modules.json").unlink()
    config = json.loads((changed / "config.json").read_text())
    (changed / "config.json").write_text(json.dumps(config | {"_name_or_path": REPO}))
    try:
        with without_downloads(), pytest.raises(KapitsaError, match="set --pooling"):
            encoder(changed)
        close(vector_of(encoder(changed / "onnx" / "model.onnx", "cls"), "a tree"), first)
        assert hub.requests == 0
        for name in (changed, REPO):
            close(vector_of(model := encoder(name), "a tree"), first)
            assert model.context == 12
        assert "model.safetensors" not in dict(hub.downloads)
        with without_downloads():
            close(vector_of(encoder(REPO), "a tree"), first)
    finally:
        hub.stop()


@pytest.mark.extended
def test_the_published_minilm_models_agree_with_transformers(tmp_path):
    states = reference("sentence-transformers/all-MiniLM-L6-v2", "embed")
    logit = reference("cross-encoder/ms-marco-MiniLM-L6-v2", "rerank")
    names = {"embed": "Xenova/all-MiniLM-L6-v2"}
    names["rerank"] = export(logit.model, logit.tokenizer, tmp_path)
    texts = ["The Volga is the longest river in Europe.", *TEXTS[2:], f"{LONG} " * 70]
    with serving_models(started({k: partial(encoder, v) for k, v in names.items()})) as server:
        expected = [unit(states(text, length=256).mean(0)) for text in texts]
        close(vectors(server, texts, extra_body={"truncate": True}), expected)
        assert "> 256 tokens" in server.ask(EMBED, {"input": texts}).json["error"]["message"]
        body = {"query": "Which river is the longest?", "documents": texts, "truncate": True}
        results = server.ask(RERANK, body).json["results"]
    assert results[0]["index"] == 0
    scores = expit([logit(body["query"], texts[item["index"]])[0] for item in results])
    np.testing.assert_allclose([item["relevance_score"] for item in results], scores, rtol=1e-3)
