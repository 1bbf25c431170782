"""`holdback.harden`."""

from holdback.api.runs import PathLike
from holdback.results.harden import HardenResult


def harden(model: PathLike, *, out: PathLike, progress: bool = False) -> HardenResult:
    raise NotImplementedError
