"""Which small model drafts for which target under draft="auto"."""

from kapitsa.models.layout import Spec

# Targets go by their sizes, so that local copies and fine-tunes are recognised too. The vocabulary
# is compared when the drafter loads.
# (layers, hidden, feed-forward, vocabulary): (drafter for base models, drafter for chat models)
_PAIRS = {
    # SmolLM2-1.7B
    (24, 2048, 8192, 49152): ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"),
}


def known_drafter(spec: Spec, chat: bool) -> str | None:
    pair = _PAIRS.get((spec.layers, spec.hidden, spec.feed_forward, spec.vocabulary))
    return None if pair is None else pair[chat]
