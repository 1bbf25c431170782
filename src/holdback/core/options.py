"""An option is a field of a frozen dataclass. Its checks, help, flag and keyword argument all follow from that field.

A command's options are one such class. It holds the groups that commands share, such as the model's and the data's, as
fields. Users see one flat list of names; code passes on only the group that it needs.
"""

import math
import os
import shlex
import typing
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, Self

from holdback.core.codec import Settings
from holdback.core.errors import InputError

PathLike = str | os.PathLike[str]
Layers = str | int | Iterable[int]
"""As `--private` takes them, or one index, or several."""


@dataclass(frozen=True, kw_only=True)
class Option:
    """What is known of one option. `Options.offered` fills in the name, type and default from the field."""

    help: str
    name: str = ""
    """What users call it, if that is not the field's name."""
    type: Any = None
    default: Any = None
    panel: str | None = None
    """Its heading in `--help`."""
    takes: Literal["PATH", "LAYERS"] | None = None
    """For text: what else Python callers may pass for it. A PATH may also be a hub name."""
    positional: bool = False
    metavar: str | None = None
    between: tuple[int, int] | None = None
    """For a whole number: the least and the most."""
    positive: float | None = None
    """For a real number above 0: the most."""
    choices: tuple[str, ...] = ()
    commas: bool = False
    """For a list: one value may hold several names."""
    bare: bool = False
    """For text: the flag may also be given with no value, which is True."""
    stored: bool = True
    """False for an option that only says where output goes. Results and repeated commands leave it out."""

    @property
    def repeatable(self) -> bool:
        return typing.get_origin(self.type) is tuple

    def convert(self, value: Any) -> Any:
        """From what a caller may pass to what the field holds: paths and layers become text, and lists tuples."""
        if not self.repeatable:
            return None if value is None else self._convert_one(value)
        if value is None:
            return ()
        several = isinstance(value, Iterable) and not isinstance(value, str)
        items = [self._convert_one(item) for item in (value if several else [value])]
        if self.commas:
            return tuple(dict.fromkeys(name.strip() for item in items for name in item.split(",")))
        return tuple(items)

    def _convert_one(self, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if self.takes != "LAYERS":
            return value
        if isinstance(value, str | int):
            return str(value).strip()
        return ",".join(map(str, value)) or "none"

    def check(self, value: Any) -> None:
        if value is None and self.default is None:
            return
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        fix = None
        if self.between:
            least, most = self.between
            if not (is_number and isinstance(value, int) and least <= value <= most):
                fix = f"Give a whole number from {least} to {most:,}."
        elif self.positive:
            if not (is_number and math.isfinite(value) and 0 < value <= self.positive):
                limit = f" and at most {self.positive:,g}" if self.positive < math.inf else ""
                fix = f"Give a number above 0{limit}."
        elif self.choices and value not in self.choices:
            fix = f"Give one of: {', '.join(self.choices)}."
        if fix:
            raise InputError(f"{flag(self.name)} is {value!r}", fix)


def option(default: Any, help: str, **details: Any) -> Any:
    """A `bool` is a switch, and a `tuple` may be repeated. `details` are fields of `Option`."""
    return field(default=default, metadata={"option": Option(help=help, **details)})


def argument(help: str, *, default: Any = MISSING, **details: Any) -> Any:
    """An option that is given by its position."""
    return option(default, help, positional=True, **{"takes": "PATH", **details})


def group(kind: type["Options"], *, only: tuple[str, ...] = (), without: tuple[str, ...] = ()) -> Any:
    """A shared group as a field. The options of it that the command does not offer keep their defaults."""
    offered = [name for name in only or kind.offered() if name not in without]
    return field(default_factory=kind, metadata={"group": kind, "offered": offered})


def option_of(kind: type["Options"], name: str, /, **changes: Any) -> Any:
    """An option of another class, with its help, range and default, unless `changes` replace them."""
    borrowed = replace(kind.offered()[name], **changes)
    return field(default=borrowed.default, metadata={"option": borrowed})


def _offered(kind: type) -> dict[str, Option]:
    types = typing.get_type_hints(kind)
    found: dict[str, Option] = {}
    for each in fields(kind):
        if "group" in each.metadata:
            inner = each.metadata["group"].offered()
            added = [inner[name] for name in each.metadata["offered"]]
        elif "option" in each.metadata:
            own = each.metadata["option"]
            added = [replace(own, name=own.name or each.name, type=types[each.name], default=each.default)]
        else:
            added = []
        for one in added:
            if one.name in found:
                raise TypeError(f"{kind.__name__} has two options named {one.name}")
            found[one.name] = one
    return found


_OFFERED: dict[type, dict[str, Option]] = {}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Options that check themselves, and can be written back as a command line."""

    MAIN: ClassVar[tuple[str, ...]] = ()
    """The few options that most runs need. `--help` shows them first."""

    def __post_init__(self) -> None:
        known = self.offered()
        for name, value in self.flags().items():
            known[name].check(value)

    @classmethod
    def offered(cls) -> dict[str, Option]:
        """The options of this class and of its groups, by the names that users know."""
        if cls not in _OFFERED:
            _OFFERED[cls] = _offered(cls)
        return _OFFERED[cls]

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> Self:
        """From values by the names that users know. Names that this class does not offer are passed over."""
        values = {}
        for each in fields(cls):
            if "group" in each.metadata:
                offered = {name: flags[name] for name in each.metadata["offered"] if name in flags}
                values[each.name] = each.metadata["group"].of(offered)
            elif "option" in each.metadata and (name := each.metadata["option"].name or each.name) in flags:
                values[each.name] = cls.offered()[name].convert(flags[name])
        return cls(**values)

    def flags(self) -> dict[str, Any]:
        """Every option's value, by the name that users know. `of` takes the same."""
        values = {}
        for each in fields(self):
            if "group" in each.metadata:
                inner = getattr(self, each.name).flags()
                values.update({name: inner[name] for name in each.metadata["offered"]})
            elif "option" in each.metadata:
                values[each.metadata["option"].name or each.name] = getattr(self, each.name)
        return values

    def settings(self) -> Settings:
        """The values that a result keeps."""
        known = self.offered()
        return Settings(**{name: value for name, value in self.flags().items() if known[name].stored})

    def changed(self) -> dict[str, Any]:
        """Those of the stored values that are not the default."""
        return self.without_defaults(vars(self.settings()))

    @classmethod
    def without_defaults(cls, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `flags` that this class offers as options, and that a command line would have to spell out."""
        known = {name: each for name, each in cls.offered().items() if not each.positional}
        return {name: value for name, value in flags.items() if name in known and value != known[name].default}

    def with_flags(self, **changes: Any) -> Self:
        return self.of({**self.flags(), **changes})

    def refuse(self, names: Iterable[str], reason: str, fix: str = "Leave it out.") -> None:
        """An option that would be ignored is an error."""
        changed = self.changed()
        for name in names:
            if name in changed:
                raise InputError(f"{flag(name)} {reason}", fix)

    def command(self, name: str) -> str:
        """The command line that gives these options, with defaults left out."""
        values = self.flags()
        arguments = [str(values[each.name]) for each in self.offered().values() if each.positional]
        return command_line(name, *arguments, **self.changed())


def command_line(command: str, /, *arguments: str, **flags: Any) -> str:
    """True is a switch and a tuple a repeated flag. None and False are left out."""
    words = ["holdback", command, *arguments]
    for name, value in flags.items():
        if value is True:
            words.append(flag(name))
        elif value is not None and value is not False:
            for item in value if isinstance(value, tuple) else [value]:
                words += [flag(name), str(item)]
    return shlex.join(words)
