import kapitsa


def reply_to(llm, messages):
    text = llm.generate(messages, max_tokens=12).text
    return text, text if text.endswith("\n") else text + "\n"


def test_turns_build_on_each_other_until_cleared(kapitsa_command, tiny):
    llm = kapitsa.load(tiny)
    system = {"role": "system", "content": "be brief"}
    first = [system, {"role": "user", "content": "two\nlines"}]
    text, shown_first = reply_to(llm, first)
    more = {"role": "user", "content": "more"}
    _, shown_second = reply_to(llm, [*first, {"role": "assistant", "content": text}, more])
    _, shown_alone = reply_to(llm, [system, more])
    assert shown_second != shown_alone

    typed = b"two\\\nlines\n\nmore\n/clear\nmore\n/exit\nnever read\n"
    result = kapitsa_command("chat", tiny, "--max-tokens", 12, "--system", "be brief", stdin=typed)
    assert (result.status, result.out) == (0, shown_first + shown_second + shown_alone)


def test_a_bad_option_fails_before_any_message(kapitsa_command, tiny):
    kapitsa_command("chat", tiny, "--min-p", 2).assert_fails_with("min_p")


def test_a_conversation_past_the_context_is_an_error(kapitsa_command, tiny):
    result = kapitsa_command("chat", tiny, "--max-context", 64, stdin=b"xyz" * 40)
    result.assert_fails_with("too long")
    assert "send a shorter message" in result.err


def test_a_full_context_says_how_to_go_on(kapitsa_command, tiny):
    flags = ("--max-context", 64, "--ignore-eos")
    result = kapitsa_command("chat", tiny, *flags, stdin=b"hi\n/clear\nhi\nmore\n")
    assert result.err.count("context of 64 tokens is full: type /clear") == 2
    result.assert_fails_with("context of 64; type /clear")


def test_commands_are_not_sent_to_the_model(kapitsa_command, tiny):
    result = kapitsa_command("chat", tiny, "--max-tokens", 2, stdin=b"/help\n/claer\n/\n")
    assert (result.status, result.out) == (0, "")
    assert "start over" in result.err
    assert result.err.count("unknown command /") == 2


def test_a_path_or_a_sentence_is_no_command(kapitsa_command, tiny):
    result = kapitsa_command("chat", tiny, "--max-tokens", 2, stdin=b"/etc/hosts\n/tmp is full\n")
    assert result.err.count("prompt tokens") == 2
