"""`holdback.sweep`."""

from collections.abc import Sequence

from holdback.api.old_passes import withdraws_old_passes
from holdback.api.runs import Layers, PathLike, as_layers, execute
from holdback.results.sweep import SweepResult
from holdback.settings.verify import SweepSettings


@withdraws_old_passes
def sweep(
    model: PathLike,
    *,
    private: Sequence[Layers] = (),
    prefixes: bool = False,
    every: int = 1,
    baselines: bool = False,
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
    out: PathLike | None = None,
    progress: bool = False,
) -> SweepResult:
    """Run the attacks against each single layer, each prefix, or each set of layers in `private`.

    Each argument is the flag of the same name in `holdback sweep --help`.
    """
    arguments = dict(locals())
    sets = tuple(map(as_layers, [private] if isinstance(private, str | int) else private))
    settings = SweepSettings.of({**arguments, "private": sets})
    from holdback.evaluation.sweeper import run_sweep

    return execute(run_sweep, settings, out, progress)
