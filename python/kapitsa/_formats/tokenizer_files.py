"""The tokenizer in a model's folder."""

from pathlib import Path

from tokenizers import Tokenizer

from kapitsa._base.errors import KapitsaError, one_line
from kapitsa._formats.conventions import Conventions, mark_special, start_with
from kapitsa._formats.folder import TEKKEN, read_json, read_text
from kapitsa._formats.settings import special_tokens
from kapitsa._formats.tekken import ROLES, tekken_tokenizer


def _from_tokenizer_json(path: Path) -> Tokenizer | None:
    if (text := read_text(path)) is None:
        return None
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # it raises nothing more specific
        raise KapitsaError(f"{path} is damaged: {one_line(error)}") from None
    tokenizer.no_truncation()  # left over from training, these would alter prompts in silence
    tokenizer.no_padding()
    return tokenizer


def _from_tekken(path: Path, copy: Tokenizer | None) -> Tokenizer | None:
    """A tokenizer.json beside it is a copy, which often splits words by the wrong pattern."""
    if not (tekken := read_json(path)):
        return copy
    try:
        tokenizer = tekken_tokenizer(tekken, copy.get_added_tokens_decoder() if copy else {})
    except Exception as error:
        raise KapitsaError(f"{path} is damaged: {one_line(error)}") from None
    start = tokenizer.token_to_id(ROLES["bos_token"])
    config = read_json(path.with_name("config.json"))
    if config.get("bos_token_id", start) == start or (copy and copy.encode("").ids == [start]):
        start_with(tokenizer, ROLES["bos_token"])
    return tokenizer


def read_tokenizer(folder: Path, conventions: Conventions) -> Tokenizer | None:
    tokenizer = _from_tekken(folder / TEKKEN, _from_tokenizer_json(folder / "tokenizer.json"))
    if tokenizer is None:
        return None
    mark_special(tokenizer, conventions.all_control_tokens)
    if read_json(config := folder / "tokenizer_config.json").get("add_bos_token") is True:
        start_with(tokenizer, special_tokens(config).get("bos_token"))
    start_with(tokenizer, conventions.start_token)
    return tokenizer
