"""Conversations that clients are left holding. Each text is a word that a prompt must show."""

import json
import re

from hypothesis import strategies as st


def conversation(roles):
    """From letters: system, user, assistant, empty answer, call, two calls, call with text and
    reasoning, result, and a role that no template knows."""
    messages, waiting = [], []
    for at, letter in enumerate(roles):
        word = f"WORD{at}."
        if letter in "c2t":
            waiting = [f"call_{at}_{n}" for n in range(1 + (letter == "2"))]
            functions = [{"name": "note", "arguments": {"text": f"WORD{i}."}} for i in waiting]
            calls = [
                {"id": name, "type": "function", "function": function}
                for name, function in zip(waiting, functions, strict=True)
            ]
            texts = {"content": word, "reasoning_content": "hm"} if letter == "t" else {}
            messages.append({"role": "assistant", "content": "", "tool_calls": calls, **texts})
        elif letter == "r":
            called = waiting.pop() if waiting else "lost"
            messages.append({"role": "tool", "tool_call_id": called, "content": word})
        else:
            role = {"s": "system", "u": "user", "?": "critic"}.get(letter, "assistant")
            messages.append({"role": role, "content": "" if letter == "e" else word})
    return messages


def lost_words(messages, prompt):
    return [word for word in re.findall(r"WORD\w+\.", json.dumps(messages)) if word not in prompt]


ANY_ROLES = st.text("suaec2tr?", min_size=1, max_size=8)
