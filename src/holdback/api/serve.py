"""`holdback.serve`."""

from collections.abc import Sequence

from holdback.api.runs import PathLike
from holdback.errors import InputError
from holdback.run.progress import Progress
from holdback.settings.serve import ServeSettings


def serve(
    private: PathLike,
    *,
    verified: PathLike | None = None,
    accept_leak: bool = False,
    whole: bool = False,
    public: PathLike | None = None,
    adapter: str | Sequence[str] = (),
    top_logprobs: int = 5,
    keys: PathLike | None = None,
    usage: PathLike | None = None,
    max_batch: int = 64,
    max_length: int = 8192,
    max_batch_tokens: int = 32_768,
    cache_mib: int = 1024,
    expiry: float = 600.0,
    host: str = "127.0.0.1",
    port: int = 8000,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    progress: bool = False,
) -> None:
    """Serve the bundle `private`, or with `whole` both halves, until SIGINT or SIGTERM.

    Each argument is the flag of the same name in `holdback serve --help`.
    """
    settings = ServeSettings.of(locals())
    from holdback.web.listening import Listening, is_loopback, require_extra

    listening = Listening.of(vars(settings))
    require_extra("serve")
    notes = Progress(shown=progress)
    with listening.bound() as listener:
        if keys is None and not is_loopback(listener):
            raise InputError(f"Without keys, anyone who can reach {host} could use the model", "Add --keys FILE.")
        from holdback.deployment.serve.starting import serving

        with serving(settings, notes) as app:
            listening.run(app, listener, notes)
