"""What is kept under KAPITSA_HOME, and by which names. No prompt or reply is ever written there."""

import hashlib
import json
import os
import re
from pathlib import Path

import platformdirs

from kapitsa import _core

# By folder. KAPITSA_HOME may hold the user's own files too, so only these names are ours.
OWN_NAMES = {
    "models": re.compile(
        r"(?P<whole>(?P<label>.*)-(?P<precision>none|q\d|kept)-[0-9a-f]{12}\.kap)(\.lock|\.partial)?"
    ),
    "budgets": re.compile(r"[0-9a-f]{24}\.(budget|\d+-\d+\.partial)"),
    "kv": re.compile(r"[0-9a-f]{24}\.(f16|q8)"),
    "devices": re.compile(r"(kapitsa-[\d.]+|[0-9a-f]{24})\.txt"),
    "revisions": re.compile(r"[0-9a-f]{24}\.main"),
}


def expand(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111  (Path's raises for an unknown user)


def home() -> Path:
    chosen = os.environ.get("KAPITSA_HOME")
    return expand(chosen).absolute() if chosen else platformdirs.user_cache_path("kapitsa")


def own_files(folder: str) -> dict[Path, re.Match[str]]:
    path = home() / folder
    files = sorted(path.iterdir()) if path.is_dir() else []
    plain = (file for file in files if file.is_file() and not file.is_symlink())
    return {file: match for file in plain if (match := OWN_NAMES[folder].fullmatch(file.name))}


def digest(*parts: object) -> str:
    """A short name for these JSON values."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def label_of(model: str) -> str:
    """The end of a hub id or a path, fit for a file's name."""
    return re.sub(r"[^\w.-]", "_", Path(model).name, flags=re.ASCII)[:80]


def model_file(model: str, precision: str) -> Path:
    """Each source and precision has one place, so a changed checkpoint replaces its old file."""
    return home() / "models" / f"{label_of(model)}-{precision}-{digest(model)[:12]}.kap"


def budget_file(*setup: object) -> Path:
    return home() / "budgets" / f"{digest(*setup, _core.VERSION)}.budget"


def main_marker(repo: str, commit: str) -> Path:
    """An empty file, if this commit was once the head of the repository's main branch."""
    return home() / "revisions" / f"{digest(repo, commit)}.main"


def kv_note(*setup: object) -> Path:
    """Without its suffix, which is the type that was chosen."""
    return home() / "kv" / digest(*setup, _core.VERSION)


def device_notes_folder() -> bytes:
    """The core names its file, so that C++ and C programs can share it."""
    return os.fsencode(home() / "devices")
