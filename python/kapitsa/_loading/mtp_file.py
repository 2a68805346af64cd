"""Finds an MTP head that lies beside a GGUF model, in a file of its own."""

from kapitsa._base.errors import KapitsaError, notice
from kapitsa._base.home import expand
from kapitsa._base.model_names import mtp_files
from kapitsa._loading import hub
from kapitsa._loading.source import hub_name


def find_mtp_file(name: str) -> str | None:
    """`name` is what the model was loaded by. A head on the hub is fetched."""
    try:
        if (on_hub := hub_name(name)) and on_hub.quant:
            head = hub.fetch_mtp_file(on_hub)
            return None if head is None else str(head)
        path = expand(name)
        if path.suffix.lower() != ".gguf":
            return None
        found = mtp_files(path.name, [each.name for each in path.parent.iterdir()])
        return str(path.parent / found[0]) if found else None
    except (KapitsaError, OSError) as error:
        notice(f"cannot look for an MTP head beside {name}: {error}")
        return None
