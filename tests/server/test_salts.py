"""Every API passes on cache_salt and cache_prompt."""

import pytest

from support.serving import CHAT, MESSAGES, RESPONSES, TEXT


def cached_tokens(usage):
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


@pytest.mark.parametrize("path", [CHAT, TEXT, MESSAGES, RESPONSES])
def test_only_clients_with_one_salt_share_the_cache(server, path):
    field = {TEXT: "prompt", RESPONSES: "input"}.get(path, "messages")
    prompt = "a secret" if path == TEXT else [{"role": "user", "content": "a secret"}]

    def hits(salt, **fields):
        body = {field: prompt, "max_tokens": 1, "cache_salt": path + salt, **fields}
        return cached_tokens(server.ask(path, body).json["usage"]) > 0

    assert [hits("a"), hits("b"), hits("a")] == [False, False, True]
    assert [hits("a", cache_prompt=False), hits("c", cache_prompt=False), hits("c")] == [False] * 3
    assert server.ask(path, {field: prompt, "max_tokens": 1, "cache_salt": 5}).status == 400
