"""`holdback.harden`."""

from collections.abc import Sequence

from holdback.api.runs import Layers, PathLike, as_layers, execute, refuse_same_folder
from holdback.results.harden import HardenResult
from holdback.settings.harden import HardenSettings


def harden(
    model: PathLike,
    *,
    out: PathLike,
    base: PathLike | None = None,
    private: Layers | None = None,
    keep: float = 0.9,
    curve: bool = False,
    from_base: bool = False,
    data: PathLike | Sequence[PathLike] = (),
    scoring_rows: int = 100,
    train_tokens: int | None = None,
    epochs: int = 2,
    learning_rate: float | None = None,
    batch_tokens: int | None = None,
    seed: int = 0,
    precision: str = "auto",
    micro_batch_tokens: int = 2048,
    recompute: bool = False,
    benchmarks: str | Sequence[str] = (),
    benchmark_data: PathLike | None = None,
    benchmark_rows: int | None = None,
    run_generated_code: bool = False,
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
    shard_mib: int = 512,
    progress: bool = False,
) -> HardenResult:
    """Move the fine-tune `model` into its first layers, and write `model/` under `out`, whose rest is the base.

    Each argument is the flag of the same name in `holdback harden --help`.
    """
    settings = HardenSettings.of({**locals(), "private": None if private is None else as_layers(private)})
    refuse_same_folder(model, out, "model")
    refuse_same_folder(base, out, "base")
    from holdback.hardening.hardener import harden_model

    return execute(harden_model, settings, out, progress)
