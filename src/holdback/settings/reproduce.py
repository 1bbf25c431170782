"""The flags of `reproduce`."""

from dataclasses import dataclass

from holdback.settings.common import BenchmarkSettings, DataSettings, DeviceFlag, SeedFlag
from holdback.settings.flags import argument, option, with_default


@dataclass(frozen=True, kw_only=True)
class ReproductionSettings(DeviceFlag, SeedFlag):
    name: str = argument("The experiment: geometry, collapse or ex-priv.")
    scale: str = option(
        "small", "small, for a CPU, or paper, for the paper's own settings.", choices=("small", "paper")
    )
    model: str | None = option(None, "Measure this hub name or folder, not the experiment's own.", panel="Model")
    data: tuple[str, ...] = with_default(DataSettings, "data")
    benchmark_data: str | None = with_default(BenchmarkSettings, "benchmark_data")
    budget: int | None = option(None, "The query tokens of each attack. Default: the scale's own.", between=(2, 10**9))
    dry_run: bool = option(False, "Say what would be run, and run nothing.")
