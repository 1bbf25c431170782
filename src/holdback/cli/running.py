"""Running a public function as a command: its run folder, what it prints, and its exit code."""

import contextlib
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

from holdback.api.report import decide
from holdback.reporting.terminal import print_summary
from holdback.results.codec import to_json
from holdback.results.common import EXIT_CODES
from holdback.results.formats import printable
from holdback.results.storage import RESULT_FILE, AnyResult
from holdback.run.cache import digest
from holdback.run.run import REPORT_FILE, is_main_process
from holdback.settings.check import configured
from holdback.settings.report import ReportSettings

Runner = Callable[[Callable[..., Any], dict[str, Any]], None]

_INTERRUPTED = 130
_SAME_RUN = ("previous", "config", "junit", "sarif", "micro_batch_tokens", "recompute")


def run_job(function: Callable[..., AnyResult], flags: dict[str, Any]) -> None:
    """Print the result, and exit as its verdict says."""
    as_json, quiet = flags.pop("json", False), flags.pop("quiet", False)
    out = Path(flags.pop("out", None) or _default_folder(function, flags))
    try:
        # Libraries and a model's own code may print, and stdout is for the result.
        with contextlib.redirect_stdout(sys.stderr):
            result = function(**flags, out=out, progress=not quiet)
    except KeyboardInterrupt:
        print(printable(f"holdback: stopped. Run the same command again to resume in {out}."), file=sys.stderr)
        raise typer.Exit(_INTERRUPTED) from None
    if not is_main_process():
        return
    if as_json:
        sys.stdout.write(to_json(result))
    else:
        print_summary(result)
        print(printable(f"Wrote {out / RESULT_FILE} and {out / REPORT_FILE}"))
    if verdict := getattr(result, "verdict", None):
        raise typer.Exit(EXIT_CODES[verdict])


def run_server(function: Callable[..., None], flags: dict[str, Any]) -> None:
    function(**flags, progress=True)


def run_report(_function: Callable[..., Path], flags: dict[str, Any]) -> None:
    settings = ReportSettings.of(flags)
    decision = decide(flags["runs"], settings)
    if settings.json:
        sys.stdout.write(to_json(decision))
    else:
        print(*map(printable, [*(each.reason for each in decision.deployments), f"Wrote {decision.page}"]), sep="\n")
    if settings.exit_code:
        raise typer.Exit(EXIT_CODES[decision.verdict or "inconclusive"])


def run_check(function: Callable[..., AnyResult], flags: dict[str, Any]) -> None:
    """The file may name the model and the run folder, so it is read before the folder is chosen."""
    run_job(function, configured(flags))


def _default_folder(function: Callable[..., Any], flags: dict[str, Any]) -> Path:
    """The same command gets the same folder, so that it resumes, and another gets its own."""
    parameters = inspect.signature(function).parameters
    subject = re.sub(r"[^\w.-]+", "-", Path(flags.get(next(iter(parameters)), "")).name)[:60]
    given = {name: v for name, v in sorted(flags.items()) if v != parameters[name].default and name not in _SAME_RUN}
    return Path("holdback-runs") / f"{function.__name__}-{subject}-{digest(given)[:6]}"
