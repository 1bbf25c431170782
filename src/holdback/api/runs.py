"""What the public functions share: their arguments' forms, and writing the run folder."""

import datetime
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from holdback.errors import InputError
from holdback.results.assessment import Assessment
from holdback.results.storage import AnyResult
from holdback.run.files import write_text
from holdback.run.progress import Progress
from holdback.run.run import REPORT_FILE, Run, is_main_process

PathLike = str | os.PathLike[str]
Layers = str | int | Iterable[int]
"""As `--private` takes them, or one index, or several."""
Settings = TypeVar("Settings")
ResultType = TypeVar("ResultType", bound=AnyResult)


def as_layers(layers: Layers) -> str:
    if isinstance(layers, str | int):
        return str(layers).strip()
    return ",".join(map(str, layers)) or "none"


def refuse_same_folder(source: PathLike | None, out: PathLike | None, what: str) -> None:
    if (
        source is not None
        and out is not None
        and Path(source).expanduser().resolve() == Path(out).expanduser().resolve()
    ):
        raise InputError(f"--out is the {what}'s own folder, whose result would be replaced", "Choose another --out.")


def execute(
    job: Callable[[Settings, Run], ResultType], settings: Settings, out: PathLike | None, progress: bool
) -> ResultType:
    run = Run(None if out is None else Path(out).expanduser(), Progress(shown=progress))
    with run.claimed():
        result = replace(job(settings, run), date=datetime.date.today().isoformat())
        if run.out and is_main_process():
            run.write_result(result)
            write_page([result], run.out / REPORT_FILE)
    return result


def write_page(results: Sequence[AnyResult], path: Path, decision: Sequence[Assessment] = ()) -> None:
    from holdback.reporting.page import render_page

    write_text(path, render_page(results, decision))
