"""`holdback.mark`."""

from collections.abc import Sequence

from holdback.api.runs import PathLike, execute, refuse_same_folder
from holdback.results.mark import MarkResult
from holdback.settings.trace import MARK_KL, ROW_TOKENS, MarkSettings


def mark(
    model: PathLike,
    *,
    out: PathLike,
    customer: str | None = None,
    base: PathLike | None = None,
    kl: float = MARK_KL,
    seed: int = 0,
    data: PathLike | Sequence[PathLike] = (),
    max_tokens: int = ROW_TOKENS,
    format: str | None = None,
    columns: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    split: str | None = None,
    shard_mib: int = 512,
    tokenizer: PathLike | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    progress: bool = False,
) -> MarkResult:
    """Write a copy of `model` that carries `customer`'s mark, as `model/` under `out`.

    The owner's secret is read from HOLDBACK_MARK_KEY. Each argument is the flag of the same name in
    `holdback mark --help`.
    """
    settings = MarkSettings.of(locals())
    refuse_same_folder(model, out, "model")
    from holdback.provenance.mark import mark_model

    return execute(mark_model, settings, out, progress)
