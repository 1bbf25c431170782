"""`holdback.tune`."""

from collections.abc import Sequence

from holdback.api.runs import PathLike, execute
from holdback.results.deployment import TuneResult
from holdback.settings.tune import TuneSettings
from holdback.web.addresses import server_root


def tune(
    public: PathLike,
    *,
    out: PathLike,
    data: PathLike | Sequence[PathLike] = (),
    url: str | None = None,
    private_bundle: PathLike | None = None,
    lora: int | None = None,
    epochs: int = 1,
    learning_rate: float | None = None,
    batch_tokens: int = 2048,
    rows: int = 100_000,
    seed: int = 0,
    states: PathLike | None = None,
    precision: str = "float32",
    micro_batch_tokens: int = 2048,
    recompute: bool = False,
    max_tokens: int = 512,
    format: str | None = None,
    columns: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    split: str | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
    progress: bool = False,
) -> TuneResult:
    """Fine-tune the layers of the bundle `public`, into `public/` under `out` or, with `lora`, into `adapter/`.

    Each argument is the flag of the same name in `holdback tune --help`. The server's key comes from the variable
    `HOLDBACK_API_KEY`.
    """
    settings = TuneSettings.of(locals())
    if url is not None:
        server_root(url)  # An address with a password in it must not reach the result.
    from holdback.deployment.tuning.tuner import tune_public

    return execute(tune_public, settings, out, progress)
