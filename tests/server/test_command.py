"""`kapitsa serve`, as a process."""

import importlib.util
import os
import re
import signal
import socket
import subprocess
import sys

import openai
import pytest

from kapitsa.cli.main import main
from support.gate import PATIENCE


@pytest.mark.filterwarnings("ignore:deprecated")  # the client, of completions
def test_it_serves_on_loopback_until_sigterm_ends_its_replies(agent):
    command = [sys.executable, "-m", "kapitsa", "serve", agent(), "--port", "0", "--threads", "1"]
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
            assert [model.id for model in client.models.list()] == [name] == [agent().name]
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
            assert (child.wait(PATIENCE), child.stderr.read()) == (0, "")
        finally:
            child.kill()


def failure(capsys, *arguments):
    assert main([str(argument) for argument in arguments]) == 1
    return capsys.readouterr().err.splitlines()[-1]


def test_what_prevents_a_start_is_one_line(tiny, capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in failure(capsys, "serve", tiny, "--port", taken.getsockname()[1])
    assert "--port" in failure(capsys, "serve", tiny, "--port", 70000)
    assert "API key" in failure(capsys, "serve", tiny, "--port", 0, "--api-key", "")
    assert "top_p" in failure(capsys, "serve", tiny, "--port", 0, "--top-p", 2)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "kapitsa[serve]" in failure(capsys, "serve", tiny, "--port", 0)
