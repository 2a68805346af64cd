"""What generation returns. Callers may make these, so a new field goes last, with a default."""

from dataclasses import dataclass, field
from typing import Any, Literal

from kapitsa._chat.tools import ToolCall
from kapitsa._engine.kflash import Tree

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Logprob:
    """From the model's own distribution, before bias, penalties, temperature and filters."""

    token: int
    logprob: float
    top: list[tuple[int, float]]
    """The likeliest tokens at this position, with their logprobs, best first."""


@dataclass(frozen=True)
class Round:
    """One pass of the target over a tree. It emits one token for each row of its path."""

    tree: Tree
    draft_probs: list[float]
    """For each row, the highest probability that a drafter gave it, uncalibrated; 1 for row 0."""
    path: list[int]
    seconds: float
    calibrated_probs: list[float]
    """For each row, the budget's estimate that it is accepted if its parent is."""
    proposers: list[list[str]]
    """For each row, the drafters that offered it, or "grammar" if only that forced it."""
    expected: dict[int, float]
    """E(n) for each size that the tree could have had; with `cost_ms`, what the budget chose by."""
    cost_ms: dict[int, float]


@dataclass(frozen=True)
class Stats:
    """Counts and times for one reply. The prompt's pass gives the first token, and is no round."""

    prompt_tokens: int
    cached_tokens: int
    """Prompt tokens that were not computed, because an earlier request had read them."""
    rounds: int
    drafted: int
    accepted: int
    tokenize_s: float
    queue_s: float
    """Time before the first token that went to other requests."""
    prefill_s: float
    ttft_s: float
    """Time to the first token, of which the three above are the parts."""
    decode_s: float
    """Wall time from the first token to the last."""
    draft_s: float
    verify_s: float
    """Replies that share a pass each count all of its time."""
    total_s: float
    no_speculation: str | None
    """Why nothing was drafted, if nothing was."""
    first_choices: dict[str, tuple[int, int]]
    """For each drafter: how often its first choice was right, and how often it was tested."""
    warning: str | None
    """Names the drafters that were almost never right, which usually means a wrong pairing."""
    accepted_prediction_tokens: int = 0
    """Tokens of the prediction that appeared in the reply."""
    rejected_prediction_tokens: int = 0
    """And those that did not. Both are 0 without speculation."""


@dataclass(frozen=True)
class Chunk:
    """What is new in a stream. Its text is whole characters and never the start of a stop string,
    so it may lag behind its tokens."""

    text: str
    reasoning: str
    tokens: list[int]
    logprobs: list[Logprob] | None
    rounds: list[Round]
    finish_reason: FinishReason | None
    """Set in the last chunk only, as are the two below."""
    stats: Stats | None
    stop: str | None
    tool_calls: list[ToolCall] = field(default_factory=list)
    """Those that have become whole."""


@dataclass(frozen=True)
class Reply:
    """The tokens include the one that ended the reply. The text has no end token or stop string."""

    text: str
    reasoning: str
    """What a reasoning model thought before its answer. The tokens cover both."""
    tokens: list[int]
    logprobs: list[Logprob] | None
    rounds: list[Round]
    """Empty unless trace=True."""
    finish_reason: FinishReason
    """It is also "length" if a stop string has cut off a tool call."""
    stats: Stats
    stop: str | None
    """The stop string that ended it, if one did."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """For the caller to run. They are not in the text."""

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, ready to append to the conversation."""
        return message_of(self.text, self.reasoning, self.tool_calls)


def message_of(text: str, reasoning: str, calls: list[ToolCall]) -> dict[str, Any]:
    functions = ((call.id, {"name": call.name, "arguments": call.arguments}) for call in calls)
    listed = [{"id": name, "type": "function", "function": body} for name, body in functions]
    others = {"reasoning_content": reasoning, "tool_calls": listed}
    return {"role": "assistant", "content": text} | {k: v for k, v in others.items() if v}
