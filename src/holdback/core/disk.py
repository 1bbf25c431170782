"""Refusing a run that cannot fit on the disk, before it does its work."""

import shutil
from contextlib import suppress
from pathlib import Path

from holdback.core.errors import InputError


def require_room(folder: Path, needed: float, smaller: str = "", *, flag: str = "--out") -> None:
    """`needed` is in bytes. `smaller` says how to ask for a run that needs less, such as "lower --budget"."""
    free = free_disk(folder)
    if needed > free:
        fix = f"Free some space, or give {flag} a folder on a larger disk"
        raise InputError(
            f"This run needs about {disk_size(needed)} of disk in {folder}, and {disk_size(free)} is free",
            f"{fix}, or {smaller}." if smaller else f"{fix}.",
        )


def free_disk(folder: Path) -> int:
    """The folder need not exist yet."""
    folder = folder.absolute()
    return shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free


def bytes_in(folder: Path) -> int:
    """What a stopped run has stored already, and so does not need again."""
    total = 0
    for path in folder.rglob("*"):
        # Under torchrun, another process may rename a file meanwhile.
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def disk_size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
