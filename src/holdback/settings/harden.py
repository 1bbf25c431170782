"""The flags of `harden`."""

import math
from dataclasses import dataclass

from holdback.errors import InputError
from holdback.settings.common import (
    MODEL_HELP,
    BenchmarkSettings,
    DataSettings,
    LoadSettings,
    MemorySettings,
    ShardFlag,
)
from holdback.settings.flags import argument, option

TRAIN_TOKENS = 131_072


@dataclass(frozen=True, kw_only=True)
class HardenSettings(ShardFlag, BenchmarkSettings, MemorySettings, LoadSettings, DataSettings):
    model: str = argument(MODEL_HELP)
    base: str | None = option(None, "The public model that it was tuned from. Default: the nearest public ancestor.")
    private: str | None = option(None, "The private prefix, such as 0-3. Default: the shortest that meets --keep.")
    keep: float = option(0.9, "The share of the fine-tune's gain to keep, above 0 and at most 1.", positive=1)
    curve: bool = option(False, "Also train prefixes of 1, 2, 4, 8... layers, to show what each keeps.")
    from_base: bool = option(
        False, "Train the prefix on --data from the base, with no distillation. Without --base, MODEL is the base."
    )
    train_tokens: int | None = option(
        None,
        f"Tokens to train on: --data, then text sampled from the model. Default: {TRAIN_TOKENS:,}, or with "
        "--from-base all of --data.",
        panel="Training",
        between=(64, 10**11),
    )
    epochs: int = option(2, "Passes over those tokens.", panel="Training", between=(1, 1000))
    learning_rate: float | None = option(None, "Default: searched for.", panel="Training", positive=math.inf)
    batch_tokens: int | None = option(
        None, "Tokens per step. Default: 512, or more in a long run.", panel="Training", between=(2, 2**24)
    )
    precision: str = option(
        "auto",
        "Of matrix products: float32, bfloat16, or auto, which takes bfloat16 where it is harmless.",
        panel="Training",
        choices=("auto", "float32", "bfloat16"),
    )
    scoring_rows: int = option(
        100, "Rows held out to measure the gain, up to a quarter of the data.", panel="Data", between=(2, 10**6)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.from_base and not self.data:
            raise InputError("--from-base has nothing to train on", "Give --data a file of examples.")

    @property
    def bases(self) -> tuple[str, ...]:
        return (self.base,) if self.base else ()
