"""Shows a reply as it is made."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from datetime import timedelta
from functools import partial

from rich.progress import BarColumn, MofNCompleteColumn, TextColumn

from kapitsa import Chunk, Reply
from kapitsa._base.progress import progress_bar, status
from kapitsa._base.terminal import say
from kapitsa._engine.job import join
from kapitsa._engine.request import Options, Prompt
from kapitsa._engine.runtime import Runtime

_SECONDS_WORTH_A_BAR = 1


def stream_reply(
    runtime: Runtime, prompt: Prompt, options: Options, chunks: list[Chunk], markdown: bool = False
) -> Reply:
    """Fills `chunks` as it goes, so that an interrupted caller knows what was shown."""
    thinking = False
    with showing_progress(options) as watched:
        job = runtime.prepare(prompt, watched)
        with closing(runtime.stream(job, lazy=False)) as stream, _writer(markdown) as write:
            for chunk in stream:
                chunks.append(chunk)
                thinking = thinking or bool(chunk.reasoning)
                ended = thinking and bool(chunk.text or chunk.finish_reason)
                status(chunk.reasoning, end="\n\n" if ended else "")
                thinking = thinking and not ended
                write(chunk.text)
    reply = join(chunks)
    if not markdown and not reply.text.endswith("\n"):
        say()
    for line in _details(runtime, reply):
        say(line, file=sys.stderr)
    status(statistics_line(reply))
    return reply


def _writer(markdown: bool) -> AbstractContextManager[Callable[[str], None]]:
    if not markdown:
        return nullcontext(partial(say, end=""))
    from kapitsa._cli.markdown import markdown_writer  # which is slow to import

    return markdown_writer()


@contextmanager
def showing_progress(options: Options) -> Iterator[Options]:
    """Gives these options, with which a terminal has a bar while a long prompt is read."""
    if not sys.stderr.isatty():
        yield options
        return
    left = TextColumn("tokens, {task.fields[left]} left")
    bar = progress_bar(
        TextColumn("Reading the prompt"), BarColumn(20), MofNCompleteColumn(), left, transient=True
    )
    task = bar.add_task("", left="")

    def show(done: int, total: int, seconds_left: float) -> None:
        bar.update(task, completed=done, total=total, left=timedelta(seconds=round(seconds_left)))
        if done == total:
            bar.live.stop()
        elif seconds_left > _SECONDS_WORTH_A_BAR:
            bar.start()

    try:
        yield options | {"on_progress": show}
    finally:
        bar.live.stop()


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
