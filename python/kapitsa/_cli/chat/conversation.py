"""The messages of a chat so far, and its next turn."""

import sys
from dataclasses import dataclass
from typing import Any

from kapitsa import Chunk, KapitsaError
from kapitsa._base.errors import PromptTooLongError
from kapitsa._base.terminal import say
from kapitsa._cli.reply import stream_reply
from kapitsa._engine.reply import message_of
from kapitsa._engine.request import Options
from kapitsa._engine.runtime import Runtime

Messages = list[dict[str, Any]]

_WAYS_ON = "type /clear to start over, or run again with a larger --max-context"


@dataclass
class Conversation:
    runtime: Runtime
    options: Options
    messages: Messages
    markdown: bool

    @property
    def system(self) -> Messages:
        """The system message, or nothing."""
        return [message for message in self.messages[:1] if message["role"] == "system"]

    def ask(self, text: str) -> None:
        """Adds the question and its reply, or as much of that as was shown."""
        messages = [*self.messages, {"role": "user", "content": text}]
        chunks: list[Chunk] = []
        try:
            reply = stream_reply(self.runtime, messages, self.options, chunks, self.markdown)
            if reply.stats.prompt_tokens + len(reply.tokens) >= (context := self.runtime.context):
                say(
                    f"kapitsa: the context of {context} tokens is full: {_WAYS_ON}", file=sys.stderr
                )
        except PromptTooLongError as error:
            first = all(message["role"] != "assistant" for message in messages)
            advice = "send a shorter message" if first else _WAYS_ON
            raise KapitsaError(f"{error}; {advice}") from None
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            say("\n[stopped]", file=sys.stderr)
        if chunks:
            answer = "".join(chunk.text for chunk in chunks)
            reasoning = "".join(chunk.reasoning for chunk in chunks)
            self.messages = [*messages, message_of(answer, reasoning, [])]
