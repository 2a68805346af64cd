"""The body of a call in the XML form.

    <function=f>
    <parameter=key>
    1
    </parameter>
    </function>

It escapes nothing. So a closing tag ends a value only if it starts a line, the call's next tag
follows it, and it does not belong to an opening tag that the value quotes. If the call then has no
end, a closing tag is missing or misplaced, and `_recovered` looks for the one way to read it.
"""

import re
from collections.abc import Mapping
from typing import Any

from kapitsa._chat.grammar.lark import Rules, quoted, searching, unenforceable
from kapitsa._chat.reply.cursor import Cursor, MalformedError, Reader
from kapitsa._chat.reply.forms.values import whole_value
from kapitsa._chat.reply.tool_calls import PendingCall, Tool, as_json
from kapitsa._chat.schemas import (
    TYPE_NAMES,
    alternatives,
    constraints_of,
    fits,
    properties_of,
    required_of,
    types_of,
    values_of,
)

_OPEN, _CLOSE, _END, _LAST = "<parameter=", "</parameter>", "</function>", "</tool_call>"
_AFTER_VALUE = f"\n{_CLOSE}\n"
_IN_TAG = re.compile(r"[^<>\n]*")
_NO_TAG = re.compile(r"[^<]*")
_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>")
_CALL_END = re.compile(rf"{_END}\s*({_LAST}|\Z|(?=<tool_call>))|(?<={_CLOSE})\s*({_LAST}|\Z)")
_STRING_KEYWORDS = {"pattern", "minLength", "maxLength"}
_WITH_TAG = r"/(?s:.*)<\/?parameter(?s:.*)/"
_MOST_QUOTED = 8  # open tags; else each of many unclosed calls would be read to the reply's end
_LONGEST_WORD = len("false")
_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-][01][0-9]:[0-5][0-9])"
_UUID = r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}", "uuid": _UUID}
_HOST = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,38}[a-zA-Z0-9])?"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IN_URI = r"([a-zA-Z0-9._~!$&'()*+,;=:@\/?-]|%[0-9a-fA-F]{2})*"
_CLOCK = r"T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS = r"([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_STRICT_FORMATS = _FORMATS | {  # narrowed to their usual spellings
    "duration": f"P({_DAYS}({_CLOCK})?|{_CLOCK}|[0-9]+W)",
    "email": rf"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@{_HOST}(\.{_HOST}){{1,5}}",
    "hostname": rf"{_HOST}(\.{_HOST}){{0,5}}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": r"[0-9a-fA-F]{1,4}(:[0-9a-fA-F]{1,4}){7}",
    "uri": rf"[a-z][a-z0-9+.-]*:{_IN_URI}(#{_IN_URI})?",
}


def read(cursor: Cursor, call: PendingCall) -> Reader[None]:
    """Up to and with the tag that closes the call, which a model may leave out at its end."""
    yield from cursor.need("<function=")
    call.set_name((yield from _rest_of_tag(cursor)))
    start = cursor.at
    try:
        yield from _Arguments(cursor, call).read()
    except MalformedError:
        yield from cursor.wait_for_end()
        # If this is text, then so are the calls that its values quote.
        last = cursor.text.rfind(_CLOSE, start)
        cursor.at = len(cursor.text) if cursor.cut else max(start, last)
        end = _CALL_END.search(cursor.text, start)
        cursor.at = max(cursor.at, end.start()) if end else len(cursor.text)
        if end is None or (cursor.cut and not end[0].endswith(_LAST)):
            raise
        if _CLOSE in cursor.text[end.end() :].partition("<function=")[0]:  # the end was quoted
            raise
        call.arguments = _recovered(cursor.text[start : end.start()], call.schema)
        call.sloppy = True
        call.checked()
        cursor.at = end.end()


def _rest_of_tag(cursor: Cursor) -> Reader[str]:
    name = yield from cursor.run(_IN_TAG)
    yield from cursor.need(">")
    return name.strip()


def _unquoted(key: str, schema: Mapping[str, Any]) -> str:
    return key if key in properties_of(schema) else key.strip("\"'")


class _Arguments:
    def __init__(self, cursor: Cursor, call: PendingCall) -> None:
        self._cursor, self._call = cursor, call
        self._certain = True  # no tag has stood inside a value, so there is no other reading

    def read(self) -> Reader[None]:
        cursor, call = self._cursor, self._call
        call.write("{")
        while (yield from cursor.take_after_spaces(_OPEN)):
            if not (key := (yield from _rest_of_tag(cursor))) or key in call.arguments:
                raise MalformedError
            if key != _unquoted(key, call.schema) or (yield from cursor.sees("\r\n")):
                raise MalformedError  # and left to `_recovered`
            self._write(f"{', ' if call.arguments else ''}{as_json(key)}: ")
            call.arguments[key] = None
            call.arguments[key] = yield from self._value(_kinds(call.schema, key))
        if not call.arguments and (yield from cursor.take(_LAST)):
            call.sloppy = True
        elif not (yield from self._takes_end()):
            raise MalformedError

    def _write(self, piece: str) -> None:
        if self._certain:
            self._call.write(piece)

    def _takes_end(self) -> Reader[bool]:
        cursor = self._cursor
        return bool(
            (yield from cursor.take(_END))
            and ((yield from cursor.take_after_spaces(_LAST)) or (yield from cursor.finished()))
        )

    def _value(self, kinds: list[dict[str, Any]]) -> Reader[Any]:
        cursor, types = self._cursor, types_of(kinds)
        tidy = bool((yield from cursor.take("\n")))
        start, quoted_tags, written = cursor.at, 0, 0
        while True:
            if (yield from cursor.some(_NO_TAG)):
                end = cursor.at - (cursor.text[cursor.at - 1] == "\n")
                if self._certain and (written or _is_text(cursor.text[start:end], types)):
                    self._write(as_json(cursor.text[start + written : end])[bool(written) : -1])
                    written = end - start
                continue
            at, in_place = cursor.at, cursor.starts_line or not tidy
            tag = yield from cursor.need(_CLOSE, _OPEN, _END, "<")
            if tag == _CLOSE and quoted_tags:
                quoted_tags -= 1
            elif tag == _CLOSE and in_place:
                if (yield from self._next_tag_follows()):
                    break
                yield from self._doubt_closing_tag()
            elif tag == _OPEN:
                key = yield from cursor.run(_IN_TAG)
                quoted_tags += in_place or self._is_awaited(key.strip())
                if quoted_tags > _MOST_QUOTED:
                    raise MalformedError
            self._certain &= tag == "<"
        value = _typed(cursor.text[start:at].removesuffix("\n"), kinds)
        self._write(as_json(value[written:])[1:] if written else as_json(value))
        return value

    def _is_awaited(self, key: str) -> bool:
        return key in properties_of(self._call.schema) and key not in self._call.arguments

    def _doubt_closing_tag(self) -> Reader[None]:
        """One that no tag of the call follows. The value may quote it, or the next argument's tag
        may be misspelt or missing, and then two arguments would be merged."""
        cursor, at = self._cursor, self._cursor.at
        self._call.sloppy = True
        if (yield from cursor.take_after_spaces("<")):
            words = re.split(r"[\s=\"']+", (yield from cursor.run(_IN_TAG)))
            if words[0].lower().startswith(("param", "/param")) or any(
                map(self._is_awaited, words)
            ):
                raise MalformedError
        cursor.at = at

    def _next_tag_follows(self) -> Reader[bool]:
        cursor, at = self._cursor, self._cursor.at
        follows = (yield from cursor.take_after_spaces(_OPEN)) or (yield from self._takes_end())
        cursor.at = at
        return bool(follows)


def _recovered(body: str, schema: Mapping[str, Any]) -> dict[str, Any]:
    """Takes every opening tag for the start of an argument. Where one follows an open value, that
    value could quote it instead; so only the tag of a required argument counts there."""
    before, *pieces = _PARAMETER.split(body)
    arguments: dict[str, Any] = {}
    closed = True
    keys = (_unquoted(key.strip(), schema) for key in pieces[::2])
    for key, text in zip(keys, pieces[1::2], strict=True):
        if before.strip() or key in arguments or not (closed or key in required_of(schema)):
            raise MalformedError
        if closed := text.rstrip().endswith(_CLOSE):
            text = text.rstrip().removesuffix(_CLOSE)
        if re.search(rf"</?(param|function|tool_call)|</{re.escape(key)}>\s*\Z", text):
            raise MalformedError  # a misspelt tag would become part of the value
        line = "\r\n" if text.startswith("\r\n") else "\n"
        arguments[key] = _typed(text.removeprefix(line).removesuffix(line), _kinds(schema, key))
    if before.strip() or not fits(arguments, schema):
        raise MalformedError
    return arguments


def _kinds(schema: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    objects = [schema, *alternatives(schema, schema)]
    listed = [properties_of(item).get(key) for item in objects]
    return alternatives({"anyOf": listed}, schema)


def _is_text(start: str, types: set[str]) -> bool:
    """Whether a value that starts so is certain to stay a string."""
    word = start.strip()
    return (not types or "string" in types) and (
        len(word) > _LONGEST_WORD and (types == {"string"} or word[0] not in "{[")
    )


def _typed(text: str, kinds: list[dict[str, Any]]) -> Any:
    """Whatever does not plainly have another of its schema's types stays the text that it is."""
    types = types_of(kinds)
    if not types or any("string" in types_of([kind]) and fits(text, kind) for kind in kinds):
        types = (types or {"object", "array"}) - {"number", "boolean"}
    types -= {"string"}
    try:
        value = whole_value(text) if types else text
    except MalformedError:
        return text
    return value if TYPE_NAMES[type(value)] in types else text


def grammar(rules: Rules, tool: Tool) -> str:
    root = rules.enforceable(tool)
    head = quoted(f"<function={tool.name}>\n")
    shapes = alternatives(root, root) if "properties" not in root else [root]
    if "allOf" in root or not shapes:
        shapes = [root]
    shapes = [shape for shape in shapes if shape is not root] or shapes  # a union's choices
    bodies = (_parameters(rules, tool, root, shape) for shape in shapes)
    return f"{head} {rules.any_of(bodies)}"


def _parameters(rules: Rules, tool: Tool, root: dict[str, Any], shape: dict[str, Any]) -> str:
    _check_strict(tool, shape, {"type", "properties", "required", "additionalProperties"})
    properties, required, parts = properties_of(shape), required_of(shape), []
    unlisted = sorted(required - properties.keys())
    for key, schema in (properties | dict.fromkeys(unlisted, True)).items():
        if value := _value_rule(rules, tool, root, schema):
            head = quoted(f"{_OPEN}{key}>\n")
            parts.append(f"({head} {value}){'' if key in required else '?'}")
    others = shape.get("additionalProperties", "properties" not in shape)
    if not parts and others is not False and (value := _value_rule(rules, tool, root, others)):
        parts.append(f'({quoted(_OPEN)} /[\\w.-]{{1,64}}/ ">\\n" {value})*')
    return " ".join([*parts, quoted(f"{_END}\n")])


def _value_rule(rules: Rules, tool: Tool, root: dict[str, Any], schema: Any) -> str | None:
    """None if no value fits."""

    def as_json_rule(part: Any) -> list[str]:
        return [f"{rule} {quoted(_AFTER_VALUE)}"] if (rule := rules.part(root, part)) else []

    kinds = alternatives(schema, root)
    if schema is False or ((types := types_of(kinds)) and "string" not in types):
        return "".join(as_json_rule(schema)) or None
    for part in (schema, *kinds) if tool.strict else ():
        _check_only_choices(tool, constraints_of(part))
    choices = []
    for kind in kinds or [{}]:
        own = types_of([kind])
        if values := [None] if own == {"null"} else values_of(kind):
            words = (v if isinstance(v, str) else as_json(v) for v in values if fits(v, kind))
            choices += [quoted(word + _AFTER_VALUE) for word in words]
        elif own and "string" not in own:
            choices += as_json_rule(kind)
        else:
            if not (rule := _string_rule(rules, tool, kind)):
                return rules.text_until(_AFTER_VALUE)
            choices.append(rule)
    return rules.any_of(choices) if choices else None


def _string_rule(rules: Rules, tool: Tool, schema: dict[str, Any]) -> str | None:
    """With the closing tag. None if any text will do."""
    form = (_STRICT_FORMATS if tool.strict else _FORMATS).get(str(schema.get("format")))
    parts = [f"/{form}/"] if form else []
    if not (keywords := sorted(schema.keys() & _STRING_KEYWORDS) if tool.strict else []):
        return f"{parts[0]} {quoted(_AFTER_VALUE)}" if parts else None
    if "pattern" in schema:
        parts.append(searching(str(schema["pattern"])))
    parts.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
    body = f"({' & '.join(parts)} & ~{_WITH_TAG}) {quoted(_AFTER_VALUE)}"
    if not rules.checker.can_match(f"start: VALUE\nVALUE: {body}"):
        cause = f"{' with '.join(keywords)} cannot be enforced in this model's calls"
        raise unenforceable(tool.name, cause)
    return rules.add(body, lazy=True)


def _check_only_choices(tool: Tool, schema: dict[str, Any]) -> None:
    """A value that may be a string is held to one of its alternatives, never to two at once."""
    for keyword in schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        others = schema.keys() & {"type", "enum", "const", "format", *_STRING_KEYWORDS}
        several = keyword == "allOf" and len(schema[keyword]) > 1
        if several or (others and "string" in (types_of([schema]) or {"string"})):
            cause = f"{keyword} beside another constraint cannot be enforced in this model's calls"
            raise unenforceable(tool.name, cause)


def _check_strict(tool: Tool, schema: dict[str, Any], enforced: set[str]) -> None:
    if tool.strict and (others := constraints_of(schema).keys() - enforced):
        raise unenforceable(tool.name, f"{min(others)} cannot be enforced in this model's calls")
