"""Published checkpoints against transformers. `make test-published` downloads 9 GB for this."""

import gc

import pytest
import torch
import transformers

import kapitsa
from kapitsa._cli.main import main
from support.texts import MIXED_TEXT

SMOLLM3, GRANITE = "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "When is high water at Ærø?  12 or 13?"},
    {"role": "assistant", "content": "At 06:15."},
    *QUESTION,
]
TOOL = {"type": "function", "function": {"name": "tide", "description": "<Ærø> & more"}}
each_model = pytest.mark.parametrize("name", [SMOLLM3, GRANITE])


@each_model
@torch.no_grad()
def test_mean_kl_is_below_1e_3_unquantised(name):
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(MIXED_TEXT)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    theirs = model(torch.tensor([ids])).logits[0].double().log_softmax(-1)
    del model
    gc.collect()
    llm = kapitsa.load(name, draft="none", quantize="none")
    ours = torch.from_numpy(llm.logits(ids)).double().log_softmax(-1)
    kl = (theirs.exp() * (theirs - ours)).sum(-1)
    print(f"{name}: KL over {len(ids)} tokens: mean {kl.mean():.2e}, largest {kl.max():.2e}")
    assert kl.mean() < 1e-3


@each_model
def test_prompts_have_the_templates_very_ids(name):
    llm, theirs = (
        kapitsa.load(name, quantize="q4"),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    assert llm.tokenize(MIXED_TEXT) == theirs.encode(MIXED_TEXT)
    thinking = [{"enable_thinking": False}, {"enable_thinking": True}] * (name == SMOLLM3)
    for messages in (QUESTION, CONVERSATION):
        for options in [{}, {"tools": [TOOL]}, *thinking]:
            expected = theirs.apply_chat_template(messages, add_generation_prompt=True, **options)
            assert llm.tokenize(messages, **options) == expected["input_ids"], options


def test_smollm3s_reasoning_is_split_from_its_answer():
    llm = kapitsa.load(SMOLLM3, quantize="q4")
    messages = [{"role": "user", "content": "What is 12 + 30?"}]
    reply = llm.generate(messages, temperature=0, max_tokens=1500)
    assert (reply.finish_reason, "42" in reply.text, len(reply.reasoning) > 40) == (
        "stop",
        True,
        True,
    )
    assert "think>" not in reply.text + reply.reasoning
    direct = llm.generate(messages, temperature=0, max_tokens=200, enable_thinking=False)
    assert (direct.reasoning, "42" in direct.text) == ("", True)


@pytest.mark.parametrize(("name", "quantize"), [(SMOLLM3, "q4"), (GRANITE, "auto")])
def test_speculation_changes_nothing_and_the_check_is_clean(name, quantize):
    llm = kapitsa.load(name, quantize=quantize)
    plain, fast = (
        llm.generate(QUESTION, seed=1, max_tokens=200, speculate=on) for on in (False, True)
    )
    assert (fast.tokens, fast.stats.accepted > 0) == (plain.tokens, True)
    assert "scatter" in (plain.reasoning + plain.text).lower()
    del llm
    assert main(["check", name, "--quantize", quantize]) == 0
