"""Records to JSON and back, checked against their type annotations."""

import dataclasses
import functools
import json
import math
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

Record = TypeVar("Record")


class Settings(types.SimpleNamespace):
    """The value of each option in one run, by its name. It is plain data: no rule of today's options is run on it."""


_hints = functools.cache(typing.get_type_hints)


def to_json(record: Any) -> str:
    return json.dumps(encode(record), indent=2, allow_nan=False) + "\n"


def encode(value: Any) -> Any:
    """As what `json` can write. An array becomes a list."""
    if dataclasses.is_dataclass(value):
        return {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Settings):
        return encode(vars(value))
    if isinstance(value, Mapping):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [encode(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def decode(kind: type[Record], value: Any, *, finite: bool = True) -> Record:
    """Raises ValueError with the path of the first field that does not fit. Unknown fields are ignored."""
    record: Record = _decode(kind, value, "", finite)
    return record


def _decode(kind: Any, value: Any, path: str, finite: bool) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        (present,) = (option for option in arguments if option is not types.NoneType)
        return None if value is None else _decode(present, value, path, finite)
    if origin in (tuple, list) and isinstance(value, list):
        kinds = arguments[:1] * len(value) if origin is list or arguments[-1] is ... else arguments
        if len(kinds) == len(value):
            return origin(_decode(kinds[at], item, f"{path}[{at}]", finite) for at, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: _decode(arguments[1], item, f"{path}.{key}", finite) for key, item in value.items()}
    if kind is Settings and isinstance(value, dict):
        return Settings(**{name: _setting(item, f"{path}.{name}") for name, item in value.items()})
    if kind is Any or (origin is Literal and value in arguments):
        return value
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        found = {}
        for field in dataclasses.fields(kind):
            inner = f"{path}.{field.name}".lstrip(".")
            if field.name in value:
                found[field.name] = _decode(_hints(kind)[field.name], value[field.name], inner, finite)
            elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
                raise ValueError(f"{inner} is missing")
        return kind(**found)
    if kind is float and type(value) in (int, float) and (math.isfinite(value) or not finite):
        return float(value)
    if kind in (int, str, bool) and type(value) is kind:
        return value
    raise ValueError(f"{path or 'the content'} has the wrong type or value")


def _setting(value: Any, path: str) -> Any:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return tuple(value)
    if isinstance(value, list | dict):
        raise ValueError(f"{path} has the wrong type or value")
    return value
