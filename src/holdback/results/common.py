"""What every result has."""

import platform
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from typing import Literal, get_args

from holdback.errors import InputError
from holdback.version import __version__

FORMAT_VERSION = 1

Verdict = Literal["holds", "inconclusive", "leaks"]
EXIT_CODES: dict[Verdict, int] = {"holds": 0, "leaks": 1, "inconclusive": 3}


def check_format(what: object, version: object) -> None:
    """Every stored file is read through this. Each released format opens; `docs/formats.md` lists them."""
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise InputError(f"{what} has format {version!r:.20}, which this holdback does not know", "Upgrade holdback.")


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Nothing measured is not "holds"."""
    return max(verdicts, key=get_args(Verdict).index, default="inconclusive")


@dataclass(frozen=True, kw_only=True)
class ModelSummary:
    name: str
    fingerprint: str
    """SHA-256 of the tensors in the checkpoint."""
    family: str
    parameters: int
    layer_parameters: tuple[int, ...]
    device: str
    dtype: str
    """The precision of the run, which need not be that of the files."""
    notes: tuple[str, ...] = ()
    """What was assumed or done in opening it, as sentences. Every summary and page shows them."""

    @property
    def depth(self) -> int:
        return len(self.layer_parameters)

    def share_of(self, layers: Sequence[int]) -> float:
        return sum(self.layer_parameters[index] for index in layers) / self.parameters


@dataclass(frozen=True, kw_only=True)
class Versions:
    holdback: str
    python: str
    torch: str
    transformers: str

    @classmethod
    def installed(cls) -> "Versions":
        return cls(
            holdback=__version__,
            python=platform.python_version(),
            torch=metadata.version("torch"),
            transformers=metadata.version("transformers"),
        )


@dataclass(frozen=True, kw_only=True)
class Result:
    format_version: int = FORMAT_VERSION
    kind: str
    command: str
    """The command line that repeats the run."""
    versions: Versions
    not_tried: tuple[str, ...]
    """What this result says nothing about, each as "name: reason"."""
    date: str | None = field(default=None, compare=False)
    """The day on which the run ended, as YYYY-MM-DD."""
