"""JSON schemas that are hard to compile."""

_LINKS = {
    "ref": lambda following: following,
    "anyOf": lambda following: {"anyOf": [following, {"type": "null"}]},
    "allOf": lambda following: {"allOf": [following], "type": "boolean"},
    "items": lambda following: {"type": "array", "items": following},
    "properties": lambda following: {"type": "object", "properties": {"a": following}},
}


def chain(length, link="ref"):
    """Each definition refers to the next."""
    definitions = {f"d{n}": _LINKS[link]({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "boolean"}}}


def optional_properties(count):
    properties = {f"p{n}": {"type": "boolean"} for n in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}
