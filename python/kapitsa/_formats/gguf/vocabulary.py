"""A GGUF file's tokenizer, chat template and sampling defaults."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError, one_line
from kapitsa._chat.prompt.template import with_tool_template
from kapitsa._chat.prompt.token_bytes import strips_first_space
from kapitsa._chat.reply.formats import markers
from kapitsa._formats.config import Config
from kapitsa._formats.conventions import Conventions, start_with
from kapitsa._formats.merges import merges_by_rank
from kapitsa._formats.settings import Settings, suppressing

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_ROLES = {"bos": "bos", "eos": "eos", "padding": "pad", "unknown": "unk"}
_TAG = re.compile(r"<.+>|\[.+\]")
_BARRED_TAG = re.compile(r"<[|\uff5c]\w.*[|\uff5c]>")  # no vocabulary has one as a word
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def word_pattern(letters: str = r"\p{L}", digits: int = 3) -> str:
    """How tiktoken's cl100k splits text, with numbers in runs of at most so many digits."""
    return "|".join(
        [
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
            rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+",
            rf"\p{{N}}{{1,{digits}}}" if digits > 1 else r"\p{N}",
            rf" ?[^\s{letters}\p{{N}}]+[\r\n]*",
            r"\s*[\r\n]+",
            r"\s+(?!\S)",
            r"\s+",
        ]
    )


class PreTokenizer(NamedTuple):
    """How text is cut into words. The file gives only the name of the scheme."""

    pattern: str | None = None  # None is GPT-2's
    single_digits: bool = False
    whole_words: bool = False  # a word that is a token skips the merges
    start_token: bool = False  # unless the file says otherwise
    first_cuts: tuple[str, ...] = ()  # patterns that cut the text in turn, before `pattern` does
    nfc: bool = False  # text is composed first, unless the file says otherwise


def read_tokenizer(
    metadata: Config, schemes: Mapping[str, PreTokenizer], conventions: Conventions
) -> Tokenizer | None:
    if metadata.get("tokenizer.ggml.model", "none") in ("none", "no_vocab"):
        return None
    try:
        return _build(metadata, schemes, conventions)
    except KapitsaError:
        raise
    except Exception as error:  # the library raises nothing more specific
        raise KapitsaError(
            f"the tokenizer in {metadata.source} is damaged: {one_line(error)}"
        ) from None


def _typed_tokens(metadata: Config, conventions: Conventions) -> list[tuple[str, int]]:
    """Converters mistype control tokens, and the tags of reasoning and of tool calls."""
    names = metadata.get("tokenizer.ggml.tokens")
    types = metadata.get("tokenizer.ggml.token_type", [_NORMAL] * len(names))
    declared = {names[token] for token in _declared_tokens(metadata) if token < len(names)}
    control = conventions.all_control_tokens | set(filter(_TAG.fullmatch, declared))
    tags = markers(set(names))

    def mended(name: str, role: int) -> int:
        if name in control or (role == _NORMAL and _BARRED_TAG.fullmatch(name)):
            return _CONTROL
        return _USER_DEFINED if name in tags and role in (_NORMAL, _UNUSED) else role

    return [(name, mended(name, role)) for name, role in zip(names, types, strict=True)]


def _token_of(metadata: Config, role: str) -> int | None:
    key = f"tokenizer.ggml.{role}_token_id"
    return checks.integer(key, metadata.get(key), range(2**32)) if key in metadata else None


def _end_tokens(metadata: Config) -> set[int]:
    key = "tokenizer.ggml.eos_token_ids"  # Ollama's
    listed = checks.integers(key, metadata.get(key, []))
    ends = [*listed, *(_token_of(metadata, role) for role in ("eos", "eot", "eom"))]
    return {token for token in ends if token is not None and 0 <= token < 2**31}


def _declared_tokens(metadata: Config) -> set[int]:
    start = _token_of(metadata, "bos")
    return _end_tokens(metadata) | (set() if start is None else {start})


def _build(
    metadata: Config, schemes: Mapping[str, PreTokenizer], conventions: Conventions
) -> Tokenizer:
    tokens = _typed_tokens(metadata, conventions)
    while tokens[-1][1] == _UNUSED:  # they pad the tables, and must never be sampled
        tokens.pop()
    ids = {name: token for token, (name, _) in enumerate(tokens)}

    starts = metadata.values.get("tokenizer.ggml.add_bos_token")
    swallowing: set[str] = set()
    kind = metadata.get("tokenizer.ggml.model")
    if kind == "gpt2":
        tokenizer, usually_starts = _byte_level(metadata, ids, schemes)
    elif kind == "llama":
        space_first = metadata.flag("tokenizer.ggml.add_space_prefix", True)
        listed = metadata.values.get("tokenizer.ggml.merges")
        merges = _listed_merges(metadata) if listed else _scored_merges(metadata, tokens)
        tokenizer = _with_byte_fallback(ids, merges, space_first)
        usually_starts, swallowing = True, _swallowing_space(tokens)
    elif "tokenizer.ggml.merges" in metadata and ids.keys() >= {"▁", "<0x00>", "<0xFF>"}:
        # SentencePiece's alphabet with listed merges. Files call this by their family's name.
        tokenizer, usually_starts = _with_byte_fallback(ids, _listed_merges(metadata), False), True
        starts = True  # which it needs, though early files deny it
    else:
        raise KapitsaError(f"GGUF tokenizer {kind!r} is not supported: use the model's safetensors")
    tokenizer.add_tokens(
        [
            AddedToken(
                name, special=role != _USER_DEFINED, normalized=False, rstrip=name in swallowing
            )
            for name, role in tokens
            if role in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    if usually_starts if starts is None else starts:
        start_with(tokenizer, tokens[metadata.get("tokenizer.ggml.bos_token_id")][0])
    start_with(tokenizer, conventions.start_token)
    return tokenizer


def _listed_merges(metadata: Config) -> list[tuple[str, str]]:
    halves = (merge.split(" ") for merge in metadata.get("tokenizer.ggml.merges"))
    return [(left, right) for left, right in halves]


def _swallowing_space(tokens: list[tuple[str, int]]) -> set[str]:
    """One vocabulary's added tokens take the white space after them, which no file records."""
    added = {name for name, role in tokens if role in (_CONTROL, _USER_DEFINED)}
    known = added >= {"<|assistant|>", "<|end|>", "<|placeholder1|>"}
    return added - {"<unk>", "<s>", "<|endoftext|>"} if known else set()


def _byte_level(
    metadata: Config, ids: dict[str, int], schemes: Mapping[str, PreTokenizer]
) -> tuple[Tokenizer, bool]:
    if (scheme := metadata.get("tokenizer.ggml.pre", "unnamed")) not in schemes:
        raise KapitsaError(
            f"GGUF pre-tokenizer {scheme!r} is not supported: use the model's safetensors, or a "
            f"file with one of {', '.join(schemes)}"
        )
    splitting = schemes[scheme]
    tokenizer = Tokenizer(BPE(ids, _listed_merges(metadata), ignore_merges=splitting.whole_words))
    steps: list[Any] = []
    if splitting.single_digits:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    for pattern in filter(None, (*splitting.first_cuts, splitting.pattern)):
        steps.append(pre_tokenizers.Split(Regex(pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitting.pattern))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    if metadata.flag("tokenizer.ggml.normalizer.nfc", splitting.nfc):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer, splitting.start_token


def _scored_merges(metadata: Config, tokens: list[tuple[str, int]]) -> list[tuple[str, str]]:
    scores = metadata.get("tokenizer.ggml.scores")
    # Text never merges into a control token.
    ids = {name: n for n, (name, role) in enumerate(tokens) if role in (_NORMAL, _USER_DEFINED)}
    # Scores fall along a vocabulary. Where they rise, the converter has written ranks instead.
    steps = [scores[later] - scores[earlier] for earlier, later in pairwise(ids.values())]
    sign = 1 if sum(step > 0 for step in steps) > 0.9 * len(steps) else -1
    return merges_by_rank(sorted(ids, key=lambda name: sign * scores[ids[name]]))


def _with_byte_fallback(
    ids: dict[str, int], merges: list[tuple[str, str]], space_first: bool
) -> Tokenizer:
    """BPE on characters, with a sign for the space, and bytes for those that have no token."""
    tokenizer = Tokenizer(BPE(ids, merges, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", "▁")]
    decoding: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if space_first:
        encoding.insert(0, normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def read_settings(
    metadata: Config, tokenizer: Tokenizer | None, conventions: Conventions
) -> Settings:
    end_tokens = _end_tokens(metadata)
    special_tokens = {}
    if tokenizer is not None:
        added = tokenizer.get_added_tokens_decoder().items()
        end_tokens |= {token for token, entry in added if entry.content in conventions.end_tokens}
        for role, name in _ROLES.items():
            token = _token_of(metadata, role)
            if token is not None and (text := tokenizer.id_to_token(token)):
                special_tokens[f"{name}_token"] = text

    key = "tokenizer.ggml.suppress_tokens"
    defaults = suppressing(key, metadata.values.get(key))
    for short, option in _SAMPLING.items():
        if (key := f"general.sampling.{short}") in metadata.values:
            value = round(checks.real(key, metadata.get(key)), 6)  # it was stored as an f32
            defaults[option] = (
                checks.integer(key, metadata.get(key)) if option == "top_k" else value
            )
    if defaults.get("top_k") == -1:
        del defaults["top_k"]
    keys = ("tokenizer.chat_template", "tokenizer.chat_template.tool_use")
    template = with_tool_template(
        *(checks.text("the chat template", metadata.get(k, "")) for k in keys)
    )
    return Settings(
        end_tokens=sorted(end_tokens),
        defaults=conventions.with_sampling(defaults, template),
        chat_template=template or None,
        special_tokens=special_tokens,
        prefix_space=tokenizer is not None and strips_first_space(tokenizer),
    )
