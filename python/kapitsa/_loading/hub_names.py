"""The ways in which people name a model on the hub, and a file among its GGUF files."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote

from kapitsa._formats.gguf.container import PART, part_names

_SITE = re.compile(r"(https?://)?(www\.)?(huggingface\.co|hf\.co)/|hf://", re.IGNORECASE)
_REPO, _QUANT, _REVISION = r"(?:\w[\w.-]*/)?\w[\w.-]*", r"\w[\w./+-]*", r"\w[\w./%-]*"
_ID = re.compile(rf"({_REPO})(?:@({_REVISION}))?(?::({_QUANT}))?(?:@({_REVISION}))?", re.ASCII)
_PAGE = re.compile(
    rf"({_REPO})/(tree|blob|resolve|raw|commit)/(refs/pr/\d+|\w[\w.%-]*)(?:/(.*))?", re.ASCII
)
# Files that go with a model: its vision projector, and its drafters.
_SIDECAR = re.compile(r"mmproj|(^|/)(mtp|dflash\d?|dspark|eagle3)[-_./]", re.IGNORECASE)
_QUANT_TAG = re.compile(
    r"(?<![a-z0-9])((?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]{1,3})*|B?F16|F32|MXFP4(?:_MOE)?))(?![a-z0-9])",
    re.IGNORECASE,
)


class HubName(NamedTuple):
    repo: str
    revision: str | None = None  # None is the main branch
    quant: str | None = None  # the kind or the name of a GGUF file

    def __str__(self) -> str:
        """One spelling for all the ways to name it."""
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return self.repo + revision + (f":{self.quant}" if self.quant else "")


def parse(name: str) -> HubName | None:
    """From `id`, with `@revision` or `:quant`, or from the address of its page or of a file's."""
    if site := _SITE.match(name):
        name, _, query = name[site.end() :].partition("#")[0].partition("?")
        name, shown = name.rstrip("/"), parse_qs(query).get("show_file_info", [""])[0]
        if page := _PAGE.fullmatch(name):
            path = shown or unquote(page[4] or "")
            is_quant = path.lower().endswith(".gguf") or page[2] == "tree" or "/" in path
            return _named(page[1], page[3], path if is_quant else None)
        name += f":{shown}" * shown.lower().endswith(".gguf")
    match = _ID.fullmatch(name)
    if not match or (match[2] and match[4]):
        return None
    if not (site or match[3]) and name.lower().endswith((".gguf", ".kap")):
        return None  # a file that is not there
    return _named(match[1], match[2] or match[4], match[3])


def _named(repo: str, revision: str | None, quant: str | None) -> HubName:
    return HubName(
        repo, unquote(revision) if revision not in (None, "main") else None, quant or None
    )


def _stem(name: str) -> str:
    return re.sub(r"\.gguf$", "", PART.sub("", name), flags=re.IGNORECASE)


def _first_parts(names: Iterable[str]) -> list[str]:
    return sorted({part_names(name)[0] for name in names if name.lower().endswith(".gguf")})


def gguf_models(names: Iterable[str]) -> list[str]:
    """The first file of each. An importance matrix is no model, but may be named in one's name."""
    return [
        name
        for name in _first_parts(names)
        if not _SIDECAR.search(name) and ("imatrix" not in name.lower() or _QUANT_TAG.search(name))
    ]


def matching_gguf(names: Iterable[str], quant: str) -> list[str]:
    """The first file of each model that may be meant. Only its whole name finds a sidecar."""
    names, wanted = list(names), _stem(quant)
    if exact := [name for name in _first_parts(names) if _stem(name) == wanted]:
        return exact
    for ending in ("$", r"[-.]|_imat"):  # as in X-Q5_K_M-imat, but Q6_K is not Q6_K_L
        pattern = re.compile(rf"(^|[-._/]){re.escape(wanted)}({ending})", re.IGNORECASE)
        if found := [name for name in gguf_models(names) if pattern.search(_stem(name))]:
            # Of X-Q4_K_M and its variant X-UD-Q4_K_M, the plain one is meant.
            plain = [
                name for name in found if all(_words(name) < _words(o) for o in found if o != name)
            ]
            return plain or found
    return []


def _words(name: str) -> set[str]:
    return set(re.split(r"[-./]", _stem(name).lower()))


def short_name(names: Iterable[str], model: str) -> str:
    """The briefest `:quant` that means this one."""
    names = list(names)
    tags = _QUANT_TAG.findall(model)[-1:]
    tries = [*(tag.removeprefix("UD-") for tag in tags), *tags, PurePosixPath(model).name]
    return next((quant for quant in tries if matching_gguf(names, quant) == [model]), model)
