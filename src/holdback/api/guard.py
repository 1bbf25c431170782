"""`holdback.guard`, and the same filter as middleware."""

from collections.abc import Sequence

from holdback.api.runs import PathLike
from holdback.proxy.middleware import GuardMiddleware
from holdback.proxy.policy import GuardPolicy
from holdback.run.progress import Progress
from holdback.settings.guard import GuardSettings

__all__ = ["GuardMiddleware", "GuardPolicy", "guard"]


def guard(
    upstream: str,
    *,
    top_logprobs: int = 5,
    bias_tokens: int = 0,
    bias_limit: float = 100.0,
    decimals: int | None = None,
    noise: float | None = None,
    allow_schemas: bool = False,
    allow_field: str | Sequence[str] = (),
    allow_embeddings: bool = False,
    close_route: str | Sequence[str] = (),
    max_choices: int = 128,
    max_output_tokens: int | None = None,
    max_body_mib: int = 16,
    timeout: float = 3600.0,
    keys: PathLike | None = None,
    usage: PathLike | None = None,
    requests_per_minute: int = 600,
    slots: int = 4,
    cors_origin: str | Sequence[str] = (),
    host: str = "127.0.0.1",
    port: int = 8081,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    progress: bool = False,
) -> None:
    """Run a proxy in front of the inference server at `upstream`, until SIGINT or SIGTERM.

    Each argument is the flag of the same name in `holdback guard --help`. Raises `InputError` for what cannot be used.
    """
    arguments = dict(locals())
    from holdback.web.listening import Listening, require_extra

    settings, policy, listening = GuardSettings.of(arguments), GuardPolicy.of(arguments), Listening.of(arguments)
    require_extra("guard")
    from holdback.proxy.app import guarding

    notes = Progress(shown=progress)
    with listening.bound() as listener, guarding(settings, policy, notes) as app:
        listening.run(app, listener, notes)
