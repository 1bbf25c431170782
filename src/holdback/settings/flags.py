"""A flag is a field of a frozen dataclass. Its checks, its help and its command line all follow from that field."""

import math
import os
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any, Self

from holdback.errors import InputError

RENAMED = {"copiers": "attacks", "no_relative": "no_base"}
"""Released names, which stored results keep, and the spelling that the docs use. Both work."""


@dataclass(frozen=True, kw_only=True)
class Flag:
    help: str
    panel: str | None = None
    positional: bool = False
    metavar: str | None = None
    optional: bool = False
    """For an argument: the command line may leave it to a file."""
    between: tuple[int, int] | None = None
    """For a whole number: the least and the most."""
    positive: float | None = None
    """For a real number above 0: the most."""
    choices: tuple[str, ...] = ()
    commas: bool = False
    """For a list: one value may hold several names."""
    rest: str | None = None
    """For a flag that was released with one value and may now be repeated: the field that holds the later ones."""

    def check(self, name: str, value: Any) -> None:
        number = isinstance(value, int | float) and not isinstance(value, bool)
        if self.between and not (number and isinstance(value, int) and self.between[0] <= value <= self.between[1]):
            fix = f"Give a whole number from {self.between[0]} to {self.between[1]:,}."
        elif self.positive and not (number and math.isfinite(value) and 0 < value <= self.positive):
            fix = f"Give a number above 0{f' and at most {self.positive:,g}' if self.positive < math.inf else ''}."
        elif self.choices and value not in self.choices:
            fix = f"Give one of: {', '.join(self.choices)}."
        else:
            return
        raise InputError(f"{flag(name)} is {value!r}", fix)


def option(
    default: Any,
    help: str,
    *,
    panel: str | None = None,
    between: tuple[int, int] | None = None,
    positive: float | None = None,
    choices: tuple[str, ...] = (),
    commas: bool = False,
    rest: str | None = None,
) -> Any:
    """A `bool` is a switch, and a `tuple` may be repeated. A default of None is not checked."""
    declared = Flag(
        help=help, panel=panel, between=between, positive=positive, choices=choices, commas=commas, rest=rest
    )
    return field(default=default, metadata={"flag": declared})


def argument(help: str, metavar: str | None = None, *, optional: bool = False) -> Any:
    return field(metadata={"flag": Flag(help=help, positional=True, metavar=metavar, optional=optional)})


def flag_of(declared: Field[Any]) -> Flag:
    found: Flag = declared.metadata["flag"]
    return found


def flag(name: str) -> str:
    return "--" + RENAMED.get(name, name).replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Settings that check themselves, and can be written back as a command line."""

    def __post_init__(self) -> None:
        for each in fields(self):
            if (value := getattr(self, each.name)) is not None or each.default is not None:
                flag_of(each).check(each.name, value)

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        """Each field from the argument of its name, if there is one. A path becomes text, and one value a list."""
        given = {**arguments, **{old: arguments[new] for old, new in RENAMED.items() if arguments.get(new)}}
        for each in fields(cls):
            if (rest := flag_of(each).rest) and isinstance(several := given.get(each.name), list | tuple):
                given |= {each.name: several[0] if several else None, rest: several[1:]}
        return cls(**{each.name: _stored(each, given[each.name]) for each in fields(cls) if each.name in given})

    @classmethod
    def continued(cls) -> dict[str, str]:
        """The fields that are no flags of their own, each with the flag whose later values it holds."""
        return {rest: each.name for each in fields(cls) if (rest := flag_of(each).rest)}

    @property
    def changed(self) -> list[str]:
        """The options that do not have their default."""
        return [f.name for f in fields(self) if f.default is not MISSING and getattr(self, f.name) != f.default]

    def refuse(self, names: Iterable[str], reason: str, fix: str = "Leave it out.") -> None:
        """An option that would be ignored is an error."""
        if given := [name for name in names if name in self.changed]:
            raise InputError(f"{flag(given[0])} {reason}", fix)

    def command(self, name: str) -> str:
        """The command line that gives these settings, with defaults left out."""
        words = ["holdback", name]
        for each in (each.name for each in fields(self) if flag_of(each).positional):
            words += _items(getattr(self, each))
        for each in self.changed:
            value, name = getattr(self, each), flag(self.continued().get(each, each))
            words += [name] if value is True else [word for item in _items(value) for word in (name, item)]
        return shlex.join(words)


def _items(value: Any) -> list[str]:
    return [str(item) for item in (value if isinstance(value, tuple) else [value])]


def _stored(declared: Field[Any], value: Any) -> Any:
    if not isinstance(declared.default, tuple):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    items = [os.fspath(item) for item in ([value] if isinstance(value, str | os.PathLike) else value or ())]
    if flag_of(declared).commas:
        return tuple(dict.fromkeys(name.strip() for item in items for name in item.split(",")))
    return tuple(items)


def with_default(group: type[Flags], name: str, default: Any = MISSING) -> Any:
    """A flag of another group, with its help and its range and, unless another is given, its default."""
    declared = group.__dataclass_fields__[name]
    return field(default=declared.default if default is MISSING else default, metadata=declared.metadata)
