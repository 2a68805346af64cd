"""`kapitsa batch` with an embedding model or a reranker."""

import shutil

import pytest
from scipy.special import expit

from support.batches import read_lines, write_rows
from support.encoders import reference, write_modules
from support.mock_hub import REPO, MockHub


def test_embeddings_resume_and_belong_to_their_model(kapitsa_command, tiny_encoder, tmp_path):
    folder = shutil.copytree(tiny_encoder("embed"), tmp_path / "encoder")
    rows = [{"input": ["a tree", "b"]}, {"url": "/v1/embeddings", "body": {"input": "c"}}]
    rows += [{"input": "d" * 30}, {"prompt": "e"}]
    source, out = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    command = ("batch", folder, source, out, "--threads", 1)
    kapitsa_command(*command).assert_fails_with("2 of 4 rows failed")
    lines = {line["custom_id"]: line for line in read_lines(out)}
    mean = reference(folder, "embed")("a tree").mean(0)
    found = lines["row-1"]["response"]["body"]["data"][0]["embedding"]
    assert found == pytest.approx(mean / (mean @ mean) ** 0.5, abs=2e-5)
    assert lines["row-3"]["error"]["code"] == "context_length_exceeded"
    assert "is no language model" in lines["row-4"]["error"]["message"]

    out.write_bytes(out.read_bytes().splitlines(keepends=True)[0])
    kapitsa_command(*command)
    assert {line["custom_id"]: line for line in read_lines(out)} == lines
    write_modules(folder, {"pooling_mode": "cls"})
    kapitsa_command(*command).assert_fails_with("another model")


def test_a_reranker_takes_rows_with_a_query(kapitsa_command, tiny_encoder, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [{"query": "a", "documents": ["b c"]}])
    assert kapitsa_command("batch", tiny_encoder("rerank"), source, tmp_path / "out").status == 0
    (result,) = read_lines(tmp_path / "out")[0]["response"]["body"]["results"]
    expected = expit(reference(tiny_encoder("rerank"), "rerank")("a", "b c")[0])
    assert result["relevance_score"] == pytest.approx(expected, abs=2e-5)


def test_a_pulled_encoder_needs_the_hub_no_more(
    kapitsa_command, tiny_encoder, tmp_path, monkeypatch
):
    hub = MockHub()
    hub.publish(tiny_encoder("embed"))
    hub.serve_this_process(monkeypatch, tmp_path / "hub")
    pulled = kapitsa_command("pull", REPO)
    hub.stop()
    assert (pulled.status, REPO in pulled.out) == (0, True)
    source = write_rows(tmp_path / "in.jsonl", [{"input": "a"}])
    assert kapitsa_command("batch", REPO, source, tmp_path / "out").status == 0
