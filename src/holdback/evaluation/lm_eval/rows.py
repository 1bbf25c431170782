"""One model's scores, row by row, as plain data that survives a trip through JSON."""

from typing import TypeAlias, TypedDict


class ScoredRows(TypedDict):
    task: str
    """Scores with the same task were taken on the same rows, so they are not independent."""
    group: str
    metric: str
    shots: int
    chance: float
    """The mean over rows of what a uniform guess would score."""
    fingerprint: str
    """A digest of the rows and their prompts."""
    values: list[float]
    """From 0 to 1, in the same row order for every model."""


RowScores: TypeAlias = dict[str, ScoredRows]
