"""`holdback.join`."""

from holdback.api.runs import PathLike, execute
from holdback.results.deployment import JoinResult
from holdback.settings.split import JoinSettings


def join(
    public: PathLike, private: PathLike, *, out: PathLike, shard_mib: int = 512, progress: bool = False
) -> JoinResult:
    """Write the model that two bundles came from, with its tensors bit for bit, as `model/` under `out`."""
    settings = JoinSettings.of(locals())
    from holdback.deployment.joining import join_bundles

    return execute(join_bundles, settings, out, progress)
