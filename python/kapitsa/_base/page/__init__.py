"""What the chat page and the page of `explain` share. Each is one document, which loads nothing and
runs only its own script."""

import base64
import hashlib
from importlib import resources


def asset(package: str, name: str) -> str:
    return (resources.files(package) / name).read_text("utf-8")


def page_parts(package: str, *scripts: str) -> dict[str, str]:
    """The `style`, the `script` and the content `policy` for a package's page.html."""
    style = asset(__name__, "common.css") + asset(package, "page.css")
    script = asset(__name__, "common.js") + "".join(asset(package, name) for name in scripts)
    policy = f"default-src 'none'; style-src {_allowed(style)}; script-src {_allowed(script)}"
    return {"style": style, "script": script, "policy": policy}


def _allowed(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
