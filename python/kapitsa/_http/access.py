"""Who may use the server.

Any web page can make its visitor's browser send requests to a loopback port. Without a key, three
checks keep it out: a browser names the page in Origin, names the page's own domain in Host even if
that resolves to loopback, and sends JSON's content type only after CORS has allowed it.
"""

import hmac
import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from kapitsa._protocol.fields import ApiError, shown


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    origins: tuple[str, ...] = ()  # web pages that may call it, or "*"
    loopback: bool = True  # the address that it listens on

    def check(self, headers: Mapping[str, str], needs_key: bool) -> None:
        if self.api_key is None:
            self._check_browser(headers)
        elif needs_key and not self._has_key(headers, self.api_key):
            raise ApiError("the API key is missing or wrong", 401, code="invalid_api_key")

    def _check_browser(self, headers: Mapping[str, str]) -> None:
        origin = headers.get("origin")
        if origin is not None and not {origin, "*"} & set(self.origins):
            raise ApiError(f"the origin {shown(origin)} is not allowed: see --allow-origin", 403)
        host = headers.get("host", "localhost")
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            name = ""
        if self.loopback and not is_loopback(name):
            raise ApiError(f"the host {shown(host)} is not loopback, so it needs --api-key", 403)

    @staticmethod
    def _has_key(headers: Mapping[str, str], key: str) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [
            headers.get("x-api-key", ""),
            token.strip() if scheme.lower() == "bearer" else "",
        ]
        return any(hmac.compare_digest(text.encode("latin-1"), key.encode()) for text in offered)
