"""Which JSON schemas let a caller make tokens of their choice compete.

A server enforces a schema by masking tokens, and most leave it out of the prompt. So `{"enum": [a, b]}` compares any
two logits of one hidden state. A schema that only fixes the layout forces its text, and leaves the rest to the model.

A tool's schema is enforced too, and a chat template shows only part of it in the prompt.
"""

import enum
import json
import re
from typing import Any

from holdback.guarding.asgi import Json

_HARMLESS = frozenset(
    "type title description default examples deprecated $schema $comment required format minimum maximum "  # noqa: SIM905
    "exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength minItems maxItems uniqueItems".split()
)
_SCALARS = ("null", "boolean", "integer", "number", "string")
# Any other reference could point at an unread part, such as `default`, or make the server fetch an address.
_REFERENCE = re.compile(r"#(/(\$defs|definitions)/[\w.-]+)?")


class Shown(enum.IntEnum):
    """How much of a tool a chat template puts in the prompt. Each level includes those below, and most show all."""

    NOTHING = 0
    NAME = 1
    ARGUMENTS = 2
    """Their names."""
    ENUMS = 3
    """Of the arguments that are strings."""


def choice_in(schema: Any) -> str | None:
    """What in it offers a choice between the caller's texts, in words for a refusal, or None."""
    if schema is None or isinstance(schema, bool):
        return None
    if not isinstance(schema, dict):
        return "a part that is not an object"
    parts: list[Any] = []
    for keyword, value in schema.items():
        if cause := _own_choice(keyword, value, schema):
            return cause
        if keyword in ("properties", "$defs", "definitions"):
            parts += value.values()
        elif keyword in ("anyOf", "oneOf"):
            parts += value
        elif keyword in ("items", "additionalProperties"):
            parts.append(value)
    return next(filter(None, map(choice_in, parts)), None)


def _own_choice(keyword: str, value: Any, schema: Json) -> str | None:
    """The choice that one keyword of `schema` offers, whatever the schemas inside it do."""
    if keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
        required = schema.get("required")
        names = {name for name in required if isinstance(name, str)} if isinstance(required, list) else set()
        if keyword == "properties" and not names.issuperset(value):
            return "a property that is not required"
    elif keyword in ("anyOf", "oneOf") and isinstance(value, list):
        if sum(not _is_scalar(branch) for branch in value) > 1:
            return f"{keyword} over several objects or lists"
    elif keyword == "$ref":
        if not isinstance(value, str) or not _REFERENCE.fullmatch(value):
            return "a $ref outside its $defs"
    elif keyword in ("items", "additionalProperties"):
        return None
    elif keyword not in _HARMLESS or (keyword in ("type", "format") and _holds_objects(value)):
        return keyword[:40] or "an empty keyword"
    return None


def loosen_tools(tools: list[Json], shown: Shown = Shown.ENUMS) -> bool:
    """Moves the choices that a template may not show from each tool's schema into its description, in place.

    The model still reads them, and the server no longer enforces them. Returns whether there were any.
    """
    changed = False
    for tool in tools:
        if not isinstance(tool, dict):
            continue
        if tool.get("type") == "namespace" and isinstance(tool.get("tools"), list):
            changed |= loosen_tools(tool["tools"], shown)
        function = tool.get("function") or tool
        name = "input_schema" if "input_schema" in function else "parameters"
        schema = function.get(name)
        enforced = _enforced_arguments(schema, shown)
        if enforced != schema:
            moved = json.dumps(_difference(schema, enforced), ensure_ascii=False, separators=(",", ":"))
            description = f"{function.get('description') or ''}\nThe arguments must also fit this JSON schema: {moved}"
            function["description"] = description.lstrip()
            function[name] = enforced
            changed = True
    return changed


def _enforced_arguments(schema: Any, shown: Shown) -> Any:
    if shown < Shown.ARGUMENTS or not isinstance(schema, dict) or not isinstance(schema.get("properties"), dict):
        return _without_choices(schema)
    arguments = {}
    for name, argument in schema["properties"].items():
        arguments[name] = _without_choices(argument)
        is_string = isinstance(argument, dict) and argument.get("type") == "string"
        if shown == Shown.ENUMS and is_string and _is_texts(argument.get("enum")):
            arguments[name] = _in_order_of(argument, arguments[name] | {"enum": argument["enum"]})
    rest = _without_choices({keyword: value for keyword, value in schema.items() if keyword != "properties"})
    return _in_order_of(schema, rest | {"properties": arguments})


def _without_choices(schema: Any) -> Any:
    """A schema that takes all that this one takes, and in which `choice_in` finds nothing."""
    if schema is None or isinstance(schema, bool):
        return schema
    if not isinstance(schema, dict):
        return {}
    kept = {}
    for keyword, value in schema.items():
        if keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
            value = {name: _without_choices(part) for name, part in value.items()}
        elif keyword in ("anyOf", "oneOf") and isinstance(value, list):
            value = [_without_choices(branch) for branch in value]
        elif keyword in ("items", "additionalProperties"):
            value = _without_choices(value)
        if _own_choice(keyword, value, schema) is None:
            kept[keyword] = value
    if "properties" in schema and "properties" not in kept:
        kept.pop("required", None)
        kept["additionalProperties"] = True
    if "patternProperties" in schema:
        kept["additionalProperties"] = True
    return kept


def _difference(schema: Any, enforced: Any) -> Any:
    """The keywords and arguments of `schema` that `enforced` does not have as they were."""
    if not isinstance(schema, dict):
        return schema
    lost = {keyword: value for keyword, value in schema.items() if enforced.get(keyword) != value}
    if isinstance(lost.get("properties"), dict):
        kept = enforced.get("properties", {})
        lost["properties"] = {name: part for name, part in lost["properties"].items() if kept.get(name) != part}
    return lost


def _in_order_of(original: Json, schema: Json) -> Json:
    """The order of keywords shows in the prompt."""
    return {keyword: schema[keyword] for keyword in original if keyword in schema} | schema


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _is_scalar(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") in _SCALARS and _HARMLESS.issuperset(schema)


def _holds_objects(value: Any) -> bool:
    return not all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))
