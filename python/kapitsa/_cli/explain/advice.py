"""What to try when speculation has gained little or nothing on a reply."""

from collections.abc import Iterator

from kapitsa import Reply
from kapitsa._engine.request import Options

_SHORT_REPLY = 32  # tokens
_COSTLY_DRAFTING = 0.4  # of a round


def advice(reply: Reply, options: Options) -> Iterator[str]:
    """`options` include the model's defaults."""
    stats = reply.stats
    drafters = stats.first_choices.keys() - {"prediction"}
    if len(reply.tokens) < _SHORT_REPLY:
        yield "Try a longer reply: the budget needs some rounds to learn what pays."
    if options.get("rows") is not None or options.get("chain"):
        yield "Try it without --rows and --chain, so that the budget chooses each tree."
    if not drafters:
        yield "Try --draft auto, the default: this run had no drafter."
        return
    if drafters == {"context"}:
        yield (
            "Try --draft MODEL, with a trained drafter or a much smaller model of the same family. "
            "The context drafter alone gains only where a reply repeats text, as in edits and code."
        )
    elif stats.draft_s > _COSTLY_DRAFTING * stats.decode_s:
        yield "Try a smaller drafter, or --draft context: drafting takes much of each round."
    else:
        yield "Try a drafter that was trained for this model, or a smaller model of its family."
    if options.get("temperature"):
        yield "Try a lower --temperature, at which the reply is easier to guess."
    if options.get("prediction") is None:
        yield "If you have a text that the reply will resemble, try --prediction FILE."
