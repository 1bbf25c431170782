"""The options of `harden`."""

from dataclasses import dataclass

from holdback.core.errors import InputError
from holdback.core.option_groups import (
    MODEL_HELP,
    BaseOptions,
    BenchmarkOptions,
    LoadOptions,
    TrainingOptions,
    seed_option,
    shard_option,
)
from holdback.core.options import Options, argument, group, option, option_of
from holdback.data.options import DataOptions

TRAIN_TOKENS = 131_072


@dataclass(frozen=True, kw_only=True)
class HardenTraining(TrainingOptions):
    epochs: int = option_of(TrainingOptions, "epochs", default=2, help="Passes over the training tokens.")


@dataclass(frozen=True, kw_only=True)
class HardenOptions(Options):
    MAIN = ("data", "base", "keep", "private")

    model: str = argument(MODEL_HELP)
    base: BaseOptions = group(BaseOptions, only=("base",))
    private: str | None = option(
        None, "The private prefix, such as 0-3. Default: the shortest that meets --keep.", takes="LAYERS"
    )
    keep: float = option(0.9, "The share of the fine-tune's gain to keep, above 0 and at most 1.", positive=1)
    curve: bool = option(False, "Also train prefixes of 1, 2, 4, 8... layers, to show what each keeps.")
    from_base: bool = option(
        False, "Train the prefix on --data from the base, with no distillation. Without --base, MODEL is the base."
    )
    seed: int = seed_option()
    data: DataOptions = group(DataOptions)
    scoring_rows: int = option(
        100, "Rows held out to measure the gain, up to a quarter of the data.", panel="Data", between=(2, 10**6)
    )
    train_tokens: int | None = option(
        None,
        f"Tokens to train on: --data, then text sampled from the model. Default: {TRAIN_TOKENS:,}, or with "
        "--from-base all of --data.",
        panel="Training",
        between=(64, 10**11),
    )
    training: HardenTraining = group(HardenTraining)
    benchmarks: BenchmarkOptions = group(BenchmarkOptions)
    loading: LoadOptions = group(LoadOptions)
    shard_mib: int = shard_option()

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.base.names) > 1:
            raise InputError("A model is hardened against one base", "Give --base once.")
        if self.from_base and not self.data.sources:
            raise InputError("--from-base has nothing to train on", "Give --data a file of examples.")
