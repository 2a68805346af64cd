"""Calls in XML between tags, as Qwen3.5 and Qwen3-Coder write them.

    <tool_call>
    <function=f>
    <parameter=key>
    1
    </parameter>
    </function>
    </tool_call>

It escapes nothing. So a closing tag ends a value only if it is a line of its own and the next line
starts with a tag. A model that forgets it also ends the value by opening a required argument.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from llguidance import regex_to_lark

from kapitsa._chat.grammar.lark import (
    TRACKED_KEYS,
    Arguments,
    Rules,
    all_given,
    fits,
    is_plain_object,
    once,
    quoted,
    unenforceable,
)
from kapitsa._chat.reply.form import NAME, Calls, MalformedError, Reader, whole_value
from kapitsa._chat.reply.forms.hermes import CLOSE, OPEN, Hermes
from kapitsa._chat.tools import (
    TYPE_NAMES,
    Tool,
    alternatives,
    as_json,
    constraints_of,
    properties_of,
    required_of,
    types_of,
    values_of,
)

_END = "\n</parameter>\n<"  # with the start of the next tag
_ANY_LINES = r"/(\n(?s:.*))?/ "
_STRING_KEYWORDS = {"pattern", "minLength", "maxLength"}
_WITH_TAG = r"/(?s:.*)<\/?parameter(?s:.*)/"
_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-][01][0-9]:[0-5][0-9])"
_UUID = r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_HOST = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,38}[a-zA-Z0-9])?"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IN_URI = r"([a-zA-Z0-9._~!$&'()*+,;=:@\/?-]|%[0-9a-fA-F]{2})*"
_CLOCK = r"T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS = r"([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_FORMATS = {  # narrowed to their usual spellings
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": _UUID,
    "duration": f"P({_DAYS}({_CLOCK})?|{_CLOCK}|[0-9]+W)",
    "email": rf"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@{_HOST}(\.{_HOST}){{1,5}}",
    "hostname": rf"{_HOST}(\.{_HOST}){{0,5}}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": r"[0-9a-fA-F]{1,4}(:[0-9a-fA-F]{1,4}){7}",
    "uri": rf"[a-z][a-z0-9+.-]*:{_IN_URI}(#{_IN_URI})?",
}


class QwenXml(Hermes):
    def is_in(self, template: str) -> bool:
        return OPEN in template and "<function=" in template

    def bare_openings(self, names: Iterable[str], has_text: bool) -> Iterable[str]:
        return (f"<function={name}>" for name in names)

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        line = rules.space("\n")
        heads = (f'{quoted(f"<function={tool.name}>")} {line} "<"' for tool in tools)
        bodies = (f"{h} {_Parameters(rules, t).whole()}" for h, t in zip(heads, tools, strict=True))
        return f"{line} {rules.add(*bodies)} {line} {quoted(CLOSE)}"

    def read(self, calls: Calls) -> Reader[None]:
        cursor, arguments = calls.cursor, dict[str, Any]()
        yield from cursor.need("<function=")
        tool = calls.begin_call((yield from cursor.run(NAME)))
        schema = tool.schema
        yield from cursor.need(">")
        yield from cursor.need("<")
        calls.write_arguments("{")
        shapes, awaited, key = alternatives([schema], schema), _awaited(schema), None
        while (
            key is not None or (yield from cursor.need("parameter=", "/function>")) == "parameter="
        ):
            if key is None:
                yield from cursor.until([">"], (letters := list[str]()).append)
                key = "".join(letters)
            calls.write_arguments(f"{', ' if arguments else ''}{as_json(key)}: ")
            others = (shape.get("additionalProperties") for shape in shapes)
            own = [properties_of(shape)[key] for shape in shapes if key in properties_of(shape)]
            awaited = [name for name in awaited if name != key]
            kinds = alternatives(own or list(others), schema)
            arguments[key], key = yield from _read_value(calls, tool, key, kinds, awaited)
        calls.write_arguments("}")
        yield from cursor.close_with(CLOSE)
        calls.end_call(arguments)


def _awaited(schema: dict[str, Any]) -> list[str]:
    """The arguments whose opening tag ends an open value."""
    required = sorted(required_of(schema))[:TRACKED_KEYS]
    return required if len(alternatives([schema], schema)) == 1 else []


def _read_value(
    calls: Calls, tool: Tool, key: str, kinds: list[dict[str, Any]], awaited: list[str]
) -> Reader[tuple[Any, str | None]]:
    """And the next key, if its tag has ended the value."""
    pieces: list[str] = []
    is_text = types_of(*kinds) == {"string"} and all(map(types_of, kinds))

    def add(piece: str) -> None:
        pieces.append(piece if pieces else piece.removeprefix("\n"))
        if is_text:
            calls.write_arguments(as_json(pieces[-1])[1:-1])

    ends: dict[str, str | None] = {_END: None}
    ends |= {f"{tag}\n<parameter={own}>": own for own in awaited for tag in ("", "</parameter>")}
    calls.write_arguments('"' if is_text else "")
    end = yield from calls.cursor.until(list(ends), add)
    value = text = "".join(pieces)
    if not is_text:
        value = _typed(text, kinds)
        may_be_text = "string" in (types_of(*kinds) or {"string"}) and value not in (None, text)
        if tool.strict and may_be_text:  # and so the grammar may have held it only as that
            optional = replace(tool, schema=tool.schema | {"required": []})
            value = value if fits(optional, {key: value}) else text
    calls.write_arguments('"' if is_text else as_json(value))
    return value, ends[end]


def _typed(text: str, kinds: list[dict[str, Any]]) -> Any:
    """Whatever does not plainly have another of its schema's types stays the text that it is."""
    types = types_of(*kinds) or {"object", "array"}
    for kind in kinds:
        is_free = not (values_of(kind) or kind.keys() & {"format", *_STRING_KEYWORDS})
        if text in values_of(kind) or ("string" in types_of(kind) and is_free):
            types -= {"number", "boolean"}
    try:
        value = whole_value("null" if text == "None" else text)  # as its template writes it
    except MalformedError:
        return text
    return value if TYPE_NAMES[type(value)] in types - {"string"} else text


class _Parameters(Arguments):
    """Its rules start after the "<" of the tag that follows the function's."""

    def whole(self) -> str:
        root = self.root
        if not self.tool.strict:
            return self._parameters(alternatives([root], root))
        shapes = [root] if root.keys() & {"properties", "allOf"} else alternatives([root], root)
        shapes = [shape for shape in shapes if shape is not root] or shapes  # a union's choices
        for shape in shapes:
            if not is_plain_object(shape):
                others = constraints_of(shape).keys() - {
                    "type",
                    "properties",
                    "additionalProperties",
                }
                self._refuse(min(others - {"required"} or others))
        return self.rules.add(*(self._parameters([shape]) for shape in shapes))

    def _refuse(self, keyword: str) -> None:
        raise unenforceable(self.tool, f"{keyword} cannot be enforced in this model's calls")

    def _parameters(self, kinds: list[dict[str, Any]]) -> str:
        rules = self.rules
        schemas, required, other = self.keys(kinds, 0)
        following, text = rules.new_name(), rules.new_name()
        values = {}
        for at, (key, own) in enumerate(schemas.items()):
            if ">" not in key and (value := self._value(own, following, text)):
                rules.define(f"{(name := rules.new_name())}::_", [value])
                values[key] = once(at, name)
            elif at < required:
                self._refuse(key)
        choices = [f"{quoted(f'parameter={key}>')} {value}" for key, value in values.items()]
        if other is not False and (value := self._value([other], following, text)):
            listed = "".join(f" & ~{quoted(f'parameter={key}>')}" for key in schemas)
            head = rules.add(rf"/parameter=[^<>\n]{{1,128}}>/{listed}", kind="TERMINAL")
            choices.append(f"{head} {value}")
        if not choices:
            return '"/function>"'
        rules.define(f"{following}::_", [*choices, f'"/function>" %if {all_given(required)}'])
        ends = {_END: f"{following}::_"}
        ends |= {f"\n<parameter={key}>": values[key] for key in _awaited(self.tool.schema)}
        texts = (f"{rules.shortest(_ANY_LINES + quoted(end))} {ends[end]}" for end in ends)
        rules.define(f"{text}::_", texts)
        return f"{following}::0x0"

    def _value(self, schemas: list[Any], following: str, text: str) -> str | None:
        """With the rule that goes on after it. None if no value fits."""
        kinds, end = alternatives(schemas, self.root), quoted(_END)
        if kinds and all(map(types_of, kinds)) and "string" not in types_of(*kinds):
            value = self.value(schemas, 1)
            return value and f'"\\n" {value} {end} {following}::_'
        for part in (*schemas, *kinds) if self.tool.strict else ():
            self._check_only_choices(constraints_of(part))
        choices = []
        for kind in kinds or [{}]:
            if values := values_of(kind):
                words = (
                    v if isinstance(v, str) else as_json(v) for v in values if self._fits(v, kind)
                )
                choices += [self.rules.add(quoted(f"\n{word}{_END}")) for word in words]
            elif types_of(kind) and "string" not in types_of(kind):
                choices += [f'"\\n" {value} {end}'] if (value := self.value([kind], 1)) else []
            elif string := self._string(kind):
                choices.append(string)
            else:
                return f"{text}::_"
        return f"{self.rules.add(*choices)} {following}::_" if choices else None

    def _fits(self, value: Any, kind: dict[str, Any]) -> bool:
        """Whether a listed value fits the keywords beside the list."""
        others = {key: said for key, said in constraints_of(kind).items() if key != "enum"}
        is_plain = not self.tool.strict or (others == {"type": "string"} and isinstance(value, str))
        return is_plain or not self.rules.checker.schema_fault(others | {"const": value})

    def _string(self, kind: dict[str, Any]) -> str | None:
        """With its closing tag. None if any text will do."""
        form, keywords = _FORMATS.get(str(kind.get("format"))), kind.keys() & _STRING_KEYWORDS
        if not ((form or keywords) and (self.tool.strict or self.rules.demanded)):
            return None
        parts = [f"/{form}/"] if form else []
        parts += [_searching(str(kind["pattern"]))] if "pattern" in kind else []
        lengths = (kind[k] if type(kind.get(k)) is int else "" for k in ("minLength", "maxLength"))
        parts.append(f"/(?s:.{{{next(lengths) or 0},{next(lengths)}}})/")
        body = f'"\\n" ({" & ".join(parts)} & ~{_WITH_TAG}) {quoted(_END)}'
        if self.rules.checker.can_match(f"start: VALUE\nVALUE: {body}"):
            return self.rules.shortest(body)
        if self.tool.strict:
            self._refuse(" with ".join(sorted(keywords)))
        return None

    def _check_only_choices(self, schema: dict[str, Any]) -> None:
        """A value that may be a string is held to one of its alternatives, never to two at once."""
        for keyword in schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
            others = schema.keys() & {"type", "enum", "const", "format", *_STRING_KEYWORDS}
            several = keyword == "allOf" and len(schema[keyword]) > 1
            if several or (others and "string" in (types_of(schema) or {"string"})):
                self._refuse(f"{keyword} beside another constraint")


def _searching(pattern: str) -> str:
    """A terminal for texts in which a schema's pattern is found."""
    inner = pattern.removeprefix("^")
    ends = inner.endswith("$") and (len(inner) - len(inner[:-1].rstrip("\\"))) % 2 == 1
    before, after = ("" if fixed else "(?s:.*)" for fixed in (inner != pattern, ends))
    return f"/{before}(?:{regex_to_lark(inner[:-1] if ends else inner, 'dw')}){after}/"
