"""Shows a reply as it is made."""

import sys
from contextlib import closing

from kapitsa import Chunk, Reply
from kapitsa._base.terminal import say
from kapitsa._engine.job import join
from kapitsa._engine.request import Options, Prompt
from kapitsa._engine.runtime import Runtime


def stream_reply(runtime: Runtime, prompt: Prompt, options: Options, chunks: list[Chunk]) -> Reply:
    """Fills `chunks` as it goes, so that an interrupted caller knows what was shown."""
    thinking = False
    with closing(runtime.stream(runtime.prepare(prompt, options))) as stream:
        for chunk in stream:
            chunks.append(chunk)
            thinking = thinking or bool(chunk.reasoning)
            ended = thinking and bool(chunk.text or chunk.finish_reason)
            say(chunk.reasoning, end="\n\n" if ended else "", file=sys.stderr)
            thinking = thinking and not ended
            say(chunk.text, end="")
    reply = join(chunks)
    if not reply.text.endswith("\n"):
        say()
    for line in [*_details(runtime, reply), statistics_line(reply)]:
        say(line, file=sys.stderr)
    return reply


def statistics_line(reply: Reply) -> str:
    stats = reply.stats
    decoded = len(reply.tokens) - 1
    parts = [f"{len(reply.tokens)} tokens ({reply.finish_reason})"]
    if decoded and stats.decode_s > 0:
        parts.append(f"{decoded / stats.decode_s:.1f} tok/s")
    if stats.no_speculation is None:
        parts.append(f"{decoded / stats.rounds:.2f} tokens per round")
        parts.append(f"{stats.accepted} of {stats.drafted} drafts accepted")
    else:
        parts.append(f"no drafts: {stats.no_speculation}")
    if stats.warning:
        parts.append(stats.warning)
    cached = f" ({stats.cached_tokens} cached)" if stats.cached_tokens else ""
    parts.append(
        f"{stats.prompt_tokens} prompt tokens{cached}, first token after {stats.ttft_s:.2f} s"
    )
    return f"[{' | '.join(parts)}]"


def _details(runtime: Runtime, reply: Reply) -> list[str]:
    name = runtime.tokenizer.name_of
    lines = [
        f"{name(entry.token):<20} {entry.logprob:8.3f}   "
        + "  ".join(f"{name(token)} {logprob:.3f}" for token, logprob in entry.top)
        for entry in reply.logprobs or ()
    ]
    for number, item in enumerate(reply.rounds, 1):
        accepted = " ".join(name(item.tree.tokens[row]) for row in item.path[1:]) or "nothing"
        took = f"{item.seconds * 1000:.1f} ms"
        lines.append(f"round {number}: {len(item.tree)} rows in {took}, accepted {accepted}")
    return lines
