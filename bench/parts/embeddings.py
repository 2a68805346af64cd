"""Embeddings through the server, beside ONNX Runtime called directly."""

import http.client
import json
import statistics
from collections.abc import Iterator
from contextlib import closing
from functools import partial

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from harness.processes import our_server
from harness.results import Cell, Table
from harness.setting import Setting, label
from harness.timing import in_turns, median_ms
from kapitsa._embedding.source import EncoderSource, find_encoder

_MODEL = "Xenova/all-MiniLM-L6-v2"
_WORDS = "a small model guesses the next words and the large one checks them all in one pass"
_BATCH = 32  # as in sentence-transformers, which also sorts by length


class Direct:
    """What a program would do for itself: tokenize, run, pool and normalise."""

    def __init__(self, source: EncoderSource, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        onnxruntime.disable_telemetry_events()
        self._session = onnxruntime.InferenceSession(source.onnx, options)
        self._tokenizer = Tokenizer.from_file(str(source.tokenizer))
        self._tokenizer.enable_padding()
        self._tokenizer.enable_truncation(source.length)

    def embed(self, texts: list[str]) -> None:
        texts = sorted(texts, key=len)
        for start in range(0, len(texts), _BATCH):
            read = self._tokenizer.encode_batch(texts[start : start + _BATCH])
            ids, mask = np.array([e.ids for e in read]), np.array([e.attention_mask for e in read])
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            sums = (self._session.run(None, inputs)[0] * mask[..., None].astype("f")).sum(axis=1)
            sums /= np.linalg.norm(sums, axis=1, keepdims=True)


def _served(connection: http.client.HTTPConnection, texts: list[str]) -> None:
    body = json.dumps({"input": texts, "encoding_format": "base64"}).encode()
    connection.request("POST", "/v1/embeddings", body, {"Content-Type": "application/json"})
    if "data" not in (reply := json.load(connection.getresponse())):
        raise ConnectionError(reply)


def _texts(count: int, fewest: int, most: int) -> list[str]:
    random = np.random.default_rng(0)
    lengths = random.integers(fewest, most + 1, count)
    return [" ".join(random.choice(_WORDS.split(), length)) for length in lengths]


def measure(setting: Setting) -> Iterator[Table]:
    source = find_encoder(_MODEL)
    assert source is not None
    direct, many = Direct(source, setting.threads), setting.size(256, 4)
    rows: list[list[Cell]] = []
    cases = {  # with the calls in a turn
        "1 text of 12 words": (_texts(1, 12, 12), setting.size(100, 2)),
        "1 text of 200 words": (_texts(1, 200, 200), setting.size(20, 1)),
        f"{many} texts of 20 to 200 words": (_texts(many, 20, 200), 1),
    }
    with (
        our_server(_MODEL, "--threads", setting.threads) as server,
        closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection,
    ):
        for name, (texts, calls) in cases.items():
            sides = [partial(_served, connection, texts), partial(direct.embed, texts)]
            times = in_turns([partial(median_ms, s, calls) for s in sides], setting.size(5, 1))
            ours, theirs = map(statistics.median, times)
            rows.append([name, ours, theirs, ours / theirs])
    yield Table(
        "embeddings",
        f"{label(_MODEL)}, from texts to their vectors:",
        ["Input", "Through HTTP, ms", "ONNX Runtime directly, ms", "Ratio"],
        rows,
    )
