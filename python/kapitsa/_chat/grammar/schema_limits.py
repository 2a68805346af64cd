"""Keeps a JSON schema within what llguidance can compile. It recurses without a limit of its own,
and a stack that overflows ends the process."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

from kapitsa._base.errors import SchemaError

MOST_CHARACTERS = 1 << 19
MOST_DEPTH = 500
MOST_PROPERTIES = 1000  # of one object; the time to compile it grows with their square
MOST_PATTERNS = 100  # the same
MOST_MULTIPLE = 10**5  # without its decimal point; the automaton has a state for each remainder

_WIDEST_BOUND = 2**63 - 1024  # the last double below 2**63
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_NOT_APPLIED = ("const", "enum", "default", "examples", "$defs", "definitions")
_BY_NAME = ("properties", "patternProperties")
_MERGED = {"$ref", "anyOf", "oneOf"}  # with the keywords beside them
_HOLD_NUMBERS = {"multipleOf", "properties", "additionalProperties", "items", "prefixItems"}
_MOST_ENTRIES = dict.fromkeys(("properties", "required", "const"), MOST_PROPERTIES)
_MOST_ENTRIES["patternProperties"] = MOST_PATTERNS
_MOST_STEPS = 300_000  # of following references; more than the largest schema has parts

Part = tuple[dict[str, Any], int]
Graph = dict[int, set[int]]


def fit(schema: dict[str, Any]) -> None:
    """Refuses a schema that is beyond a limit, and narrows the bounds of its numbers, in place."""
    graph, definitions = _references(schema)
    levels = {key: max(level for _, level in parts) for key, parts in definitions.items()}
    if (depth := _longest_path(graph, levels)) > MOST_DEPTH:
        raise SchemaError(
            f"the schema is too deep: {depth} levels through references, of {MOST_DEPTH} at most"
        )
    parts = [part for listed in definitions.values() for part, _ in listed]
    _check_multiples(parts)
    for part in parts:
        for key, most in _MOST_ENTRIES.items():
            if isinstance(part.get(key), dict | list) and len(part[key]) > most:
                raise SchemaError(f"the schema has more than {most} entries in one {key}")
        for key in _BOUNDS:
            bound = part.get(key)
            outwards = -1 if "inimum" in key else 1  # only a move inwards keeps the schema true
            if isinstance(bound, int | float) and outwards * bound > _WIDEST_BOUND:
                part[key] = outwards * _WIDEST_BOUND
        _check_lowest([part.get(key) for key in (*_BOUNDS, "const", "enum")])


def _check_lowest(values: list[object]) -> None:
    """llguidance negates a negative number in 64 bits, and for -2**63 does so for ever."""
    for value in values:
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int | float) and value < -_WIDEST_BOUND:
            raise SchemaError(f"the schema demands a number below {-_WIDEST_BOUND}")


def _check_multiples(parts: list[dict[str, Any]]) -> None:
    """Where schemas are merged, any of them may have to hold at once."""
    multiples = {
        part.get("multipleOf") for part in parts if type(part.get("multipleOf")) in (int, float)
    }
    digits = [int(_digits(multiple)) or 1 for multiple in multiples]  # type: ignore[arg-type]
    merges = any(
        "allOf" in part
        or "patternProperties" in part
        or (part.keys() & _MERGED and part.keys() & _HOLD_NUMBERS)
        for part in parts
    )
    common = 1
    for number in digits:
        if (common := math.lcm(common if merges else 1, number)) > MOST_MULTIPLE:
            raise SchemaError(f"the schema's multipleOf comes to more than {MOST_MULTIPLE}")


def _digits(number: float) -> Decimal:
    exact = abs(Decimal(repr(+number)))
    return exact.scaleb(-min(0, int(exact.normalize().as_tuple().exponent)))


def _parts(schema: object, skipped: Sequence[str]) -> Iterator[Part]:
    """The schemas written inside this one, each with its level."""
    waiting = [(schema, 1)]
    while waiting:
        item, level = waiting.pop()
        if isinstance(item, list):
            waiting += [(inner, level) for inner in item]
        elif isinstance(item, dict):
            yield item, level
            for key, inner in item.items():
                named = skipped and key in _BY_NAME and isinstance(inner, dict)
                if key not in skipped:
                    waiting.append((list(inner.values()) if named else inner, level + 1))


def target_of(root: object, pointer: str) -> object:
    """None unless it leads somewhere."""
    for step in pointer.split("/")[1:]:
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


def _references(schema: dict[str, Any]) -> tuple[Graph, dict[int, list[Part]]]:
    """The definitions that can be reached: which refer to which, and their parts. A reference may
    lead anywhere, even into an example. If an `$id` could change its meaning, all count."""
    bases, anchors = [schema], defaultdict(list)
    for part, _ in _parts(schema, ()):
        for key in ("$id", "id", "$anchor", "$dynamicAnchor"):
            if isinstance(name := part.get(key), str):
                anchors[unquote(name).rpartition("#")[2]].append(part)
                bases += [part] if key in ("$id", "id") else []
    graph: Graph = {}
    definitions: dict[int, list[Part]] = {}
    waiting, steps = [schema], 0
    while waiting:
        if id(item := waiting.pop()) in graph:
            continue
        parts = definitions[id(item)] = list(_parts(item, _NOT_APPLIED))
        targets: list[Any] = []
        for reference in {p["$ref"] for p, _ in parts if isinstance(p.get("$ref"), str)}:
            name = unquote(reference.partition("#")[2])
            found = [target_of(base, name) for base in bases] if name[:1] in "/" else anchors[name]
            targets += [target for target in found if isinstance(target, dict)]
            if (steps := steps + len(found)) + len(parts) > _MOST_STEPS:
                raise SchemaError("the schema has too many references")
        steps += len(parts)
        graph[id(item)] = set(map(id, targets)) - {id(item)}
        waiting += targets
    return graph, definitions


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
