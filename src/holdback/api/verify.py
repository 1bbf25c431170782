"""`holdback.verify`."""

import os
from collections.abc import Sequence

from holdback.api.old_passes import withdraws_old_passes
from holdback.api.runs import Layers, PathLike, as_layers, execute, refuse_same_folder
from holdback.policy import assess_verification
from holdback.reporting.ci import check_ci_paths, write_ci_files
from holdback.results.verify import VerifyResult
from holdback.run.run import is_main_process
from holdback.settings.verify import VerifySettings


@withdraws_old_passes
def verify(
    model: PathLike,
    *,
    private: Layers | None = None,
    plan: PathLike | None = None,
    search: bool = False,
    stop_at_leak: bool = False,
    deployment: str = "split",
    outputs: str = "logits",
    attacks: str | Sequence[str] = (),
    copiers: str | Sequence[str] = (),
    budget: int | None = None,
    base: PathLike | Sequence[PathLike] | None = None,
    no_base: bool = False,
    no_relative: bool = False,
    epsilon: float = 0.2,
    defence: str | None = None,
    strength: float | None = None,
    customer: str | None = None,
    preset: str = "default",
    seeds: int | None = None,
    seed: int = 0,
    epochs: int | None = None,
    learning_rate: float | None = None,
    batch_tokens: int | None = None,
    precision: str = "auto",
    micro_batch_tokens: int = 2048,
    recompute: bool = False,
    benchmarks: str | Sequence[str] = (),
    benchmark_data: PathLike | None = None,
    benchmark_rows: int | None = None,
    run_generated_code: bool = False,
    data: PathLike | Sequence[PathLike] = (),
    scoring_rows: int | None = None,
    max_tokens: int = 512,
    format: str | None = None,
    columns: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    split: str | None = None,
    tokenizer: PathLike | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    save_replicas: bool = False,
    junit: PathLike | None = None,
    out: PathLike | None = None,
    progress: bool = False,
) -> VerifyResult:
    """Simulate people who copy `model` with these layers private, and say for each whether the choice holds.

    Each argument is the flag of the same name in `holdback verify --help`. Without `out`, the work is done in a
    temporary folder and cannot resume.
    """
    settings = VerifySettings.of({**locals(), "private": None if private is None else as_layers(private)})
    refuse_same_folder(plan, out, "plan")
    junit = None if junit is None else os.fspath(junit)
    check_ci_paths(junit)
    from holdback.evaluation.verifier import run_verification

    result = execute(run_verification, settings, out, progress)
    if is_main_process():
        write_ci_files(result, assess_verification(result), junit)
    return result
