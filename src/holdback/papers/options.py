"""The options of `reproduce`."""

from dataclasses import dataclass

from holdback.core.option_groups import BenchmarkOptions, LoadOptions, seed_option
from holdback.core.options import Options, argument, option, option_of
from holdback.data.options import DataOptions


@dataclass(frozen=True, kw_only=True)
class ReproductionOptions(Options):
    MAIN = ("scale", "dry_run")

    name: str = argument("The experiment: geometry, collapse or ex-priv.", takes=None)
    scale: str = option(
        "small", "small, for a CPU, or paper, for the paper's own settings.", choices=("small", "paper")
    )
    model: str | None = option(
        None, "Measure this hub name or folder, not the experiment's own.", panel="Model", takes="PATH"
    )
    data: tuple[str, ...] = option_of(DataOptions, "data")
    benchmark_data: str | None = option_of(BenchmarkOptions, "benchmark_data")
    budget: int | None = option(None, "The query tokens of each attack. Default: the scale's own.", between=(2, 10**9))
    dry_run: bool = option(False, "Say what would be run, and run nothing.")
    seed: int = seed_option()
    device: str = option_of(LoadOptions, "device")
