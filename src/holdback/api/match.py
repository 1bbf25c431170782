"""`holdback.match`."""

from collections.abc import Sequence

from holdback.api.old_passes import withdraws_old_passes
from holdback.api.runs import PathLike, execute, refuse_same_folder
from holdback.errors import InputError
from holdback.results.match import MatchResult
from holdback.settings.common import BUDGET, RATE, TIMEOUT
from holdback.settings.trace import EVIDENCE_TOKENS, ROW_TOKENS, VECTORS, MatchSettings


@withdraws_old_passes
def match(
    model: PathLike,
    url: PathLike,
    *,
    base: PathLike | Sequence[PathLike] | None = None,
    no_base: bool = False,
    no_relative: bool = False,
    customer: str | Sequence[str] = (),
    keys: PathLike | None = None,
    tokens: int = EVIDENCE_TOKENS,
    vectors: int = VECTORS,
    seed: int = 0,
    data: PathLike | Sequence[PathLike] = (),
    max_tokens: int = ROW_TOKENS,
    format: str | None = None,
    columns: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    split: str | None = None,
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
) -> MatchResult:
    """Tell whether a suspect comes from `model`, and which customer's copy it is.

    `url` is the suspect: a folder, a hub name, an adapter, a GGUF file or an address. Each argument is the flag of the
    same name in `holdback match --help`. Nothing is written without `out`. Raises `InputError` for what cannot be
    used. Where the evidence cannot tell, as when a server fails, `origin` and `relation` are None.
    A suspect's server is sent stretches of `data`, and no key but `HOLDBACK_SUSPECT_KEY`.
    """
    settings = MatchSettings.of(locals())
    refuse_same_folder(url, out, "suspect")
    from holdback.model.gguf_file import is_gguf
    from holdback.provenance.match import match_suspect
    from holdback.servers.session import checked_address

    address = checked_address(settings.url, settings) if settings.is_server else None
    if address and not address.loopback and not settings.data and not is_gguf(settings.model):
        raise InputError(
            "The built-in text is public, so a suspect's server could recognise it and answer with another model",
            "Give --data. Stretches of it are sent as prompts, so take text that is not private and does not name you.",
        )
    return execute(lambda settings, run: match_suspect(settings, address, run.progress), settings, out, progress)
