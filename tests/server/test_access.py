"""Who may use the server: origins, host names and the key."""

import anthropic
import openai
import pytest

from kapitsa._http.access import Access
from kapitsa._protocol.fields import ApiError
from support.llms import load
from support.serving import ASK, CHAT, GOOD, assert_refused, serving


def test_a_web_page_cannot_use_a_server_without_a_key(server):
    for headers, status, cause in [
        ({"Origin": "https://page.example"}, 403, "--allow-origin"),
        ({"Origin": "null"}, 403, "--allow-origin"),
        ({"Host": f"page.example:{server.port}"}, 403, "not loopback"),
        ({"Host": "127.0.0.1.page.example"}, 403, "not loopback"),
        ({"Content_Type": "text/plain"}, 415, "application/json"),
    ]:
        response = server.ask(CHAT, GOOD, **headers)
        assert_refused(server, response, CHAT, status, cause)
    preflight = {"Origin": "https://page.example", "Access_Control_Request_Method": "POST"}
    names = server.ask(CHAT, method="OPTIONS", **preflight).headers.keys()
    assert [name for name in names if name.lower().startswith("access-control")] == []
    assert {server.ask(CHAT, GOOD, Host=name).status for name in ("localhost:1", "[::1]")} == {200}


def test_the_servers_own_page_may_use_it_and_no_other_port_or_domain(server):
    assert server.ask(CHAT, GOOD, Origin=server.url).status == 200
    assert server.ask(CHAT, GOOD, Origin="http://127.0.0.1:1").status == 403
    for access in (Access(), Access(loopback=False)):
        with pytest.raises(ApiError, match="--allow-origin"):  # a domain that now leads here
            access.check({"origin": "http://page.example:80", "host": "page.example:80"}, True)
    Access(loopback=False).check({"origin": "http://192.0.2.1:80", "host": "192.0.2.1:80"}, True)


def test_an_allowed_origin_gets_cors_headers(agent):
    page = "https://page.example"
    with serving(load(agent()), origins=(page,)) as server:
        preflight = server.ask(
            CHAT, None, "OPTIONS", Origin=page, Access_Control_Request_Method="POST"
        )
        for response in (preflight, server.ask(CHAT, GOOD | {"stream": True}, Origin=page)):
            assert (response.status, response.headers["access-control-allow-origin"]) == (200, page)
        assert server.ask(CHAT, GOOD, Origin="https://other.example").status == 403


def test_a_key_is_needed_for_all_but_health_and_the_page(agent):
    with serving(load(agent()), api_key="sesame") as server:
        assert server.chat(ASK, max_tokens=1).usage.completion_tokens == 1
        assert server.message(ASK, 1).usage.output_tokens == 1
        with pytest.raises(openai.AuthenticationError):
            server.openai.with_options(api_key="sesam").models.list()
        with pytest.raises(anthropic.AuthenticationError):
            server.anthropic.with_options(api_key="sesame2").messages.create(model="", **GOOD)
        assert server.ask(CHAT, GOOD).status == 401
        assert server.ask(CHAT, GOOD, Authorization="Bearer é").status == 401
        assert server.ask("/health", method="GET").json["status"] == "ok"


@pytest.mark.parametrize("access", [{}, {"origins": ("https://page.example",)}, {"api_key": "a"}])
def test_a_preflight_from_another_origin_is_told_the_flag(agent, access):
    headers = {"Origin": "https://other.example", "Access_Control_Request_Method": "POST"}
    with serving(load(agent()), **access) as server:
        response = server.ask(CHAT, None, "OPTIONS", **headers)
    assert (response.status, "--allow-origin" in response.json["error"]["message"]) == (403, True)
