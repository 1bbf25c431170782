"""Which JSON schemas let a caller make tokens of their choice compete.

A server enforces a schema by masking tokens, and most leave it out of the prompt. So `{"enum": [a, b]}` compares any
two logits of one hidden state. A schema that only fixes the layout forces its text, and leaves the rest to the model.
"""

import re
from typing import Any

_HARMLESS = frozenset(
    "type title description default examples deprecated $schema $comment required format minimum maximum "  # noqa: SIM905
    "exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength minItems maxItems uniqueItems".split()
)
_SCALARS = ("null", "boolean", "integer", "number", "string")
# Any other reference could point at an unread part, such as `default`, or make the server fetch an address.
_REFERENCE = re.compile(r"#(/(\$defs|definitions)/[\w.-]+)?")


def choice_in(schema: Any) -> str | None:
    """What in it offers a choice between the caller's texts, in words for a refusal, or None."""
    if schema is None or isinstance(schema, bool):
        return None
    if not isinstance(schema, dict):
        return "a part that is not an object"
    parts: list[Any] = []
    for keyword, value in schema.items():
        if keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
            required = schema.get("required")
            names = {name for name in required if isinstance(name, str)} if isinstance(required, list) else set()
            if keyword == "properties" and not names.issuperset(value):
                return "a property that is not required"
            parts += value.values()
        elif keyword in ("anyOf", "oneOf") and isinstance(value, list):
            if sum(not _is_scalar(branch) for branch in value) > 1:
                return f"{keyword} over several objects or lists"
            parts += value
        elif keyword in ("items", "additionalProperties"):
            parts.append(value)
        elif keyword == "$ref":
            if not isinstance(value, str) or not _REFERENCE.fullmatch(value):
                return "a $ref outside its $defs"
        elif keyword not in _HARMLESS or (keyword in ("type", "format") and _holds_objects(value)):
            return str(keyword)[:40]
    return next(filter(None, map(choice_in, parts)), None)


def _is_scalar(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") in _SCALARS and _HARMLESS.issuperset(schema)


def _holds_objects(value: Any) -> bool:
    return not all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))
