"""`holdback.serve`."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from holdback.api.runs import PathLike
from holdback.errors import InputError
from holdback.run.progress import Progress
from holdback.settings.serve import ServeSettings


def serve(
    private: PathLike,
    *,
    verified: PathLike | None = None,
    accept_leak: bool = False,
    mark: bool = False,
    mark_kl: float = 0.005,
    whole: bool = False,
    public: PathLike | None = None,
    adapter: str | Sequence[str] = (),
    top_logprobs: int = 5,
    chat_template: PathLike | None = None,
    keys: PathLike | None = None,
    usage: PathLike | None = None,
    show_usage: bool = False,
    log_requests: bool = False,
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
    if show_usage:
        _print_usage(settings)
        return
    from holdback.web.listening import Listening, is_loopback, require_extra

    listening = Listening.of(vars(settings))
    require_extra("serve")
    notes = Progress(shown=progress)
    with listening.bound() as listener:
        if keys is None and not is_loopback(listener):
            raise InputError(f"Without keys, anyone who can reach {host} could use the model", "Add --keys FILE.")
        from holdback.deployment.serve.app import serving

        with serving(settings, notes) as app:
            listening.run(app, listener, notes)


def _print_usage(settings: ServeSettings) -> None:
    from holdback.results.formats import printable
    from holdback.web.keys import Keys
    from holdback.web.usage import Usage

    customers, path = Keys(Path(settings.keys or "").expanduser()).customers, settings.usage_path
    if settings.usage and path and not path.exists():
        raise InputError(f"There is no usage file at {path}", "Check --usage.")
    with contextlib.closing(Usage(path if path and path.exists() else None)) as usage:
        rows = [(printable(each.name), each.quota, usage.spent(each.name), usage.left(each)) for each in customers]
    width = max(len("Key"), *(len(name) for name, *_ in rows))
    print(f"{'Key':{width}}", *(f"{title:>15}" for title in ("Quota", "Spent", "Left")))
    for name, *counts in rows:
        print(f"{name:{width}}", *(f"{count:>15,}" for count in counts))
