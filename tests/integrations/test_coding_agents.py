"""Codex CLI and Claude Code each run a tool, for a tiny model that is made to recite the call."""

import os
from pathlib import Path

import pytest

from support.agent import agent_tokenizer, xml_call
from support.llms import load
from support.serving import serving
from support.tiny import make_model, save_model

SECRET = "quartz-4471"


@pytest.fixture
def server(tmp_path):
    sizes = {"max_position_embeddings": 1 << 18, "num_hidden_layers": 1}
    folder = save_model(tmp_path / "model", make_model(**sizes), tokenizer=agent_tokenizer())
    with serving(load(folder, "context", threads=None)) as running:
        yield running


def program(name):
    return Path(os.environ["CLIENT_PROGRAMS"]) / name


def calling(call):
    """It can give the answer only once the tool's result has come back."""

    def script(prompt):
        thought = "a thought\n</think>\n\n" if prompt.endswith("<think>\n") else ""
        if "<result>" not in prompt:
            return thought + call
        return thought + (f"It says {SECRET}." if SECRET in prompt else "The tool failed.")

    return script


def test_codex_runs_a_command(server, run_client):
    (run_client.folder / "note.txt").write_text(SECRET)
    settings = [
        "model_context_window=262144",
        "model_provider=kapitsa",
        f'model_providers.kapitsa={{name="Kapitsa",base_url="{server.url}/v1",env_key="KEY"}}',
        "check_for_update_on_startup=false",
        "analytics.enabled=false",
        "feedback.enabled=false",
        'otel.metrics_exporter="none"',
    ]
    flags = [word for setting in settings for word in ("-c", setting)]
    command = [program("codex"), "exec", "--skip-git-repo-check", "--model", "tiny", *flags]
    with server.saying(calling(xml_call("exec_command", cmd="cat note.txt"))):
        answer = run_client(*command, "What does note.txt say?", KEY="dummy")
    assert answer.strip() == f"It says {SECRET}."


def test_claude_code_reads_a_file(server, run_client):
    (note := run_client.folder / "note.txt").write_text(SECRET)
    quiet = ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_AUTOUPDATER", "DISABLE_TELEMETRY"]
    variables = dict.fromkeys([*quiet, "DISABLE_ERROR_REPORTING"], "1")
    variables |= {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": "dummy"}
    variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = "262144"
    command = [program("claude"), "--model", "tiny", "--print", "What does note.txt say?"]
    with server.saying(calling(xml_call("Read", file_path=note))):
        assert run_client(*command, **variables).strip() == f"It says {SECRET}."
