"""`holdback.split`."""

from collections.abc import Sequence

from holdback.api.old_passes import withdraws_old_passes
from holdback.api.runs import Layers, PathLike, as_layers, execute, refuse_same_folder
from holdback.results.deployment import SplitResult
from holdback.settings.split import SplitSettings


@withdraws_old_passes
def split(
    model: PathLike,
    *,
    out: PathLike,
    private: Layers | None = None,
    plan: PathLike | None = None,
    verified: PathLike | Sequence[PathLike] = (),
    base: PathLike | Sequence[PathLike] | None = None,
    no_base: bool = False,
    accept_leak: bool = False,
    publish_settings: bool = False,
    shard_mib: int = 512,
    tokenizer: PathLike | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    progress: bool = False,
) -> SplitResult:
    """Write `model` as two bundles, `public/` and `private/` under `out`.

    Each argument is the flag of the same name in `holdback split --help`. Raises `LeakError`, and writes neither,
    if publishing `public/` would leak.
    """
    settings = SplitSettings.of({**locals(), "private": None if private is None else as_layers(private)})
    refuse_same_folder(plan, out, "plan")
    for folder in settings.verified:
        refuse_same_folder(folder, out, "verification")
    from holdback.deployment.splitting import split_model

    return execute(split_model, settings, out, progress)
