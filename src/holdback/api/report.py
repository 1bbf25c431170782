"""`holdback.report` and `holdback.load_result`."""

from collections.abc import Sequence
from pathlib import Path

from holdback import policy
from holdback.api.runs import PathLike, write_page
from holdback.results.check import Decision
from holdback.results.common import worst
from holdback.results.storage import AnyResult, read_result, result_path
from holdback.run.files import has_mark, refuse_foreign, remove
from holdback.run.run import PAGE_MARK, REPORT_FILE
from holdback.settings.report import ReportSettings

RELEASE_FILE = "release.html"


def load_result(run: PathLike) -> AnyResult:
    """The result stored in a run folder or a JSON file, by this or any earlier release."""
    return read_result(Path(run).expanduser())


def report(run: PathLike, *more: PathLike, deployment: str | None = None, out: PathLike | None = None) -> Path:
    """Draw a run's page again from its stored result, or join several runs into a release decision.

    The page goes to the file `out` or else, for one run, beside its result and, for several, to `release.html`.
    Returns its path.
    """
    return Path(decide([run, *more], ReportSettings.of({"runs": (), "deployment": deployment, "out": out})).page)


def decide(runs: Sequence[PathLike], settings: ReportSettings) -> Decision:
    """Writes the page."""
    source, joined = result_path(Path(runs[0]).expanduser()), len(runs) > 1 or settings.deployment is not None
    beside = source.with_name(REPORT_FILE) if source.stem == "result" else source.with_suffix(".html")
    page = Path(settings.out).expanduser() if settings.out else Path(RELEASE_FILE) if joined else beside
    if (joined or settings.out) and has_mark(page, PAGE_MARK):
        # It is of other runs, and must not pass for this decision if these cannot be read.
        remove(page)
    results = [load_result(run) for run in runs]
    assessments = policy.assess_release(results, settings.deployment) if joined else policy.assess_run(results[0])
    refuse_foreign(page, PAGE_MARK, "a holdback page", "--out")
    write_page(results, page, assessments if joined else ())
    return Decision(
        verdict=worst(each.verdict for each in assessments) if assessments else None,
        date=max((result.date for result in results if result.date), default=None),
        deployments=tuple(assessments),
        page=str(page),
    )
