"""`holdback.check`."""

import functools
from collections.abc import Sequence
from pathlib import Path

from holdback.api.old_passes import withdraws_old_passes
from holdback.api.runs import Layers, PathLike, as_layers, execute, refuse_same_folder
from holdback.reporting.ci import check_ci_paths, write_ci_files
from holdback.results.check import CheckResult
from holdback.run.run import is_main_process
from holdback.settings.check import CheckFiles, CheckSettings, configured


@withdraws_old_passes
def check(
    model: PathLike | None = None,
    *,
    deployment: str | None = None,
    private: Layers | None = None,
    plan: PathLike | None = None,
    url: str | None = None,
    base: PathLike | Sequence[PathLike] | None = None,
    no_base: bool | None = None,
    no_relative: bool | None = None,
    budget: int | None = None,
    epsilon: float | None = None,
    keep_going: bool | None = None,
    outputs: str | None = None,
    seed: int | None = None,
    seeds: int | None = None,
    epochs: int | None = None,
    batch_tokens: int | None = None,
    precision: str | None = None,
    micro_batch_tokens: int | None = None,
    recompute: bool | None = None,
    data: PathLike | Sequence[PathLike] | None = None,
    scoring_rows: int | None = None,
    max_tokens: int | None = None,
    format: str | None = None,
    columns: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    split: str | None = None,
    authorized: bool | None = None,
    served_model: str | None = None,
    max_requests: int | None = None,
    rate: float | None = None,
    timeout: float | None = None,
    adversary_budget: int | None = None,
    tokenizer: PathLike | None = None,
    device: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool | None = None,
    allow_pickle: bool | None = None,
    config: PathLike | None = None,
    previous: PathLike | None = None,
    junit: PathLike | None = None,
    sarif: PathLike | None = None,
    out: PathLike | None = None,
    progress: bool = False,
) -> CheckResult:
    """Run all that the policy requires of one deployment of `model`, and give one verdict.

    Each argument is the flag of the same name in `holdback check --help`. None leaves it to `holdback.toml`, and then
    to the flag's default.
    """
    flags = configured(dict(locals()))
    layers = flags.get("private")
    settings = CheckSettings.of({"model": "", **flags, "private": None if layers is None else as_layers(layers)})
    files, out = CheckFiles.of(flags), flags.get("out")
    refuse_same_folder(settings.plan, out, "plan")
    check_ci_paths(files.junit, files.sarif)
    from holdback.evaluation.check import earlier_check, run_check

    earlier = earlier_check(Path(files.previous).expanduser(), settings) if files.previous else None
    result = execute(functools.partial(run_check, earlier=earlier), settings, out, progress)
    if is_main_process():
        write_ci_files(result, result.assessment, files.junit, files.sarif, files.config)
    return result
