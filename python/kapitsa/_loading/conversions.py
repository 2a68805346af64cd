"""The converted models under KAPITSA_HOME: what there is, where it came from, and its removal."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from kapitsa._base.errors import KapitsaError
from kapitsa._base.home import home, label_of, model_file, own_files
from kapitsa._loading.hub_names import HubName
from kapitsa._loading.native import is_native
from kapitsa._loading.writing import PARTIAL, beside, locked


@dataclass(frozen=True)
class Conversion:
    """Its file's name has only the end of its source's name, and a digest of the whole."""

    path: Path
    label: str
    precision: str

    @property
    def long_label(self) -> str:
        """Tells it from another source with the same label."""
        return f"{self.label}-{self.path.stem.rpartition('-')[2]}"

    @property
    def kind(self) -> str:
        precision = "as published" if self.precision in ("none", "kept") else self.precision
        return precision + ("" if self.path.exists() else ", unfinished")

    @property
    def files(self) -> list[Path]:
        return [self.path, beside(self.path, PARTIAL)]

    @property
    def size(self) -> int:
        return size_of(self.files)

    def is_from(self, source: str) -> bool:
        """`source` is a hub name in its one spelling, or a path without links."""
        return model_file(source, self.precision) == self.path

    def hub_name(self, repo: str, files: Iterable[str] = ()) -> HubName | None:
        """What it was loaded as, if it came from this repository, which has these GGUF files."""
        names = [HubName(repo), *(HubName(repo, None, file) for file in files)]
        rest = self.label.removeprefix(f"{label_of(repo)}_")  # a label has _ for both @ and :
        names += [HubName(repo, None, rest), HubName(repo, rest.replace("_2F", "/"))]
        for mark in re.finditer("_", rest):
            revision, quant = rest[: mark.start()].replace("_2F", "/"), rest[mark.end() :]
            names.append(HubName(repo, revision, quant))
        return next((name for name in names if self.is_from(str(name))), None)

    def remove(self) -> None:
        """Raises BlockingIOError while it is being written. A process that has it loaded keeps its
        copy."""
        with removing(self.label), locked(self.path, wait=False):
            for file in self.files:
                file.unlink(missing_ok=True)


def conversions() -> list[Conversion]:
    found = {file.with_name(match["whole"]): match for file, match in own_files("models").items()}
    return [
        Conversion(path, match["label"], match["precision"])
        for path, match in found.items()
        if is_native(path) or not os.path.lexists(path)  # or else only its name is like ours
    ]


def size_of(files: Iterable[Path]) -> int:
    total = 0
    for file in files:
        with contextlib.suppress(FileNotFoundError):
            total += file.lstat().st_size
    return total


@contextlib.contextmanager
def removing(name: str) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise
    except OSError as error:
        raise KapitsaError(f"cannot remove {name} from {home()}: {error.strerror}") from None
