"""What a run folder's stored work depends on. A run that differs in any of it is refused, by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from holdback.core.cache import Cache
from holdback.core.codec import encode
from holdback.core.errors import InputError

REVISION = 4
"""Of the code that trains and judges every attack. Raise it with each change to the numbers that it gives."""


@dataclass(frozen=True)
class Dependency:
    key: str
    label: str
    """For the error, after "differs in"."""
    value: Any
    shows_value: bool = False


def refuse_changes(cache: Cache, dependencies: Sequence[Dependency]) -> None:
    """A dependency that was not stored, such as an attack that was installed since, is no change."""
    stored = cache.read("identity", dict[str, Any])
    if stored is None:
        return
    if stored.get("revision") != REVISION:
        raise InputError(
            f"{cache.run_folder} holds a run that differs in the version of holdback's attacks",
            "Choose another --out to attack again. A finished result there still opens with `holdback report`.",
        )
    current = cache.processes.broadcast(encode(_values(dependencies)))
    for dependency in dependencies:
        now = current[dependency.key]
        then = stored.get(dependency.key, now)
        if then != now:
            change = f" ({then!r} then, {now!r} now)" if dependency.shows_value else ""
            raise InputError(
                f"{cache.run_folder} holds a run that differs in {dependency.label}{change}",
                "Repeat that run as it was, or choose another --out.",
            )


def commit(cache: Cache, dependencies: Sequence[Dependency]) -> None:
    """Tie the folder to these values."""
    refuse_changes(cache, dependencies)
    cache.once("identity", dict[str, Any], lambda: {"revision": REVISION, **_values(dependencies)})


def _values(dependencies: Sequence[Dependency]) -> dict[str, Any]:
    return {dependency.key: dependency.value for dependency in dependencies}
