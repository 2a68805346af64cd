"""The log's line for each request, and /metrics."""

import logging
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.agent import turns
from support.gate import wait_until
from support.serving import ASK, CHAT, GOOD


@pytest.fixture
def log(caplog):
    """Gives the requests' lines, without warnings."""
    caplog.set_level(logging.INFO, "kapitsa")
    return lambda: [item.getMessage() for item in caplog.records if item.levelno == logging.INFO]


def metrics(server):
    connection = server.send("/metrics", method="GET")
    families = text_string_to_metric_families(connection.getresponse().read().decode())
    connection.close()
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


@pytest.mark.parametrize("way", ["chat", "chat_streamed"])
def test_a_request_has_one_line_with_its_counts_and_no_text(server, log, way):
    with server.saying("12345 " * 9):
        usage = getattr(server, way)(turns(("user", "secret")), extra_body={"rows": 4}).usage
    rounds, cached = usage.speculation["rounds"], usage.prompt_tokens_details.cached_tokens
    assert [re.sub(r"(first_token|tokens/s|total)=[\d.]+", r"\1=", line) for line in log()] == [
        f"kapitsa: POST {CHAT} 200 prompt={usage.prompt_tokens} cached={cached} "
        f"generated={usage.completion_tokens} first_token=s tokens/s= "
        f"tokens/round={(usage.completion_tokens - 1) / rounds:.2f} total=s"
    ]


def test_refusals_failures_and_disconnects_have_their_statuses(server, log, monkeypatch):
    server.ask(CHAT, GOOD | {"temperature": "secret"})
    server.ask("/a%0Ab", method="GET")
    server.ask("/health", method="GET")
    server.gate.hold_after(0)
    connection = server.send(CHAT, GOOD)
    server.wait_for_requests(1)
    connection.close()
    wait_until(lambda: len(log()) == 3)
    server.gate.open()
    monkeypatch.setattr("kapitsa._engine.job.Job.read", lambda *_: 1 / 0)
    server.events(CHAT, GOOD)
    expected = [[CHAT, "400"], [r"/a\nb", "404"], [CHAT, "499"], [CHAT, "500"]]
    assert [line.split()[2:4] for line in log()] == expected
    assert "secret" not in "".join(log())


def test_the_tokens_of_a_client_that_left_are_counted(server, log):
    server.gate.hold_after(10)
    endless = {"max_tokens": 50, "ignore_eos": True, "speculate": False}
    connection = server.send(CHAT, GOOD | endless | {"stream": False})
    server.gate.wait()
    connection.close()
    wait_until(log)
    server.gate.open()
    # The prompt may take a few of the steps.
    assert 5 < int(re.search(r" 499 .* generated=(\d+) ", log()[0])[1]) <= 10


def test_the_metrics_add_up_the_replies_usage(server):
    before = metrics(server)
    usages = [server.chat(ASK, max_tokens=9, extra_body={"rows": 2}).usage for _ in range(2)]
    server.ask("/nowhere", method="GET")
    grown = {key: value - before.get(key, 0) for key, value in metrics(server).items()}
    assert grown["kapitsa_requests_total", CHAT, "200"] == 2
    assert grown["kapitsa_requests_total", "other", "404"] == 1
    assert grown["kapitsa_time_to_first_token_seconds_count",] == 2
    for name, counts in {
        "prompt_tokens": [usage.prompt_tokens for usage in usages],
        "cached_tokens": [usage.prompt_tokens_details.cached_tokens for usage in usages],
        "generated_tokens": [usage.completion_tokens for usage in usages],
        "rounds": [usage.speculation["rounds"] for usage in usages],
    }.items():
        assert grown[f"kapitsa_{name}_total",] == sum(counts) > 0
