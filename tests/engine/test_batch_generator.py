"""BatchGenerator, called as Ray Data calls it. `make test-ray` runs it on a cluster."""

import numpy as np
import pytest

from kapitsa import BatchGenerator, KapitsaError

LOADING = {"quantize": "none", "threads": 1, "max_context": 64}


def test_rows_get_the_librarys_replies_and_a_bad_one_fails_alone(tiny, plain):
    messages = np.empty(3, object)
    for at, text in enumerate(["the tree", "xyz " * 99, "café"]):
        messages[at] = np.array([{"role": "user", "content": text, "tool_calls": None}])
    added = BatchGenerator(tiny, {"max_tokens": 9}, **LOADING)({"messages": messages})
    assert added["messages"] is messages
    for at, text in ((0, "the tree"), (2, "café")):
        reply = plain.generate([{"role": "user", "content": text}], max_tokens=9)
        got = [added[name][at] for name in ("text", "finish_reason", "error")]
        assert got == [reply.text, reply.finish_reason, ""]
    assert (added["text"][1], "too long" in added["error"][1]) == ("", True)


def test_a_sampled_row_is_the_same_in_any_batch(tiny):
    generator = BatchGenerator(tiny, {"max_tokens": 9, "temperature": 2.0}, **LOADING)
    texts = generator({"prompt": ["a", "a"], "custom_id": np.array([1, 2])})["text"]
    assert texts[0] != texts[1] == generator({"prompt": ["a"], "custom_id": ["2"]})["text"][0]
    assert generator({"prompt": ["b", "a"]})["text"][1] == generator({"prompt": ["a"]})["text"][0]


def test_bad_options_and_columns_are_refused(tiny):
    with pytest.raises(KapitsaError, match="top_p"):
        BatchGenerator(tiny, {"top_p": 7})
    generator = BatchGenerator(tiny)
    for batch, cause in [
        ({"q": ["a"]}, "prompt and"),
        ({"prompt": [], "text": []}, "column text"),
        ({"prompt": "one row"}, "column prompt must be a list"),
        ({"prompt": ["a"], "custom_id": [1, 2]}, "custom_id has 2 rows, not 1"),
    ]:
        with pytest.raises(KapitsaError, match=cause):
            generator(batch)
