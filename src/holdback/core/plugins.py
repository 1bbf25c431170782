"""Classes by name: those of one of holdback's packages, and those that installed packages add."""

import importlib
import pkgutil
from collections.abc import Iterator
from importlib import metadata
from typing import ClassVar, Generic, Protocol, TypeVar

from holdback.core.errors import InputError, first_line


class Named(Protocol):
    name: ClassVar[str]


Kind = TypeVar("Kind", bound=Named)
Registered = TypeVar("Registered", bound=type)


class Registry(Generic[Kind]):
    """`package` holds the built-in classes, and is also the name of the group of entry points."""

    def __init__(self, package: str, noun: str, flag: str) -> None:
        self._package = package
        self._noun = noun
        self._flag = flag
        self._classes: dict[str, type[Kind]] = {}

    def register(self, kind: Registered) -> Registered:
        """A class decorator. A name cannot be taken over, so no plug-in can stand in for a stronger built-in."""
        if not kind.__module__.startswith(self._package + "."):
            self._import_own()
        name = vars(kind).get("name")
        if not isinstance(name, str):
            raise InputError(f"The {self._noun} {kind.__name__} has no name", 'Set name = "..." on its class.')
        claimant: object = self._classes.setdefault(name, kind)
        if claimant is not kind:
            raise InputError(f"Two classes claim to be the {self._noun} {name}", "Rename or uninstall the plug-in.")
        return kind

    def __iter__(self) -> Iterator[type[Kind]]:
        self._import_own()
        for entry in metadata.entry_points(group=self._package):
            try:
                self.register(entry.load())
            except Exception as error:  # Another package's import raises whatever it likes.
                raise InputError(
                    f"The {self._noun} plug-in {entry.value} cannot be loaded ({first_line(error)})",
                    "Repair or uninstall its package.",
                ) from error
        return iter(list(self._classes.values()))

    def __getitem__(self, name: str) -> type[Kind]:
        known = {kind.name: kind for kind in self}
        if name not in known:
            raise InputError(f"There is no {self._noun} {name[:60]!r}", f"{self._flag} takes: {', '.join(known)}.")
        return known[name]

    def _import_own(self) -> None:
        for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
            importlib.import_module(f"{self._package}.{module.name}")
