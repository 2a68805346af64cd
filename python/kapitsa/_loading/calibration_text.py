"""The token ids on which a checkpoint is calibrated."""

import contextlib
import json
import random
import tomllib
from datetime import datetime
from pathlib import Path
from typing import Any

from kapitsa._base.errors import KapitsaError
from kapitsa._chat.prompt.tokenizer import Tokenizer
from kapitsa._chat.tools import Tool
from kapitsa._models.checkpoint import Checkpoint

_LONGEST = 1024  # tokens of one text
_PIECE_CHARACTERS, _MOST_PIECES = 3000, 8
_DATE = datetime(2025, 1, 1)  # some templates print today's, and the result must not depend on it

Conversation = dict[str, Any]


def calibration_texts(checkpoint: Checkpoint, own_text: str = "") -> list[list[int]]:
    """The built-in conversations and pieces from all over `own_text`, in the chat template."""
    vocabulary, settings = checkpoint.spec.vocabulary, checkpoint.settings
    if checkpoint.tokenizer is None:
        if own_text:
            raise KapitsaError("the model came without a tokenizer, which calibration text needs")
        return [random.Random(0).choices(range(vocabulary), k=_LONGEST)]
    tokenizer = Tokenizer(
        checkpoint.tokenizer.to_str(), settings.chat_template, settings.special_tokens
    )
    if tokenizer.template is not None:
        tokenizer.template.now = _DATE
    built_in = tomllib.loads(Path(__file__).with_name("calibration.toml").read_text("utf-8"))
    conversations = built_in["conversation"] + [{"turns": [piece]} for piece in pieces(own_text)]
    texts = (encoded(tokenizer, conversation) for conversation in conversations)
    return [[token for token in text if token < vocabulary][:_LONGEST] or [0] for text in texts]


def pieces(text: str) -> list[str]:
    """A few thousand tokens' worth, spread evenly over it."""
    step = max(_PIECE_CHARACTERS, -(-len(text) // _MOST_PIECES))
    return [text[at : at + _PIECE_CHARACTERS] for at in range(0, len(text), step)]


def encoded(tokenizer: Tokenizer, conversation: Conversation) -> list[int]:
    tools = [
        Tool(tool["name"], tool["description"], tool["parameters"], strict=False)
        for tool in conversation.get("tools", [])
    ]
    if not conversation.get("plain"):
        with contextlib.suppress(KapitsaError):  # a model may have no template, or a fussy one
            return tokenizer.encode_chat(_messages(conversation), {}, tools).ids
    turns = conversation["turns"]
    return tokenizer.encode("\n\n".join(t if isinstance(t, str) else json.dumps(t) for t in turns))


def _messages(conversation: Conversation) -> list[dict[str, Any]]:
    """Every second turn is the assistant's: a text or a call. A call's result follows it."""
    system = conversation.get("system")
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    for at, turn in enumerate(conversation["turns"]):
        if isinstance(turn, dict):
            call = {"id": f"call{at:05}", "type": "function", "function": turn}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        elif messages and "tool_calls" in messages[-1]:
            messages.append({"role": "tool", "tool_call_id": f"call{at - 1:05}", "content": turn})
        else:
            messages.append({"role": "assistant" if at % 2 else "user", "content": turn})
    return messages
