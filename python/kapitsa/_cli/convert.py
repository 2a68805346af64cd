"""Write a model or a drafter as a native file."""

import argparse
import os
from pathlib import Path

from kapitsa import KapitsaError
from kapitsa._base.home import expand
from kapitsa._base.progress import status
from kapitsa._cli.prompts import read_text
from kapitsa._core import format_size
from kapitsa._engine.load import QUANTIZATIONS
from kapitsa._loading.native import is_native
from kapitsa._loading.precision import CALIBRATED, native_types
from kapitsa._loading.source import DRAFT_MODEL_PRECISION, Source, native_path
from kapitsa._loading.writing import locked


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub id, id:quant, a folder or a GGUF file")
    add("out", metavar="OUT", help="the file to write, such as model.kap")
    add(
        "--quantize",
        default="auto",
        choices=(*QUANTIZATIONS, DRAFT_MODEL_PRECISION),
        help="auto (default) is q8, or less for a trained drafter, and leaves quantised weights as "
        "they are; q6 suits a draft model",
    )
    add("--adapter", metavar="FOLDER", help="a LoRA adapter to merge in; may be a hub id")
    add(
        "--calibration",
        metavar="FILE",
        help="text like that which q4 will meet; up to 24,000 characters from all over it are "
        "used, and none is stored; - is stdin",
    )


def main(arguments: argparse.Namespace) -> int:
    if not arguments.model:
        raise KapitsaError("MODEL is empty")
    if native_path(arguments.model):
        raise KapitsaError(
            f"{arguments.model} is not a GGUF file; a native file needs no converting"
        )
    out = _destination(arguments.out)
    own_text = _own_text(arguments)
    source = Source(arguments.model, arguments.quantize, adapter=arguments.adapter)
    checkpoint, settings = source.read()
    if own_text and CALIBRATED not in native_types(checkpoint, settings.quantize).values():
        raise KapitsaError(
            f"{arguments.model} has no weights to calibrate: leave out --calibration"
        )
    try:
        with locked(out):
            _refuse_foreign(out)  # again, since a download may have taken long
            source.write(checkpoint, settings, out, own_text, alone=True)
            size = out.stat().st_size
    except OSError as error:
        raise KapitsaError(f"cannot write {out}: {error.strerror}") from None
    weights = "its own weights" if settings.precision == "none" else settings.precision
    status(f"wrote {out}: {format_size(size)}, {weights}")
    return 0


def _own_text(arguments: argparse.Namespace) -> str:
    if arguments.calibration is None:
        return ""
    if arguments.quantize != "q4":
        raise KapitsaError("--calibration does nothing without --quantize q4")
    if not (text := read_text(arguments.calibration).strip()):
        raise KapitsaError(f"{arguments.calibration} holds no text to calibrate on")
    return text


def _destination(name: str) -> Path:
    """Checked before anything is fetched."""
    out = expand(name)
    if out.suffix.lower() in (".gguf", ".safetensors", ".json"):
        raise KapitsaError(f"{out} would pass for another format: end its name with .kap")
    if name.endswith(os.sep) or (out.exists() and not out.is_file()):
        raise KapitsaError(f"{out} is a folder or a device: OUT is a file, such as model.kap")
    if out.is_symlink():  # which stays a link
        out = Path(os.path.realpath(out))
    if not out.parent.is_dir():
        raise KapitsaError(f"cannot write {out}: there is no folder {out.parent}")
    _refuse_foreign(out)
    return out


def _refuse_foreign(out: Path) -> None:
    if out.exists() and out.stat().st_size > 0 and not is_native(out):
        raise KapitsaError(
            f"{out} exists and is not a Kapitsa model file: choose another OUT, or remove it"
        )
