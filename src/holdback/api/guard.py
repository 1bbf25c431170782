"""`holdback.guard`, and the same filter as middleware."""

from collections.abc import Sequence

from holdback.api.runs import PathLike
from holdback.proxy.middleware import GuardMiddleware
from holdback.proxy.policy import GuardPolicy
from holdback.run.progress import Progress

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
    host: str = "127.0.0.1",
    port: int = 8081,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    progress: bool = False,
) -> None:
    """Run a proxy in front of the OpenAI-style server at `upstream`, until SIGINT or SIGTERM.

    Each argument is the flag of the same name in `holdback guard --help`. Raises `InputError` for what cannot be used.
    """
    arguments = dict(locals())
    from holdback.proxy.forwarding import Forwarder
    from holdback.web.listening import Listening, require_extra

    policy, listening = GuardPolicy.of(arguments), Listening.of(arguments)
    require_extra("guard")
    forwarder, notes = Forwarder(upstream), Progress(shown=progress)
    with listening.bound() as listener:
        notes.note(f"Guarding {forwarder.root}. Keep that address out of your callers' reach.")
        listening.run(GuardMiddleware(forwarder, policy), listener, notes)
