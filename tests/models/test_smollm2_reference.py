"""A real model against transformers in f32."""

import pytest
import torch
import transformers

from support.llms import load
from support.texts import MIXED_TEXT
from support.tiny import SMOL


@pytest.fixture(scope="module")
def llm():
    return load(SMOL, threads=2)


@pytest.fixture(scope="module")
def reference():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()


@torch.no_grad()
def test_mean_kl_is_below_1e_4(llm, reference):
    """KL is half the variance of the logits' error. This allows 0.014: an f16 step at 16."""
    ids = llm.tokenize(MIXED_TEXT)
    assert len(ids) > 300
    theirs = reference(torch.tensor([ids])).logits[0].double().log_softmax(-1)
    ours = torch.from_numpy(llm.logits(ids)).double().log_softmax(-1)
    kl = (theirs.exp() * (theirs - ours)).sum(-1)
    print(f"KL over {len(ids)} tokens: mean {kl.mean():.2e}, largest {kl.max():.2e}")
    assert kl.mean() < 1e-4


def test_the_greedy_chat_reply_is_the_same(llm, reference):
    messages = [{"role": "user", "content": "What is the capital of Denmark?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    output = reference.generate(**prompt, do_sample=False, max_new_tokens=24)
    tokens = output[0, prompt["input_ids"].shape[1] :].tolist()
    reply = llm.generate(messages, max_tokens=24)
    assert reply.tokens == tokens
    assert reply.text == tokenizer.decode(tokens, skip_special_tokens=True)
