"""`kapitsa serve` starts and stops. Its routes are in tests/server."""

import importlib.util
import os
import re
import signal
import socket
import subprocess
import sys

import openai
import pytest

from support.agent import save_agent
from support.gate import PATIENCE


@pytest.mark.filterwarnings("ignore:deprecated")  # the client, of completions
def test_it_serves_on_loopback_until_sigterm_ends_its_replies(tmp_path):
    folder = save_agent(tmp_path)
    command = [sys.executable, "-m", "kapitsa", "serve", folder, "--port", "0", "--threads", "1"]
    command += ["--quantize", "none", "--no-enable-thinking"]
    environment = os.environ | {"KAPITSA_API_KEY": "sesame"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as child:
        try:
            line = next(line for line in child.stderr if "serving" in line)
            name, url = re.fullmatch(
                r"kapitsa: serving (\S+) at (http://127.0.0.1:\d+)\n", line
            ).groups()
            direct = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="sesame", http_client=direct)
            assert [model.id for model in client.models.list()] == [name] == [folder.name]
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="other").models.list()

            slow = {"ignore_eos": True, "speculate": False, "logprobs": 100}
            endless = {"max_tokens": 8000, "stream": True, "extra_body": slow}
            streams = [client.completions.create(model="", prompt=[n], **endless) for n in range(4)]
            child.send_signal(signal.SIGTERM)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(streams[-1])
            for stream in streams:
                stream.close()
            assert child.wait(PATIENCE) == 0
            log = [line.split()[:4] for line in child.stderr]
            assert log[:2] == [["kapitsa:", "GET", "/v1/models", code] for code in ("200", "401")]
            assert [words[:3] for words in log[2:]] == [["kapitsa:", "POST", "/v1/completions"]] * 4
        finally:
            child.kill()


def test_what_prevents_a_start_is_one_line(kapitsa_command, tiny, monkeypatch):
    def assert_fails_with(cause, port, *flags):
        result = kapitsa_command("serve", tiny, "--port", port, *flags)
        assert result.status == 1
        result.assert_fails_with(cause)

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_fails_with("cannot listen", taken.getsockname()[1])
    assert_fails_with("--port", 70000)
    assert_fails_with("--idle-unload", 0, "--idle-unload", "nan")
    assert_fails_with("give each a --name", 0, tiny)
    assert_fails_with("--name is given 2 times", 0, "--name", "a", "--name", "b")
    assert_fails_with("for one language model", 0, tiny, "--name", "a", "--adapter", "./lora")
    assert_fails_with("API key", 0, "--api-key", "")
    assert_fails_with("contradicts", 0, "--api-key", "a", "--no-api-key")
    with monkeypatch.context() as patch:  # so that no test listens on another address
        patch.setattr("kapitsa._http.access.is_loopback", lambda host: False)
        assert_fails_with("--no-api-key", 0)
        for flags in (["--no-api-key"], ["--api-key", "a"]):
            assert_fails_with("top_p", 0, "--top-p", 2, *flags)
    assert_fails_with("top_p", 0, "--top-p", 2)
    kapitsa_command("serve", "~nobody-of-this-name/x", "--port", 0).assert_fails_with("no model at")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert_fails_with("kapitsa[serve]", 0)
