"""Where converted models and learned budgets are kept. No prompt or reply is ever written there."""

import hashlib
import json
import os
from pathlib import Path

import platformdirs


def home() -> Path:
    chosen = os.environ.get("KAPITSA_HOME")
    if not chosen:
        return platformdirs.user_cache_path("kapitsa")
    return Path(os.path.expanduser(chosen)).absolute()  # noqa: PTH111  (Path's can raise)


def digest(*parts: object) -> str:
    """A short name for these JSON values."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]
