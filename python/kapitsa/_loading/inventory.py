"""The models on this machine, downloaded or converted, by the names that users give them."""

import difflib
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from kapitsa._base.errors import KapitsaError
from kapitsa._base.home import expand, label_of
from kapitsa._loading import hub_names
from kapitsa._loading.conversions import Conversion, conversions
from kapitsa._loading.downloads import Download, downloads
from kapitsa._loading.hub_names import HubName

_HUB_FORM = "A hub id has the form owner/model, or owner/model:QUANT for a GGUF file"


@dataclass
class LocalModel:
    download: Download | None = None
    conversions: list[tuple[str, Conversion]] = field(default_factory=list)  # each with its name

    def __bool__(self) -> bool:
        return bool(self.download or self.conversions)


def local_models() -> dict[str, LocalModel]:
    """By repository. A conversion from no download here goes by its label, with its digest if
    another model could be meant by that."""
    stored = conversions()
    models = {each.name.repo: _from_hub(each.name, each, stored) for each in downloads()}
    claimed = {each for model in models.values() for _, each in model.conversions}
    others = defaultdict(list)
    for each in stored:
        if each not in claimed:
            others[each.long_label].append(each)
    labels = [*map(label_of, models), *(group[0].label for group in others.values())]
    for long_label, group in others.items():
        name = group[0].label if labels.count(group[0].label) == 1 else long_label
        models[name] = LocalModel(None, [(name, each) for each in group])
    return models


def find(name: str) -> LocalModel:
    """What was stored for a path, a hub name, or a name from `local_models`. The end of a hub id
    will do if only one has it. It is empty if there is nothing."""
    path, models = expand(name), local_models()
    # As the loader names a folder, and a file.
    sources = (os.path.realpath(path), str(Path(os.path.realpath(path.parent), path.name)))
    own = [(name, each) for each in conversions() if any(map(each.is_from, sources))]
    if own:
        return LocalModel(None, own)
    if name in models and (models[name].download or not os.path.lexists(path)):
        return models[name]
    if os.path.lexists(path) or (wanted := hub_names.parse(name)) is None:
        return LocalModel()
    if "/" not in wanted.repo and wanted.repo not in models:
        found = [key for key, model in models.items() if wanted.repo in _labels(key, model)]
        if len(found) > 1:
            raise KapitsaError(f"{name} may mean several models: give one of {', '.join(found)}")
        wanted = wanted._replace(repo=found[0]) if found else wanted
    return _from_hub(wanted, models.get(wanted.repo, LocalModel()).download, conversions())


def _labels(name: str, model: LocalModel) -> set[str]:
    return {label_of(name)} if model.download else {each.label for _, each in model.conversions}


def _from_hub(wanted: HubName, repo: Download | None, stored: list[Conversion]) -> LocalModel:
    def file_of(quant: str | None) -> str | None:
        """A file has several names."""
        return quant and ((repo and repo.gguf_file(quant)) or quant.lower())

    files = [name for name in (repo.files.values() if repo else ()) if name.endswith(".gguf")]
    own = [
        (str(name), each)
        for each in stored
        if (name := each.hub_name(wanted.repo, files))
        and wanted.revision in (None, name.revision)
        and (wanted.quant is None or file_of(wanted.quant) == file_of(name.quant))
    ]
    return LocalModel(repo and repo.part(wanted), own)


def advice_for(name: str) -> str:
    """For a name that led nowhere: the models here that are spelt much like it."""
    try:
        models = local_models()
    except OSError:
        models = {}
    names = [key for key, model in models.items() if not model.download]
    for model in models.values():
        names += [str(part.name) for part in model.download.by_quant()] if model.download else []
    typed = label_of(name).lower()

    def likeness(known: str) -> float:
        label = label_of(known).lower()
        ratio = difflib.SequenceMatcher(None, typed, label).ratio()
        return ratio + (len(typed) > 2 and typed in label)

    close = sorted(
        (n for n in names if n != name and likeness(n) > 0.6), key=likeness, reverse=True
    )
    return f"Did you mean {' or '.join(close[:3])}? {_HUB_FORM}" if close else _HUB_FORM
