"""List the models that are downloaded or converted, with their sizes."""

import argparse
from collections.abc import Iterable

from kapitsa._base.terminal import say, visible
from kapitsa._cli.table import format_table
from kapitsa._core import format_size
from kapitsa._loading.inventory import LocalModel, local_models


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def main(arguments: argparse.Namespace) -> int:
    models = local_models().values()
    say(listing(models) if models else "there are no models here: `kapitsa pull MODEL` gets one")
    return 0


def listing(models: Iterable[LocalModel]) -> str:
    items = []
    for model in models:
        if (whole := model.download) is not None:
            parts = [whole] if whole.name.quant or whole.name.revision else whole.by_quant()
            items += [(str(part.name), "download", part.size) for part in parts]
        items += [(name, f"converted, {each.kind}", each.size) for name, each in model.conversions]
    items.append(("in all", "", sum(size for _, _, size in items)))
    rows = [[visible(name, keep=""), kind, format_size(size)] for name, kind, size in items]
    return format_table([["name", "kind", "size"], *rows])
