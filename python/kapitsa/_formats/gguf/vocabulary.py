"""A GGUF file's tokenizer, chat template and sampling defaults."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    normalizers,
    pre_tokenizers,
    processors,
)
from tokenizers.models import BPE

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError, one_line
from kapitsa._formats.config import Config
from kapitsa._formats.settings import Settings, suppressing
from kapitsa._text.chat import with_tool_template
from kapitsa._text.token_bytes import strips_first_space

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_ROLES = {"bos": "bos", "eos": "eos", "padding": "pad", "unknown": "unk"}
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


def read_tokenizer(metadata: Config, schemes: Mapping[str, PreTokenizer]) -> Tokenizer | None:
    if metadata.get("tokenizer.ggml.model", "none") in ("none", "no_vocab"):
        return None
    try:
        return _build(metadata, schemes)
    except KapitsaError:
        raise
    except Exception as error:  # the library raises nothing more specific
        raise KapitsaError(
            f"the tokenizer in {metadata.source} is damaged: {one_line(error)}"
        ) from None


def _build(metadata: Config, schemes: Mapping[str, PreTokenizer]) -> Tokenizer:
    names = metadata.get("tokenizer.ggml.tokens")
    types = metadata.get("tokenizer.ggml.token_type", [_NORMAL] * len(names))
    tokens = list(zip(names, types, strict=True))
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
        tokenizer = _with_byte_fallback(ids, _scored_merges(metadata, tokens), space_first)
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
        start = metadata.get("tokenizer.ggml.bos_token_id")
        tokenizer.post_processor = processors.TemplateProcessing(
            single="start $A",
            special_tokens=[{"id": "start", "ids": [start], "tokens": [names[start]]}],
        )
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
    # Some models' own tokenizers always do this. llama.cpp and its test vectors go by the file.
    if metadata.flag("tokenizer.ggml.normalizer.nfc"):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer, splitting.start_token


def _scored_merges(metadata: Config, tokens: list[tuple[str, int]]) -> list[tuple[str, str]]:
    """SentencePiece joins the pair that makes the best-scored token, so any split is a merge."""
    scores = metadata.get("tokenizer.ggml.scores")
    # Text never merges into a control token.
    ids = {name: n for n, (name, role) in enumerate(tokens) if role in (_NORMAL, _USER_DEFINED)}
    return [
        (name[:cut], name[cut:])
        for name in sorted(ids, key=lambda name: -scores[ids[name]])
        for cut in range(1, len(name))
        if name[:cut] in ids and name[cut:] in ids
    ]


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
    metadata: Config, tokenizer: Tokenizer | None, end_names: Collection[str]
) -> Settings:
    def token_of(role: str) -> int | None:
        key = f"tokenizer.ggml.{role}_token_id"
        return (
            checks.integer(key, metadata.get(key), range(2**32)) if key in metadata.values else None
        )

    end_tokens = [token_of(role) for role in ("eos", "eot", "eom")]
    special_tokens = {}
    if tokenizer is not None:
        added = tokenizer.get_added_tokens_decoder()
        end_tokens += [token for token, entry in added.items() if entry.content in end_names]
        for role, name in _ROLES.items():
            if (token := token_of(role)) is not None and (text := tokenizer.id_to_token(token)):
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
        end_tokens=sorted({token for token in end_tokens if token is not None and token < 2**31}),
        defaults=defaults,
        chat_template=template or None,
        special_tokens=special_tokens,
        prefix_space=tokenizer is not None and strips_first_space(tokenizer),
    )
