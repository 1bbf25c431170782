"""Sets of layers and numbers, as people write and read them. An unknown value says so."""

import math
import re
from collections.abc import Sequence

from holdback.core.errors import InputError
from holdback.core.results import DataSummary


def parse_layers(text: str, depth: int) -> tuple[int, ...]:
    """Such as "0", "0-3,7", "last", "all" or "none"."""
    named = {"none": range(0), "all": range(depth), "last": range(depth - 1, depth)}
    layers: set[int] = set()
    for piece in text.lower().split(","):
        if piece.strip() in named:
            layers.update(named[piece.strip()])
            continue
        ends = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:[-–]\s*([0-9]{1,9})\s*)?", piece)
        if not ends or (last := int(ends[2] or ends[1])) < int(ends[1]):
            raise InputError(f"{text[:60]!r} is not a set of layers", "Write it as 0, 0-3,7, last, all or none.")
        if last >= depth:
            raise InputError(f"The model has no layer {last}", f"Layers count from 0, so give 0 to {depth - 1}.")
        layers.update(range(int(ends[1]), last + 1))
    return tuple(sorted(layers))


def name_layers(layers: Sequence[int]) -> str:
    """Such as "layer 0", "layers 0-3, 7" or "no layer"."""
    if not layers:
        return "no layer"
    return ("layer " if len(layers) == 1 else "layers ") + layer_ranges(layers).replace(",", ", ")


def layer_ranges(layers: Sequence[int]) -> str:
    """As `--private` takes them: "0-3,7" or "none"."""
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs_of(layers)) or "none"


def runs_of(layers: Sequence[int]) -> list[range]:
    """The stretches of neighbouring layers."""
    runs: list[range] = []
    for index in sorted(layers):
        start = runs.pop().start if runs and runs[-1].stop == index else index
        runs.append(range(start, index + 1))
    return runs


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
    if value < 1000:
        return f"{value:.1f}"
    return f"{value:,.0f}" if value < 1e7 else f"{value:.0e}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe_data(summary: DataSummary) -> str:
    counts = f"{summary.sampled:,} drawn, {summary.cut:,} of those cut, {summary.skipped:,} skipped"
    return "; ".join([f"{summary.source}: {counted(summary.rows, 'row')} ({summary.shape}), {counts}", *summary.notes])


def printable(text: str) -> str:
    """A name from a user's file cannot move the cursor or break a line."""
    return "".join(character if character.isprintable() else " " for character in text)
