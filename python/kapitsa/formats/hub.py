"""Models from the Hugging Face hub, kept in its own cache."""

import contextlib
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError, RepositoryNotFoundError

from kapitsa._errors import KapitsaError, one_line
from kapitsa.formats.folder import INDEX, SMALL_FILES, choose_weights, read_json, weight_files
from kapitsa.formats.settings import read_chat_template
from kapitsa.models import map_model

_USUAL_FILES = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")
_TEMPLATE = "chat_template.jinja"


def fetch(repo: str) -> Path:
    """The model's folder. A complete download is used as it is, without asking the network."""
    cached = _cached_weights(repo)
    if cached is not None and not _unsettled(repo, cached):
        return cached
    try:
        return _download(repo)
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
    names = HfApi().list_repo_files(repo)
    if "config.json" not in names:
        gguf = any(name.endswith(".gguf") for name in names)
        raise KapitsaError(f"{repo} has no config.json{'; GGUF is not supported' if gguf else ''}")
    folder = Path(hf_hub_download(repo, "config.json")).parent
    map_model(read_json(folder / "config.json"))  # refuse it before gigabytes have arrived

    def download(name: str) -> Path:
        """From the config's commit, whatever is pushed meanwhile."""
        return Path(hf_hub_download(repo, name, revision=folder.name))

    weights = choose_weights(repo, names, lambda: download(INDEX))
    for name in SMALL_FILES:
        if name in names:
            download(name)
    for name in _unsettled(repo, folder):
        with contextlib.suppress(RemoteEntryNotFoundError):  # the cache notes that it is absent
            download(name)
    for name in weights:  # last, so that having them means having the rest
        download(name)
    return folder
