"""Refuses a model on the hub from its files' headers, before its weights are fetched."""

import contextlib
import math
import re
from pathlib import Path
from typing import Any

from kapitsa import _core
from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config
from kapitsa._formats.conventions import Conventions
from kapitsa._formats.folder import NOT_TEXT, TEKKEN
from kapitsa._formats.gguf.container import part_names, read_parts
from kapitsa._formats.safetensors_file import read_header
from kapitsa._formats.tensors import Tensor
from kapitsa._formats.tokenizer_files import read_tokenizer
from kapitsa._loading.hub_names import gguf_models, short_name
from kapitsa._loading.precision import CALIBRATED
from kapitsa._loading.remote import NoRangesError, Repository
from kapitsa._models.gguf import check_gguf

_MOST_TRIED, _MOST_NAMED = 6, 3  # of other files, whose headers take up to 15 MB each
_HOPELESS = re.compile(r"TQ\d", re.IGNORECASE)


def _check_fits(name: object, weight_bytes: int) -> None:
    _core.check_fits(str(name), weight_bytes, _core.usable_memory("/"))


def check_safetensors(
    repository: Repository, files: list[str], config: Config, precision: str
) -> None:
    """The size is a lower bound. It is exact only once the tensors have their places."""
    entries: dict[str, Any] = {}
    try:
        for file in files:
            entries |= read_header(repository.path(file), repository.open)[1]
        size = _least_bytes(entries, config, precision)
    except (NoRangesError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return  # if a header is damaged, the reader of the whole file will say how
    _check_fits(repository.name, size)


def check_tokenizer(repository: Repository, folder: Path) -> None:
    """`folder` has the repository's small files."""
    if read_tokenizer(folder, Conventions()) is None:
        raise KapitsaError(
            f"{repository.name} has neither tokenizer.json nor {TEKKEN}, so it could read no text: "
            f"to use it with token ids, run `hf download {repository.name.repo}` first"
        )


def _least_bytes(entries: dict[str, Any], config: Config, precision: str) -> int:
    kept = precision == "none" or any(
        e["dtype"] in ("U8", "U32", "I8", "I32") for e in entries.values()
    )
    has_embedding = any("embed_tokens." in name for name in entries)
    tied = has_embedding and config.values.get("tie_word_embeddings")
    smallest = CALIBRATED if precision == "q4" else precision
    total = 0
    for name, entry in entries.items():
        if NOT_TEXT.search(name) or ".ngram_embedding." in name or (tied and "lm_head." in name):
            continue
        count, (begin, end) = math.prod(entry["shape"]), entry["data_offsets"]
        if len(entry["shape"]) > 1 and not kept:
            total += count // 64 * _core.tensor_bytes(smallest, 1, 64)
        else:
            total += 4 * count if entry["dtype"] == "F8_E4M3" else end - begin
    return min(int(total), 2**62)


def check_gguf_model(repository: Repository, model: str) -> None:
    """If its types or its size are at fault, names others in the repository that would load."""
    table_bytes = 0
    with contextlib.suppress(NoRangesError):
        try:
            metadata, stored = _header(repository, model)
            table_bytes = _bytes_of(stored, _table_names(stored))
            _check_gguf_fits(repository, model, stored)
        except KapitsaError as error:
            others = ", ".join(map(str, _working(repository, model, table_bytes)))
            raise KapitsaError(
                f"{error}; these would load: {others}" if others else error
            ) from None
        check_gguf(metadata, stored)


def _header(repository: Repository, model: str) -> tuple[Config, dict[str, Tensor]]:
    return read_parts(list(map(repository.path, part_names(model))), repository.open)


def _table_names(stored: dict[str, Tensor]) -> set[str]:
    """Of an n-gram table, which stays on disk. Other per-layer tables are loaded."""
    has_ngrams = any(".ple_key." in name for name in stored)
    return {name for name in stored if has_ngrams and name.startswith("per_layer_")}


def _bytes_of(stored: dict[str, Tensor], names: set[str]) -> int:
    return sum(
        tensor.rows * _core.tensor_bytes(tensor.dtype, 1, min(tensor.shape[-1], 2**30))
        for tensor in map(stored.__getitem__, names)
    )


def _check_gguf_fits(repository: Repository, model: str, stored: dict[str, Tensor]) -> None:
    weights = {n for n in stored if n.startswith(("blk.", "token_embd.", "output.", "per_layer_"))}
    name = repository.name._replace(quant=short_name(repository.files, model))
    _check_fits(name, _bytes_of(stored, weights - _table_names(stored)))


def _working(repository: Repository, refused: str, table_bytes: int) -> list[object]:
    """Those that are nearest to it in size, and that leave room for the context. An n-gram table is
    taken to be the same share of each."""

    def size(model: str) -> int:
        return sum(repository.size(part) for part in part_names(model) if part in repository.files)

    loaded = 1 - table_bytes / max(1, size(refused))
    room = _core.usable_memory("/") * 3 // 4
    others = [name for name in gguf_models(repository.files) if not _HOPELESS.search(name)]
    others = [name for name in others if name != refused and loaded * size(name) <= room]
    found: list[object] = []
    for model in sorted(others, key=lambda name: abs(size(name) - size(refused)))[:_MOST_TRIED]:
        with contextlib.suppress(KapitsaError):
            metadata, stored = _header(repository, model)
            _check_gguf_fits(repository, model, stored)
            check_gguf(metadata, stored)
            found.append(repository.name._replace(quant=short_name(repository.files, model)))
        if len(found) == _MOST_NAMED:
            break
    return found
