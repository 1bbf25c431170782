"""What every result has, and reading one that was stored."""

import json
import platform
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from holdback.core.codec import Settings, decode
from holdback.core.errors import InputError, first_line
from holdback.core.migrations import migrate_result
from holdback.version import __version__


@dataclass(frozen=True, kw_only=True)
class DataSummary:
    source: str
    """The path or hub name as given, or "built-in sample (model-written)"."""
    shape: str
    """How rows were understood: text, alpaca, choice, completion, chat, or mixed."""
    rows: int
    """Rows seen in the source, skipped ones included and blank ones not."""
    skipped: int
    """Rows that held nothing usable."""
    sampled: int
    """Rows drawn for this run."""
    cut: int
    """Drawn rows that were longer than the token limit and lost their end."""
    notes: tuple[str, ...] = ()
    """Why rows were skipped, and any assumption made in reading."""


FORMAT_VERSION = 2

Verdict = Literal["holds", "inconclusive", "leaks"]
EXIT_CODES: dict[Verdict, int] = {"holds": 0, "leaks": 1, "inconclusive": 3}


def check_format(what: object, version: object) -> None:
    """Every stored file is read through this. Each released format opens; `docs/commands.md` lists them."""
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        fix = "Write format_version as a number, without quotes." if isinstance(version, str) else "Upgrade holdback."
        raise InputError(f"{what} has format {version!r:.20}, which this holdback does not know", fix)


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
    settings: Settings
    versions: Versions
    not_tried: tuple[str, ...]
    """What this result says nothing about, each as "name: reason"."""
    date: str | None = field(default=None, compare=False)
    """The day on which the run ended, as YYYY-MM-DD."""


RESULT_FILE = "result.json"
_LARGEST_BYTES = 64 * 2**20

Kind = TypeVar("Kind", bound=Result)


def result_path(path: Path) -> Path:
    return path / RESULT_FILE if path.is_dir() else path


def read_result(path: Path, *kinds: type[Kind], fix: str = "Upgrade holdback.") -> Kind:
    """The result in a run folder or a JSON file. One of another kind is refused, with `fix`."""
    content = read_stored(path)
    for kind in kinds:
        if content["kind"] == kind.__dataclass_fields__["kind"].default:
            try:
                return decode(kind, content)
            except ValueError as error:
                cause = f"{result_path(path)} is damaged: {error}"
                raise InputError(cause, "Run the command that made it again.") from error
    raise InputError(f"{path} holds a {content['kind']!s:.40} result", fix)


def read_stored(path: Path) -> dict[str, Any]:
    """A result's JSON, in today's format."""
    path = result_path(path)
    fix = "Give the --out folder of a finished run."
    if not path.is_file():
        raise InputError(f"There is no {path}", fix)
    if path.stat().st_size > _LARGEST_BYTES:
        raise InputError(f"{path} is over 64 MiB, too large to be a holdback result", fix)
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({first_line(error)})", fix) from error
    version = content.get("format_version") if isinstance(content, dict) else None
    if type(version) is not int or version < 1 or "kind" not in content:
        raise InputError(f"{path} is not a holdback result", fix)
    check_format(path, version)
    return migrate_result(content)
