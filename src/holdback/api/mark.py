"""`holdback.mark`."""

from holdback.api.runs import PathLike
from holdback.results.mark import MarkResult


def mark(model: PathLike, *, out: PathLike, progress: bool = False) -> MarkResult:
    raise NotImplementedError
