"""The tokenizer in a model's folder."""

from pathlib import Path

from tokenizers import Tokenizer

from kapitsa._base.errors import KapitsaError, one_line
from kapitsa._formats.conventions import Conventions, mark_special, start_with
from kapitsa._formats.folder import read_json, read_text
from kapitsa._formats.settings import special_tokens


def read_tokenizer(folder: Path, conventions: Conventions) -> Tokenizer | None:
    path = folder / "tokenizer.json"
    if (text := read_text(path)) is None:
        return None
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # it raises nothing more specific
        raise KapitsaError(f"{path} is damaged: {one_line(error)}") from None
    tokenizer.no_truncation()  # left over from training, these would alter prompts in silence
    tokenizer.no_padding()
    mark_special(tokenizer, conventions.all_control_tokens)
    if read_json(config := folder / "tokenizer_config.json").get("add_bos_token") is True:
        start_with(tokenizer, special_tokens(config).get("bos_token"))
    start_with(tokenizer, conventions.start_token)
    return tokenizer
