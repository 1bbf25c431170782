"""`holdback.reproduce`."""

import functools
from collections.abc import Sequence

from holdback.api.runs import PathLike, execute
from holdback.papers.registry import find_experiment, run_experiment
from holdback.results.reproduction import ReproductionResult
from holdback.settings.reproduce import ReproductionSettings


def reproduce(
    name: str,
    *,
    scale: str = "small",
    model: PathLike | None = None,
    data: PathLike | Sequence[PathLike] = (),
    benchmark_data: PathLike | None = None,
    budget: int | None = None,
    dry_run: bool = False,
    seed: int = 0,
    device: str = "auto",
    out: PathLike | None = None,
    progress: bool = False,
) -> ReproductionResult:
    """Run one of the papers' experiments, and set what it measures beside what the paper claims.

    Each argument is the flag of the same name in `holdback reproduce --help`. Nothing is written without `out`.
    Raises `InputError` for what cannot be used and `RunError` for a run that fails.
    """
    settings = ReproductionSettings.of(locals())
    experiment = find_experiment(settings)
    return execute(functools.partial(run_experiment, experiment), settings, out, progress)
