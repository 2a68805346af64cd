"""The pre-tokenizers that belong to no one family, by their names in GGUF files.

tekken and gpt-4o follow the patterns of their own tokenizers, which llama.cpp approximates.
"""

from kapitsa._formats.gguf.vocabulary import PreTokenizer, word_pattern

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased_words(ending: str, number: str) -> str:
    """A word also ends where lower case turns to upper."""
    caseless = r"\p{Lm}\p{Lo}\p{M}"
    upper, lower = rf"[\p{{Lu}}\p{{Lt}}{caseless}]", rf"[\p{{Ll}}{caseless}]"
    bodies = (f"{upper}*{lower}+", f"{upper}+{lower}*")
    words = [rf"[^\r\n\p{{L}}\p{{N}}]?{body}{ending}" for body in bodies]
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_TEKKEN = PreTokenizer(_cased_words("", r"\p{N}"), whole_words=True, start_token=True)
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# BLOOM's: all between spaces and the marks of a few scripts.
_BLOOM_WORDS = r" ?[^(\s|.,!?\x{2026}\x{3002}\x{FF0C}\x{3001}\x{964}\x{6D4}\x{60C})]+"

_DEEPSEEK_SCRIPTS = r"[\x{0800}-\x{9FA5}\x{AC00}-\x{D7FF}]+"
# Letters with a case, less lower-case Armenian and Georgian, and rare or mathematical ones.
_DEEPSEEK_LETTERS = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8A}\x{2D00}-\x{2D2D}"
    r"\x{A790}-\x{AB68}\x{10570}-\x{105BC}\x{10D50}-\x{10D85}\x{16E40}-\x{1DF2A}]]"
)
_DEEPSEEK_MARKS = r"[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]"
_DEEPSEEK_V3_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+",
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r" ?[\p{P}\p{S}]+[\r\n]*",
    _SPACES,
)

_NAMES = {
    ("tekken", "pixtral"): _TEKKEN,
    # Its own tokenizer.json takes whole words, as tiktoken does.
    ("gpt-4o",): PreTokenizer(_cased_words(_CONTRACTION, r"\p{N}{1,3}"), whole_words=True),
    ("falcon3", "midm-2.0"): PreTokenizer(word_pattern(), whole_words=True, start_token=True),
    ("megrez", "stablelm2", "kormo", "f2llmv2"): PreTokenizer(word_pattern(digits=1)),
    ("minicpm5",): PreTokenizer(word_pattern(), whole_words=True, first_cuts=(r"\p{N}{1,3}",)),
    ("poro-chat",): PreTokenizer(_BLOOM_WORDS),
    ("viking",): PreTokenizer(r"\p{N}", first_cuts=(_BLOOM_WORDS,)),
    ("starcoder", "minerva-7b"): PreTokenizer(single_digits=True),
    ("command-r",): PreTokenizer(single_digits=True, nfc=True),
    ("trillion", "mellum", "a.x-4.0"): PreTokenizer(),
    ("mpt", "olmo"): PreTokenizer(nfc=True),
    ("seed-coder",): PreTokenizer(word_pattern(digits=1).replace(r"]+[\r\n]*", r"\r\n]+")),
    ("deepseek-coder",): PreTokenizer(
        r"\p{N}", first_cuts=(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS)
    ),
    ("deepseek-llm",): PreTokenizer(
        r"\p{N}+",
        first_cuts=(
            r"[\r\n]",
            rf"\s?{_DEEPSEEK_LETTERS}+",
            rf"\s?{_DEEPSEEK_MARKS}+",
            r"\s+$",
            _DEEPSEEK_SCRIPTS,
        ),
    ),
    ("deepseek-v3",): PreTokenizer(
        "|".join(_DEEPSEEK_V3_WORDS),
        first_cuts=(r"\p{N}{1,3}", r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+"),
    ),
}
COMMON = {name: scheme for names, scheme in _NAMES.items() for name in names}
