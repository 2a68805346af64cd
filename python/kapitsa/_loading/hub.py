"""Models from the Hugging Face hub, kept in its own cache."""

import contextlib
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from huggingface_hub import HfApi, RepoFile, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError, RepositoryNotFoundError

from kapitsa._base.errors import KapitsaError, notice, one_line
from kapitsa._base.model_names import is_mtp_file, mtp_files
from kapitsa._formats.folder import INDEX, SMALL_FILES, choose_weights, read_json, weight_files
from kapitsa._formats.gguf.container import PART, part_names
from kapitsa._formats.settings import read_chat_template
from kapitsa._models.checkpoint import check_config

_USUAL_FILES = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")
_TEMPLATE = "chat_template.jinja"
_ANNOUNCED_BYTES = 10**9


def fetch(repo: str) -> Path:
    """The model's folder. A complete download is used as it is, without asking the network."""
    cached = _cached_weights(repo)
    if cached is not None and not _unsettled(repo, cached):
        return cached
    return _online(repo, lambda: _download(repo), cached)


def fetch_gguf(repo: str, quant: str) -> Path:
    """The first file of the repository's GGUF model of this kind or name."""
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")
    for snapshot in sorted(snapshots.glob("*"), key=lambda path: -path.stat().st_mtime):
        here = [str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()]
        found = _matching_gguf(here, quant)
        if len(found) == 1 and set(part_names(found[0])) <= set(here):
            return snapshot / found[0]
    return _online(repo, lambda: _download_gguf(repo, quant), None)


def fetch_mtp_file(repo: str, quant: str) -> Path | None:
    """The MTP head of that model, if the repository has it in a file of its own. The hub is asked
    once: its cache also notes a file that is absent."""
    model = fetch_gguf(repo, quant)
    snapshot = next(folder for folder in model.parents if folder.parent.name == "snapshots")
    here = [str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()]
    if found := mtp_files(model.name, here):
        return snapshot / found[0]
    usual = f"mtp-{model.name}"
    if constants.HF_HUB_OFFLINE or try_to_load_from_cache(repo, usual, revision=snapshot.name):
        return None

    def download() -> Path:
        names = _sizes(repo)
        name = next(iter(mtp_files(model.name, list(names))), usual)
        _announce(repo, [name], names)
        with contextlib.suppress(RemoteEntryNotFoundError):
            hf_hub_download(repo, name, revision=snapshot.name)
        return snapshot / name

    head = _online(repo, download, None)
    return head if head.is_file() else None


def _sizes(repo: str) -> dict[str, int]:
    """Of the repository's files, by name."""
    entries = HfApi().list_repo_tree(repo, recursive=True)
    return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}


def _announce(repo: str, wanted: Iterable[str], sizes: Mapping[str, int]) -> None:
    missing = (name for name in wanted if not try_to_load_from_cache(repo, name))
    if (total := sum(sizes.get(name, 0) for name in missing)) > _ANNOUNCED_BYTES:
        notice(f"downloading {total / 1e9:.1f} GB from {repo}")


def _gguf_models(names: Iterable[str]) -> list[str]:
    """The first file of each. Projectors, MTP heads and importance matrices are no models."""
    files = (name for name in names if name.lower().endswith(".gguf") and not is_mtp_file(name))
    return sorted({part_names(f)[0] for f in files if not re.search(r"mmproj|imatrix", f, re.I)})


def _matching_gguf(names: Iterable[str], quant: str) -> list[str]:
    ending = re.compile(rf"(^|[-._/]){re.escape(_stem(quant))}$", re.IGNORECASE)
    found = [name for name in _gguf_models(names) if ending.search(_stem(name))]
    # Of X-Q4_K_M and its variant X-UD-Q4_K_M, the plain one is meant.
    shortest = min(map(len, found), default=0)
    return [name for name in found if len(name) == shortest]


def _stem(name: str) -> str:
    return re.sub(r"\.gguf$", "", PART.sub("", name), flags=re.IGNORECASE)


def _gguf_choices(repo: str, names: Iterable[str]) -> str:
    quants = sorted({re.split(r"[-./]", _stem(name))[-1] for name in _gguf_models(names)})
    return f"; load {repo}:QUANT, with one of {', '.join(quants)}" if quants else ""


def _download_gguf(repo: str, quant: str) -> Path:
    names = _sizes(repo)
    found = _matching_gguf(names, quant)
    if len(found) > 1:
        raise KapitsaError(f"{repo} has several {quant} files: name one of {', '.join(found)}")
    if not found:
        raise KapitsaError(f"{repo} has no {quant} GGUF file{_gguf_choices(repo, names)}")
    first, *rest = part_names(found[0])
    _announce(repo, [first, *rest], names)
    path = Path(hf_hub_download(repo, first))
    for name in rest:
        hf_hub_download(repo, name, revision=path.parents[first.count("/")].name)
    return path


def _online(repo: str, download: Callable[[], Path], cached: Path | None) -> Path:
    try:
        return download()
    except KapitsaError:
        raise
    except Exception as error:  # the hub's client passes on those of its HTTP library, too
        if cached is not None:
            return cached
        raise KapitsaError(
            f"{repo} is not a folder here, and cannot be downloaded: {_reason(error)}"
        ) from None


def _reason(error: Exception) -> str:
    if isinstance(error, GatedRepoError):
        return "it is gated: accept its terms on the hub, and run `hf auth login`"
    if isinstance(error, RepositoryNotFoundError):
        return "the hub has no such model, or it is private and needs `hf auth login`"
    return one_line(error)


def _unsettled(repo: str, folder: Path) -> list[str]:
    """Files that are neither here nor known to be absent. Another program may have skipped them."""
    wanted = _USUAL_FILES if read_chat_template(folder) else (*_USUAL_FILES, _TEMPLATE)
    return [name for name in wanted if not try_to_load_from_cache(repo, name, revision=folder.name)]


def _cached_weights(repo: str) -> Path | None:
    config = try_to_load_from_cache(repo, "config.json")
    if not isinstance(config, str):
        return None
    try:
        weight_files(Path(config).parent)
    except KapitsaError:
        return None
    return Path(config).parent


def _download(repo: str) -> Path:
    names = _sizes(repo)
    if "config.json" not in names:
        raise KapitsaError(f"{repo} has no config.json{_gguf_choices(repo, names)}")
    folder = Path(hf_hub_download(repo, "config.json")).parent
    check_config(read_json(folder / "config.json"))  # refuse it before gigabytes have arrived

    def download(name: str) -> Path:
        """From the config's commit, whatever is pushed meanwhile."""
        return Path(hf_hub_download(repo, name, revision=folder.name))

    weights = choose_weights(repo, names, lambda: download(INDEX))
    _announce(repo, weights, names)
    for name in SMALL_FILES:
        if name in names:
            download(name)
    for name in _unsettled(repo, folder):
        with contextlib.suppress(RemoteEntryNotFoundError):  # the cache notes that it is absent
            download(name)
    for name in weights:  # last, so that having them means having the rest
        download(name)
    return folder
