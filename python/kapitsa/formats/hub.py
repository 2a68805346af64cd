"""Models from the Hugging Face hub, kept in its own cache."""

from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download, try_to_load_from_cache

from kapitsa._errors import KapitsaError, one_line
from kapitsa.formats.folder import INDEX, SMALL_FILES, choose_weights, read_json, weight_files
from kapitsa.models import map_model

_USUAL_FILES = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")


def fetch(repo: str) -> Path:
    """The model's folder. A complete download is used as it is, without asking the network."""
    cached = _cached_weights(repo)
    if cached is not None and all(try_to_load_from_cache(repo, name) for name in _USUAL_FILES):
        return cached
    try:
        return _download(repo)
    except KapitsaError:
        raise
    except Exception as error:  # the hub's client passes on those of its HTTP library, too
        if cached is not None:
            return cached
        raise KapitsaError(
            f"{repo} is not a folder here, and cannot be downloaded: {one_line(error)}"
        ) from None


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
    weights = choose_weights(repo, names, lambda: Path(hf_hub_download(repo, INDEX)))
    if "config.json" not in names:
        raise KapitsaError(f"{repo} has no config.json")
    folder = Path(hf_hub_download(repo, "config.json")).parent
    map_model(read_json(folder / "config.json"))  # refuse it before gigabytes have arrived

    # The weights come last, so that having them means having the rest.
    for name in [name for name in SMALL_FILES if name in names] + weights:
        hf_hub_download(repo, name)
    return folder
