"""Reading a stored result of any released format version."""

import json
from pathlib import Path
from typing import get_args

from holdback.errors import InputError, first_line
from holdback.results.audit import AuditResult
from holdback.results.check import CheckResult
from holdback.results.codec import decode
from holdback.results.common import check_format
from holdback.results.deployment import JoinResult, SplitResult, TuneResult
from holdback.results.harden import HardenResult
from holdback.results.mark import MarkResult
from holdback.results.match import MatchResult
from holdback.results.migrations import migrated
from holdback.results.plan import PlanResult
from holdback.results.reproduction import ReproductionResult
from holdback.results.sweep import SweepResult
from holdback.results.verify import VerifyResult

RESULT_FILE = "result.json"
AnyResult = (
    PlanResult
    | CheckResult
    | VerifyResult
    | SweepResult
    | AuditResult
    | MatchResult
    | ReproductionResult
    | SplitResult
    | JoinResult
    | TuneResult
    | HardenResult
    | MarkResult
)
_KINDS: dict[str, type[AnyResult]] = {each.kind: each for each in get_args(AnyResult)}
_LARGEST_BYTES = 64 * 2**20


def result_path(path: Path) -> Path:
    return path / RESULT_FILE if path.is_dir() else path


def read_result(path: Path) -> AnyResult:
    """The result in a run folder, or in a JSON file."""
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
    if type(version) is not int or version < 1:
        raise InputError(f"{path} is not a holdback result", fix)
    check_format(path, version)
    if str(content.get("kind")) not in _KINDS:
        raise InputError(
            f"{path} is a {content.get('kind')!r} result, which this holdback does not know", "Upgrade holdback."
        )
    try:
        return decode(_KINDS[content["kind"]], migrated(content))
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}", "Run the command that made it again.") from error
