"""Models from the Hugging Face hub, kept in its own cache.

A complete download is used as it is, without asking the network.
"""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from kapitsa._base.errors import KapitsaError, UnknownModelError, notice, one_line
from kapitsa._base.home import main_marker
from kapitsa._base.model_names import mtp_files
from kapitsa._base.progress import hint
from kapitsa._formats import lora
from kapitsa._formats.config import Config
from kapitsa._formats.folder import (
    ADAPTER_CONFIG,
    INDEX,
    SMALL_FILES,
    TEKKEN,
    choose_weights,
    model_safetensors,
    read_json,
    weight_files,
)
from kapitsa._formats.gguf.container import part_names
from kapitsa._formats.settings import read_chat_template
from kapitsa._loading import hub_names, preflight
from kapitsa._loading.hub_names import HubName
from kapitsa._loading.remote import RemoteReadError, Repository
from kapitsa._models.block.kinds import is_trained_drafter
from kapitsa._models.checkpoint import check_config

_USUAL_FILES = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")
_TEMPLATE = "chat_template.jinja"
_ANNOUNCED_BYTES = 10**9

Finder = Callable[[Path], Path | None]  # what is wanted, if this snapshot has all of it


def fetch(
    name: str, precision: Callable[[Path], str] = lambda _: "q4", needs_text: bool = False
) -> Path:
    """The model's folder, its first GGUF file, or the folder of an adapter that is on its own.

    `precision` says what the model in a folder will be converted to, given its config alone.
    With `needs_text`, one that has no usable tokenizer is refused before its weights are fetched.
    """
    wanted = _parsed(name)
    if wanted.quant:
        return _fetch(wanted, partial(_gguf_in, wanted.quant), _download_gguf)
    download = partial(_download_model, precision=precision, needs_text=needs_text)
    return _fetch(wanted, _model_in, download, partial(_unsettled, wanted.repo))


def fetch_adapter(name: str) -> Path:
    return _fetch(_parsed(name), _adapter_in, _download_adapter)


def fetch_part(name: str, find: Finder, download: Callable[[Repository], Path]) -> Path:
    """For a caller that chooses the files itself."""
    return _fetch(_parsed(name), find, download)


def fetch_mtp_file(name: HubName) -> Path | None:
    """The MTP head of a GGUF model, if the repository has it in a file of its own. The hub is asked
    once: its cache also notes a file that is absent."""
    model = fetch(str(name))
    snapshot = next(folder for folder in model.parents if folder.parent.name == "snapshots")
    if found := mtp_files(model.name, _files_in(snapshot)):
        return snapshot / found[0]
    usual = f"mtp-{model.name}"
    if constants.HF_HUB_OFFLINE or try_to_load_from_cache(name.repo, usual, revision=snapshot.name):
        return None

    def download(repository: Repository) -> Path:
        file = next(iter(mtp_files(model.name, repository.files)), usual)
        with contextlib.suppress(RemoteEntryNotFoundError):
            _download_weights(repository, [file])
        return snapshot / file

    head = _fetch(name._replace(revision=snapshot.name), lambda _: None, download)
    return head if head.is_file() else None


def _parsed(name: str) -> HubName:
    if (parsed := hub_names.parse(name)) is None:
        raise KapitsaError(f"{name} is not a hub id")
    return parsed


def _fetch(
    name: HubName,
    find: Finder,
    download: Callable[[Repository], Path],
    lacks: Callable[[Path], list[str]] = lambda _: [],
) -> Path:
    named, *others = _snapshots(name)
    cached = find(named)
    if cached is not None:
        _note_main(name)
        if not lacks(cached):
            return cached
    try:
        fetched = download(Repository(name))
    except KapitsaError:
        raise
    except Exception as error:  # the hub's client passes on those of its HTTP library, too
        if cached is not None:
            return cached
        for snapshot in others:
            if found := find(snapshot):
                notice(f"using commit {snapshot.name[:8]} of {name}, because {_reason(error)}")
                return found
        raise (KapitsaError if isinstance(error, GatedRepoError) else UnknownModelError)(
            f"{name} is not a folder here, and cannot be downloaded: {_reason(error)}"
        ) from None
    _note_main(name)
    return fetched


def _note_main(name: HubName) -> None:
    """The hub's cache knows only where the branch is now."""
    marker = main_marker(name.repo, _snapshots(name)[0].name)
    with contextlib.suppress(OSError):
        if name.revision is None and not marker.exists():
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()


def _snapshots(name: HubName) -> list[Path]:
    """The revision's own, which may not exist. Then, if none was named, those that were once the
    main branch, the latest first."""
    root = Path(constants.HF_HUB_CACHE, f"models--{name.repo.replace('/', '--')}")
    commit = name.revision or "main"
    with contextlib.suppress(OSError, ValueError):
        commit = (root / "refs" / commit).read_text().strip()
    others = [] if name.revision else root.glob("snapshots/*")
    markers = {path: main_marker(name.repo, path.name) for path in others}
    dates = {path: file.stat().st_mtime for path, file in markers.items() if os.path.exists(file)}  # noqa: PTH110
    return [root / "snapshots" / commit, *sorted(dates, key=lambda path: -dates[path])]


def _reason(error: BaseException) -> str:
    if isinstance(error, RemoteReadError) and error.__cause__:
        return _reason(error.__cause__)
    if isinstance(error, GatedRepoError):
        return "it is gated: accept its terms on the hub, and run `hf auth login`"
    if isinstance(error, RepositoryNotFoundError):
        return "the hub has no such model, or it is private and needs `hf auth login`"
    if isinstance(error, RevisionNotFoundError):
        return "it has no such branch, tag or commit"
    if "Timeout" in type(error).__name__:
        return f"the hub did not answer in {constants.HF_HUB_ETAG_TIMEOUT} s (HF_HUB_ETAG_TIMEOUT)"
    return one_line(error)


def _files_in(snapshot: Path) -> list[str]:
    return [str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()]


def _download_weights(repository: Repository, files: list[str]) -> list[Path]:
    total = sum(repository.size(file) for file in files if file in repository.files)
    if total > _ANNOUNCED_BYTES:
        hint(f"downloading {total / 1e9:.1f} GB from {repository.name.repo}")
    return [repository.download(file) for file in files]


def _gguf_in(quant: str, snapshot: Path) -> Path | None:
    here = _files_in(snapshot)
    found = hub_names.matching_gguf(here, quant)
    whole = len(found) == 1 and set(part_names(found[0])) <= set(here)
    return snapshot / found[0] if whole else None


def _gguf_choices(repository: Repository) -> str:
    files, name = repository.files, repository.name._replace(quant="QUANT")
    quants = sorted(hub_names.short_name(files, model) for model in hub_names.gguf_models(files))
    return f"; load {name}, with one of {', '.join(quants)}" if quants else ""


def _download_gguf(repository: Repository) -> Path:
    repo, _, quant = repository.name
    found = hub_names.matching_gguf(repository.files, quant or "")
    if len(found) > 1:
        raise KapitsaError(f"{repo} has several {quant} files: name one of {', '.join(found)}")
    if not found:
        raise KapitsaError(f"{repo} has no {quant} GGUF file{_gguf_choices(repository)}")
    preflight.check_gguf_model(repository, found[0])
    return _download_weights(repository, part_names(found[0]))[0]


def _unsettled(repo: str, folder: Path) -> list[str]:
    """Files that are neither here nor known to be absent. Another program may have skipped them."""
    if not (folder / "config.json").exists():  # an adapter
        return []
    wanted = [*_USUAL_FILES] if read_chat_template(folder) else [*_USUAL_FILES, _TEMPLATE]
    if "stral" in str(read_json(folder / "config.json").get("model_type")):
        wanted.append(TEKKEN)
    return [name for name in wanted if not try_to_load_from_cache(repo, name, revision=folder.name)]


def _model_in(snapshot: Path) -> Path | None:
    if not (snapshot / "config.json").exists():
        return _adapter_in(snapshot)
    try:
        weight_files(snapshot)
    except KapitsaError:
        return None
    return snapshot


def _download_model(
    repository: Repository, precision: Callable[[Path], str], needs_text: bool
) -> Path:
    repo, names = repository.name.repo, repository.files
    if not model_safetensors(names):
        if choices := _gguf_choices(repository):
            raise KapitsaError(f"{repo} has GGUF files{choices}")
        if ADAPTER_CONFIG in names:
            return _download_adapter(repository)
    if "config.json" not in names:
        raise KapitsaError(f"{repo} has no config.json{_gguf_choices(repository)}")
    folder = repository.download("config.json").parent
    check_config(config := read_json(folder / "config.json"))
    weights = choose_weights(repo, names, lambda: repository.download(INDEX), on_hub=True)
    absent = [name for name in weights if not (folder / name).exists()]
    if absent:
        preflight.check_safetensors(repository, weights, Config(config), precision(folder))

    _download_small_files(repository)
    for name in _unsettled(repo, folder):
        with contextlib.suppress(RemoteEntryNotFoundError):  # the cache notes that it is absent
            repository.download(name)
    if absent and needs_text and not is_trained_drafter(config):
        preflight.check_tokenizer(repository, folder)
    _download_weights(repository, absent)  # last, so that having them means having the rest
    return folder


def _download_small_files(repository: Repository) -> None:
    for name in (*SMALL_FILES, ADAPTER_CONFIG):
        if name in repository.files:
            repository.download(name)


def _adapter_in(snapshot: Path) -> Path | None:
    has_weights = any((snapshot / name).exists() for name in lora.WEIGHTS)
    return snapshot if has_weights and (snapshot / ADAPTER_CONFIG).exists() else None


def _download_adapter(repository: Repository) -> Path:
    weights = lora.weights_among(str(repository.name), repository.files)
    _download_small_files(repository)
    return repository.download(weights).parent
