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
    with serving(llm, {"seed": 1, "enable_thinking": False}) as running:
        yield running


@pytest.mark.parametrize("library", ["agents", "pydantic_ai"])
def test_a_call_uses_the_result_of_the_one_before(server, run_client, caplog, library):
    caplog.set_level(logging.INFO, "kapitsa")
    variables = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "dummy"}
    variables["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
    script = Path(__file__).with_name("two_tools.py")
    result = json.loads(run_client(sys.executable, script, library, **variables).splitlines()[-1])
    assert result["calls"] == [["find_customer", "Ada"], ["get_balance", 5821]]
    assert "918" in result["answer"]
    assert "POST /v1/responses 200" in caplog.text
