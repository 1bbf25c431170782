"""`holdback.report` and `holdback.load_result`."""

from pathlib import Path

from holdback.api.runs import PathLike, write_page
from holdback.results.storage import AnyResult, read_result, result_path
from holdback.run.files import refuse_foreign
from holdback.run.run import REPORT_FILE

RELEASE_FILE = "release.html"
_PAGE_MARK = b'name="holdback-format-version"'


def load_result(run: PathLike) -> AnyResult:
    """The result stored in a run folder or a JSON file, by this or any earlier release."""
    return read_result(Path(run).expanduser())


def report(run: PathLike, *more: PathLike, out: PathLike | None = None) -> Path:
    """Draw a run's page again from its stored result, or join several runs into a release decision.

    The page goes to the file `out` or else, for one run, beside its result and, for several, to `release.html`.
    Returns its path.
    """
    results, source = [load_result(each) for each in (run, *more)], result_path(Path(run).expanduser())
    beside = source.with_name(REPORT_FILE) if source.stem == "result" else source.with_suffix(".html")
    page = Path(out).expanduser() if out is not None else Path(RELEASE_FILE) if more else beside
    refuse_foreign(page, _PAGE_MARK, "a holdback page", "--out")
    write_page(results, page)
    return page
