"""The chat page at `/`. It is the same for every server, and asks the API for all that it shows."""

from dataclasses import dataclass
from string import Template

from kapitsa._base.page import asset, page_parts

_MORE_POLICY = (
    "connect-src 'self'",
    "img-src data:",  # for the empty icon, without which a browser asks for one
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)


@dataclass(frozen=True)
class Page:
    html: str
    headers: dict[str, str]


def chat_page() -> Page:
    parts = page_parts(__name__, "markdown.js", "page.js")
    headers = {
        "content-security-policy": "; ".join((parts["policy"], *_MORE_POLICY)),
        "referrer-policy": "same-origin",
        "x-content-type-options": "nosniff",
        "cache-control": "no-cache",
    }
    return Page(Template(asset(__name__, "page.html")).substitute(parts), headers)
