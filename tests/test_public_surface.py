"""What programs may rely on. A release may add to these lists, and never take from them."""

import dataclasses
import inspect
import pickle
import pkgutil

import pytest

import kapitsa
from kapitsa._engine.request import OPTION_NAMES
from support.llms import PROMPT, load

CALLS = {
    "load": "model draft quantize device threads max_context cache_mb chat_template adapter "
    "cache_dir cache_dir_mb kv",
    "kf_accept": "tree choices",
    "Tree": "tokens parents",
    "BatchGenerator": "model options loading",
    "LLM.generate": "prompt options",
    "LLM.generate_batch": "prompts options",
    "LLM.stream": "prompt options",
    "LLM.agenerate": "prompt options",
    "LLM.astream": "prompt options",
    "LLM.close": "",
    "LLM.tokenize": "prompt options",
    "LLM.detokenize": "ids",
    "LLM.score": "prompt options",
    "LLM.logits": "ids tree",
    "KfBudget.best_rows": "expected cost_ms rate",
    "KfBudget.set_rows": "counts",
    "KfBudget.set_wide": "capacity",
    "KfBudget.calibrated": "probability depth",
    "KfBudget.cost_ms": "rows context",
    "KfBudget.prune": "tree draft_probs context",
    "KfBudget.observe": "tree draft_probs path seconds context",
    "Drafter.propose": "context path",
    "Drafter.commit": "context emitted",
    "Constraint.mask": "",
    "Constraint.advance": "token",
}
REPLY = "text reasoning tokens logprobs rounds finish_reason stats stop tool_calls"
ATTRIBUTES = {
    "Tree": "tokens parents depths masks",
    "KfBudget": "allowed_rows rate",
    "Drafter": "name",
    "Reply": f"{REPLY} message",
    "ToolCall": "name arguments id",
    "Chunk": REPLY,
    "Logprob": "token logprob top",
    "Round": "tree draft_probs path seconds calibrated_probs proposers expected cost_ms",
    "Stats": "prompt_tokens cached_tokens rounds drafted accepted tokenize_s queue_s prefill_s "
    "ttft_s decode_s draft_s verify_s total_s no_speculation first_choices warning "
    "accepted_prediction_tokens rejected_prediction_tokens",
}
OPTIONS = (
    "max_tokens temperature top_k top_p min_p seed repetition_penalty presence_penalty "
    "frequency_penalty stop logprobs ignore_eos speculate rows chain accept json_schema constraint "
    "trace enable_thinking template_options parse_special logit_bias min_tokens stop_token_ids "
    "prediction cache_salt cache_prompt tools tool_choice parallel_tool_calls on_progress"
)


def public(names):
    return {name for name in names if not name.startswith("_")}


def test_nothing_else_looks_public():
    expected = {name.partition(".")[0] for name in [*CALLS, *ATTRIBUTES, "KapitsaError"]}
    assert public(vars(kapitsa)) == set(kapitsa.__all__) == expected
    assert public(module.name for module in pkgutil.iter_modules(kapitsa.__path__)) == set()
    assert set(OPTION_NAMES) == set(OPTIONS.split())


@pytest.mark.parametrize("name", kapitsa.__all__)
def test_each_name_has_these_members(name):
    value = getattr(kapitsa, name)
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    methods = {call.partition(".")[2] for call in CALLS if call.startswith(f"{name}.")}
    members = public(vars(value)) | {field.name for field in fields}
    assert members == methods | set(ATTRIBUTES.get(name, "").split())


@pytest.mark.parametrize("name", ["Reply", "Chunk", "Logprob", "Round", "Stats"])
def test_the_fields_of_a_result_keep_their_positions(name):
    assert (
        list(getattr(kapitsa, name).__match_args__)
        == ATTRIBUTES[name].removesuffix(" message").split()
    )


@pytest.mark.parametrize("call", CALLS)
def test_each_call_takes_these_arguments(call):
    owner, _, method = call.partition(".")
    value = getattr(kapitsa, owner)
    parameters = inspect.signature(getattr(value, method) if method else value).parameters
    assert [name for name in parameters if name != "self"] == CALLS[call].split()


def test_a_pickled_reply_names_no_private_module(tiny):
    reply = load(tiny, "context").generate(PROMPT * 2, max_tokens=8, logprobs=1, trace=True)
    stored = pickle.dumps(reply)
    assert b"kapitsa._" not in stored
    assert pickle.loads(stored) == reply
