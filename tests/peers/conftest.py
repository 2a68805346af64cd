"""These tests run llama.cpp and mlx-lm. `make test-peers` sets them up."""

import os
from pathlib import Path

import pytest
import transformers

from support.tiny import SMOL

TEXT = (
    "The ferry left the north pier at a quarter past six, as it had every morning for thirty "
    "years. Marta counted the passengers twice, wrote 41 in the log, and went below to see why the "
    "second pump was knocking again. Tides are caused mostly by the Moon, whose pull is stronger "
    "on the near side of the Earth.\n\ndef next_tide(hour, days):\n"
    "    return (hour + days * 50 / 60) % 24\n\nDie Fähre fällt bei Nebel aus."
)


@pytest.fixture(scope="session")
def llama_cpp():
    if "LLAMA_CPP" not in os.environ:
        pytest.fail("set LLAMA_CPP to a built llama.cpp tree, or run make test-peers")
    return Path(os.environ["LLAMA_CPP"])


@pytest.fixture
def smol():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32").eval()


@pytest.fixture(scope="session")
def check_smol():
    """Checks the tokenizer, template and end token, and returns some text's ids."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    messages = [{"role": "user", "content": "What is the capital of Denmark?"}]

    def check(llm):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        assert llm.tokenize(messages) == prompt["input_ids"]
        assert llm.tokenize(TEXT) == tokenizer.encode(TEXT)
        reply = llm.generate(messages, max_tokens=200)
        assert "Copenhagen" in reply.text
        assert reply.finish_reason == "stop"
        return tokenizer.encode(TEXT)

    return check
