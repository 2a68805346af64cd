"""Builds an explanation's page: one file, which loads nothing and runs only its own script."""

import base64
import hashlib
import json
from dataclasses import asdict
from importlib import resources
from string import Template

from kapitsa._cli.explain.data import Explanation


def render_page(explanation: Explanation) -> str:
    style, script = _asset("page.css"), _asset("page.js")
    policy = f"default-src 'none'; style-src {_allowed(style)}; script-src {_allowed(script)}"
    content = asdict(explanation) | {"proposers": list(explanation.proposers.items())}
    # Without a "<", no token can close the element that holds the data.
    data = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    return Template(_asset("page.html")).substitute(
        policy=policy, style=style, script=script, data=data
    )


def _asset(name: str) -> str:
    return (resources.files("kapitsa._cli.explain") / name).read_text("utf-8")


def _allowed(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
