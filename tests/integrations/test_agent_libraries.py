"""The OpenAI Agents SDK and pydantic-ai each finish a task with SmolLM3-3B."""

import json
import logging
import sys
from pathlib import Path

import pytest

import kapitsa
from support.serving import serving


@pytest.fixture(scope="module")
def server(loopback_only):
    llm = kapitsa.load("HuggingFaceTB/SmolLM3-3B", quantize="q4", draft="context")
    with serving(llm, {"seed": 1}) as running:
        yield running


@pytest.mark.parametrize("library", ["agents", "pydantic_ai"])
def test_a_task_of_two_calls_is_finished(server, run_client, caplog, library):
    caplog.set_level(logging.INFO, "kapitsa")
    variables = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "dummy"}
    variables["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
    script = Path(__file__).with_name("two_tools.py")
    result = json.loads(run_client(sys.executable, script, library, **variables).splitlines()[-1])
    calls = {(name, value.lower().removesuffix("s")) for name, value in result["calls"]}
    assert calls == {("get_balance", "ada"), ("get_stock", "lamp")}
    assert ("918" in result["answer"], "473" in result["answer"]) == (True, True)
    assert "POST /v1/responses 200" in caplog.text
