"""`holdback.audit`."""

from collections.abc import Sequence

from holdback.api.old_passes import withdraws_old_passes
from holdback.api.runs import PathLike, execute
from holdback.results.audit import AuditResult
from holdback.settings.audit import ADVERSARY_BUDGET, AuditSettings
from holdback.settings.common import BUDGET, RATE, TIMEOUT


@withdraws_old_passes
def audit(
    target: PathLike,
    *,
    base: PathLike | None = None,
    full: bool = False,
    defences: bool = False,
    logits: bool = False,
    save_layer: bool = False,
    adversary_budget: int = ADVERSARY_BUDGET,
    seed: int = 0,
    weights: PathLike | None = None,
    price: float | None = None,
    dry_run: bool = False,
    authorized: bool = False,
    served_model: str | None = None,
    route: str | Sequence[str] = (),
    budget: int = BUDGET,
    rate: float = RATE,
    timeout: float = TIMEOUT,
    tokenizer: PathLike | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    out: PathLike | None = None,
    progress: bool = False,
) -> AuditResult:
    """Measure what the outputs of `target`, a hub name, a folder or a server's address, give away of its last layer.

    Each argument is the flag of the same name in `holdback audit --help`. Nothing is written without `out`.
    Raises `InputError` for what cannot be used and `RunError` for a run that fails. A server that fails gives an
    inconclusive result.
    """
    settings = AuditSettings.of(locals())
    if settings.is_server:
        from holdback.last_layer.server.audit import audit_server
        from holdback.servers.session import checked_address

        address = checked_address(settings.target, settings)
        return execute(lambda settings, run: audit_server(settings, address, run), settings, out, progress)
    from holdback.last_layer.model_audit import audit_model

    return execute(audit_model, settings, out, progress)
