"""Keeps a JSON schema within what llguidance can compile. It recurses without a limit of its own,
and a stack that overflows ends the process."""

import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

from kapitsa._base.errors import SchemaError

MOST_CHARACTERS = 1 << 19
MOST_DEPTH = 500
MOST_PROPERTIES = 1000  # of one object; the time to compile it grows with their square
MOST_MULTIPLE = 10**5  # without its decimal point; the automaton has a state for each remainder

_WIDEST_BOUND = 2**63 - 1024  # the last double below 2**63
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_VALUES = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")

Graph = dict[int, set[int]]


def fit(schema: dict[str, Any]) -> None:
    """Refuses a schema that is beyond a limit, and narrows the bounds of its numbers, in place."""
    if (depth := _depth(schema)) > MOST_DEPTH:
        raise SchemaError(
            f"the schema is too deep: {depth} levels through references, of {MOST_DEPTH} at most"
        )
    for part, _ in _parts(schema, definitions=True):
        properties, multiple = part.get("properties"), part.get("multipleOf")
        if isinstance(properties, dict) and len(properties) > MOST_PROPERTIES:
            raise SchemaError(f"an object in the schema has more than {MOST_PROPERTIES} properties")
        if isinstance(multiple, int | float) and _digits(multiple) > MOST_MULTIPLE:
            raise SchemaError(f"the schema's multipleOf {multiple} is above {MOST_MULTIPLE}")
        for key in _BOUNDS:
            bound = part.get(key)
            outwards = -1 if "inimum" in key else 1  # only a move inwards keeps the schema true
            if isinstance(bound, int | float) and outwards * bound > _WIDEST_BOUND:
                part[key] = outwards * _WIDEST_BOUND


def _digits(number: float) -> Decimal:
    exact = abs(Decimal(repr(+number)))
    return exact.scaleb(-min(0, int(exact.normalize().as_tuple().exponent)))


def _parts(schema: object, definitions: bool) -> Iterator[tuple[dict[str, Any], int]]:
    """The schemas written inside this one, each with its level."""
    waiting = [(schema, 1)]
    while waiting:
        item, level = waiting.pop()
        if isinstance(item, list):
            waiting += [(inner, level) for inner in item]
        elif isinstance(item, dict):
            yield item, level
            for key, inner in item.items():
                if key in _VALUES or (not definitions and key in ("$defs", "definitions")):
                    continue
                named = key in _BY_NAME and isinstance(inner, dict)
                waiting.append((list(inner.values()) if named else inner, level + 1))


def _target(root: object, reference: str) -> object:
    """None unless it is a JSON pointer that leads somewhere."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(root, list):
            root = (
                root[int(step)]
                if re.fullmatch(r"\d{1,9}", step) and int(step) < len(root)
                else None
            )
        else:
            root = (
                root.get(step.replace("~1", "/").replace("~0", "~"))
                if isinstance(root, dict)
                else None
            )
    return root


def _depth(schema: dict[str, Any]) -> int:
    """The most levels that can be passed without entering a definition twice, or a bound on it."""
    levels: dict[int, int] = {}
    graph: Graph = {}
    waiting: list[object] = [schema]
    rebased = any("$id" in part for part, level in _parts(schema, True) if level > 1)
    while waiting:
        if id(item := waiting.pop()) in graph:
            continue
        parts = list(_parts(item, definitions=False))
        references = {part["$ref"] for part, _ in parts if isinstance(part.get("$ref"), str)}
        targets = [_target(schema, reference) for reference in references]
        if None in targets or (rebased and targets):  # then any reference may lead to any other
            every = list(_parts(schema, definitions=True))
            return (1 + sum("$ref" in part for part, _ in every)) * max(level for _, level in every)
        levels[id(item)] = max((level for _, level in parts), default=1)
        graph[id(item)] = set(map(id, targets)) - {id(item)}
        waiting += targets
    return _longest_path(graph, levels)


def _longest_path(graph: Graph, weights: dict[int, int]) -> int:
    """Exact without cycles. Otherwise all that lies on or between them counts as one path."""
    below, graph = _peel(graph, weights)
    above, core = _peel(_reversed(graph), weights)
    return below + above + sum(weights[node] for node in core)


def _reversed(graph: Graph) -> Graph:
    sources: Graph = {node: set() for node in graph}
    for node, targets in graph.items():
        for target in targets:
            sources[target].add(node)
    return sources


def _peel(graph: Graph, weights: dict[int, int]) -> tuple[int, Graph]:
    """Removes the nodes that lead to no cycle. Gives their longest path, and what is left."""
    sources, lengths = _reversed(graph), Counter[int]()
    left = {node: set(targets) for node, targets in graph.items()}
    ready = [node for node, targets in left.items() if not targets]
    for node in ready:
        del left[node]
        lengths[node] = weights[node] + max((lengths[target] for target in graph[node]), default=0)
        for source in sources[node]:
            left[source].remove(node)
            ready += [] if left[source] else [source]
    return max(lengths.values(), default=0), left
