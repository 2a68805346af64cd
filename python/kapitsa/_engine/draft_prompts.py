"""The prompt as a drafter with another vocabulary reads it."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from kapitsa._base.errors import KapitsaError
from kapitsa._chat.prompt.tokenizer import Tokenizer


def draft_prompts(
    tokenizers: Mapping[int, Tokenizer],
    prompt: str | Sequence[Any],
    template_options: Mapping[str, object],
    opening: str = "",
) -> dict[int, list[int]]:
    """By drafter, for a text or for messages. A model guesses best under its own chat template.

    A drafter is left out if its template would fail or drop something, such as the tools. It then
    reads the text of the target's prompt.
    """
    prompts = {}
    for drafter, tokenizer in tokenizers.items():
        with contextlib.suppress(KapitsaError):
            if isinstance(prompt, str):
                prompts[drafter] = tokenizer.encode(prompt)
            elif tokenizer.template is not None:
                known = tokenizer.template.option_names
                options = {
                    name: value
                    for name, value in template_options.items()
                    if name in known or isinstance(value, list)
                }
                prompts[drafter] = tokenizer.encode_chat(prompt, options, opening).ids
    return prompts
