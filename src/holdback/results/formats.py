"""Numbers as people read them. An unknown value says so."""

import math

from holdback.results.reading import DataSummary

UNKNOWN = "n/a"


def percent(value: float | None, stderr: float | None = None) -> str:
    if value is None:
        return UNKNOWN
    if stderr is not None:
        return f"{percent(value)} ± {percent(stderr)}"
    # 99.7% must not read as a perfect copy, nor 0.3% as nothing.
    if 0.9995 <= value < 1:
        return "over 99.9%"
    return f"{value:.1%}" if 0 < abs(value) < 0.1 or 0.99 < value < 1 else f"{value:.0%}"


def number(value: float | None, stderr: float | None = None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:.2f}" if stderr is None else f"{value:.2f} ± {stderr:.2f}"


def perplexity(loss: float) -> str:
    value = math.exp(min(loss, 700))
    return f"{value:.1f}" if value < 1000 else f"{value:,.0f}" if value < 1e7 else f"{value:.0e}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe_data(summary: DataSummary) -> str:
    counts = f"{summary.sampled:,} drawn, {summary.cut:,} of those cut, {summary.skipped:,} skipped"
    return "; ".join([f"{summary.source}: {counted(summary.rows, 'row')} ({summary.shape}), {counts}", *summary.notes])


def printable(text: str) -> str:
    """A name from a user's file cannot move the cursor or break a line."""
    return "".join(character if character.isprintable() else " " for character in text)
