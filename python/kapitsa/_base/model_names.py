"""Which model a hub id or a path names, whatever its format and precision."""

import re

_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])[it]?q\d([-_](\d|k|s|m|l|xl|x?xs|nl)(?![a-z0-9]))*(?![a-z0-9])"
    r"|mxfp4[-_]moe"
)
_PACKAGING = re.compile(
    r"gguf|kap|mlx|hf|models?|snapshots|main|latest|weights|checkpoint|mtp|qat|ud|i1|imatrix|dwq"
    r"|imat|optiq|unsloth|mixed|dynamic|(un)?quantized|none|kept|\d+bits?|b?fp?(8|16|32)"
    r"|(mx|nv)fp[48]|int[48]|\d{5}|of|sha256|blobs|[0-9a-f]{12,}"
)
_MAKERS = ("meta", "google", "openai")
_SIZE = re.compile(r"(?<=[-_])(?:\d+x|[ae])?\d+(?:\.\d+)?[bm](?![a-z0-9])", re.IGNORECASE)


def model_words(name: str) -> list[str]:
    """Of the innermost part of the path that says more than how the model is packaged."""
    if not name.startswith("/"):  # a hub id may end with a revision and a file
        name = re.sub(r"(@[^:@/]*)?[:@][^:@]*$", "", name)
    for part in reversed(re.split(r"[/\\]|--", name.lower())):
        words = re.findall(r"[^\W_]+", _QUANTIZATION.sub("", part))
        if own := [word for word in words if not _PACKAGING.fullmatch(word)]:
            return own
    return []


def is_named(name: str, model: str) -> bool:
    """A copy may have its maker's name in front, as in Maker_Model2-8B."""
    words, wanted = model_words(name), "".join(model_words(model))
    while words and "".join(words) != wanted:
        if words[0] not in _MAKERS and not wanted.startswith(words[0]):
            return False
        words = words[1:]
    return bool(words)


def mtp_files(model_file: str, names: list[str]) -> list[str]:
    """Those of these files that hold the model's MTP head, the best first. llama.cpp's converter
    puts mtp- before the name, and may leave out the size."""

    def words_of(name: str) -> list[str]:
        return [word for word in model_words(name) if word != "assistant"]  # a kind of MTP head

    words = model_words(model_file)
    own = model_file.rpartition("/")[2]
    found = [
        name
        for name in filter(is_mtp_file, names)
        if words_of(_SIZE.sub("", name)) == words_of(_SIZE.sub("", model_file))
        and set(_SIZE.findall(name.lower())) <= set(_SIZE.findall(model_file.lower()))
    ]
    return sorted(
        found,
        key=lambda name: (
            not name.endswith(own),
            words_of(name) != words,
            "q" not in name.lower().rpartition("-")[2],
            name,
        ),
    )


def is_mtp_file(name: str) -> bool:
    return re.search(r"(^|/)mtp-[^/]*\.gguf$", name, re.IGNORECASE) is not None
