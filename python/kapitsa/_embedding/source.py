"""Tells an encoder from a language model, fetches it, and reads how its outputs become vectors."""

import json
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError, notice, one_line
from kapitsa._base.home import expand
from kapitsa._formats.config import Config
from kapitsa._formats.folder import read_json
from kapitsa._loading import hub, hub_names
from kapitsa._loading.remote import Repository
from kapitsa._loading.source import hub_name
from kapitsa._loading.stored import stored_model
from kapitsa._models.block.kinds import is_trained_drafter
from kapitsa._models.registry import family_of

POOLINGS = ("mean", "cls", "max", "last")

_ONNX_FILES = ("onnx/model.onnx", "model.onnx")
_RERANKER = "ForSequenceClassification"
_MODULES, _TEXT_SETTINGS = "modules.json", "sentence_bert_config.json"
# In sentence-transformers' two spellings.
_POOLING_NAMES = {
    "mean_tokens": "mean",
    "cls_token": "cls",
    "max_tokens": "max",
    "lasttoken": "last",
}
_POSITIONS_FROM_2 = ("roberta", "xlm-roberta", "camembert", "mpnet")
_USUAL_LENGTH = 512
_UNLIMITED = 10**6  # transformers writes 1e30 for a tokenizer without a limit


@dataclass(frozen=True)
class EncoderSource:
    task: Literal["embed", "rerank"]
    onnx: Path
    tokenizer: Path
    length: int  # the most tokens in one input
    pooling: str = "mean"
    normalize: bool = True
    lower_case: bool = False
    unsupported: str | None = None  # a step after the encoder that only the ONNX file could do


def find_encoder(name: str, pooling: str | None = None) -> EncoderSource | None:
    """None if the name is for the loader of language models, which also words its faults.
    `pooling` serves a model that states none."""
    path, onnx = expand(name), None
    if path.suffix == ".onnx" and os.path.isfile(path):  # noqa: PTH113
        onnx = path.absolute()
        folder = onnx.parents[onnx.parent.name == "onnx"]
    elif (found := _folder_of(name)) is None:
        return None
    else:
        folder, onnx = found, _onnx_in(found)
    config = read_json(folder / "config.json")
    if onnx is None:
        if _is_language_model(config):
            return None
        raise KapitsaError(
            f"{name} is no language model that Kapitsa runs, and for embedding or reranking it "
            f"lacks {_ONNX_FILES[0]}: give a copy that has one, or export it with optimum-cli"
        )
    task: Literal["embed", "rerank"] = "rerank" if _class(config).endswith(_RERANKER) else "embed"
    source = EncoderSource(task, onnx, folder / "tokenizer.json", _length(folder, config))
    if task == "rerank":
        return source
    stated = (
        folder if (folder / _MODULES).exists() else None if pooling else _original(name, config)
    )
    if stated is not None:
        return _with_modules(source, stated)
    if pooling is None:
        notice(f"{name} states no pooling, so its tokens' mean is taken: --pooling sets another")
    return replace(source, pooling=pooling or "mean")


def _class(config: dict[str, Any]) -> str:
    return Config(config).architecture()


def _may_encode(folder: Path) -> bool:
    config = read_json(folder / "config.json")
    if is_trained_drafter(config) or _class(config).endswith("LMHeadModel"):
        return False
    return _class(config).endswith(("Model", "ForMaskedLM", _RERANKER))


def _is_language_model(config: dict[str, Any]) -> bool:
    try:
        family_of(Config(config))
    except KapitsaError:
        return False
    return True


def _onnx_in(folder: Path) -> Path | None:
    return next((folder / name for name in _ONNX_FILES if (folder / name).is_file()), None)


def _having(file: str) -> Callable[[Path], Path | None]:
    return lambda snapshot: snapshot if (snapshot / file).exists() else None


def _folder_of(name: str) -> Path | None:
    if os.path.isdir(path := expand(name)):  # noqa: PTH112
        return path.absolute() if _may_encode(path) else None
    if (parsed := hub_name(name)) is None or parsed.quant or stored_model(name, "auto"):
        return None
    try:
        folder = hub.fetch_part(
            name, _having("config.json"), lambda source: source.download("config.json").parent
        )
    except KapitsaError:
        return None
    return hub.fetch_part(name, _with_weights, _download) if _may_encode(folder) else None


def _with_weights(snapshot: Path) -> Path | None:
    is_language_model = _is_language_model(read_json(snapshot / "config.json"))
    whole = _onnx_in(snapshot) or (is_language_model and any(snapshot.glob("*.safetensors")))
    return snapshot if whole else None


def _module_files(files: Collection[str]) -> list[str]:
    pooling = [file for file in files if file.endswith("_Pooling/config.json")]
    return [file for file in (*pooling, _TEXT_SETTINGS, _MODULES) if file in files]


def _download(repository: Repository) -> Path:
    """The ONNX file comes last, so that having it means having the rest."""
    files, folder = repository.files, repository.download("config.json").parent
    if onnx := next((name for name in _ONNX_FILES if name in files), None):
        tokenizer = [name for name in ("tokenizer.json", "tokenizer_config.json") if name in files]
        weights = [name for name in files if name.startswith((f"{onnx}_data", f"{onnx}.data"))]
        for name in (*tokenizer, *_module_files(files), *weights, onnx):
            repository.download(name)
    return folder


def _original(name: str, config: dict[str, Any]) -> Path | None:
    """An export often leaves out its pooling, and names the model on the hub that has it."""

    def download(repository: Repository) -> Path:
        names = ("config.json", *_module_files(repository.files))
        return [repository.download(file) for file in names][0].parent  # noqa: RUF015

    original = config.get("_name_or_path")
    if not isinstance(original, str) or "/" not in original or not hub_names.parse(original):
        return None
    try:
        return _having(_MODULES)(hub.fetch_part(original, _having(_MODULES), download))
    except KapitsaError as error:
        raise KapitsaError(
            f"{name} leaves its pooling to its original, but {error}; set --pooling to one of "
            f"{', '.join(POOLINGS)}"
        ) from None


def _length(folder: Path, config: dict[str, Any]) -> int:
    positions = config.get("max_position_embeddings") or config.get("n_positions")
    if isinstance(positions, int) and config.get("model_type") in _POSITIONS_FROM_2:
        positions -= 2
    stated = (positions, read_json(folder / "tokenizer_config.json").get("model_max_length"))
    return min((n for n in stated if isinstance(n, int) and n < _UNLIMITED), default=_USUAL_LENGTH)


def _with_modules(source: EncoderSource, folder: Path) -> EncoderSource:
    """As sentence-transformers would run it."""
    try:
        listed = json.loads((folder / _MODULES).read_bytes())
        modules = {entry["type"].rpartition(".")[2]: folder / entry["path"] for entry in listed}
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise KapitsaError(f"cannot read {folder / _MODULES}: {one_line(error)}") from None
    pooling = _pooling(
        read_json(modules["Pooling"] / "config.json") if "Pooling" in modules else {}
    )
    lacking = [
        f"a {kind} module" for kind in modules.keys() - {"Transformer", "Pooling", "Normalize"}
    ]
    lacking += [] if pooling in POOLINGS else [f"the pooling {pooling or 'of a missing file'}"]
    text = read_json(folder / _TEXT_SETTINGS)
    length = checks.integer("max_seq_length", text.get("max_seq_length") or source.length)
    return replace(
        source,
        length=min(length, source.length),
        pooling=pooling,
        normalize="Normalize" in modules,
        lower_case=bool(text.get("do_lower_case")),
        unsupported=min(lacking, default=None),
    )


def _pooling(settings: dict[str, Any]) -> str:
    prefix = "pooling_mode_"
    modes = settings.get("pooling_mode") or [
        key.removeprefix(prefix) for key, on in settings.items() if key.startswith(prefix) and on
    ]
    names = map(str, modes if isinstance(modes, list) else [modes])
    return " and ".join(_POOLING_NAMES.get(name, name) for name in names)
