"""`holdback.match`."""

from collections.abc import Sequence

from holdback.api.runs import PathLike, execute
from holdback.results.match import MatchResult
from holdback.settings.common import BUDGET, RATE, TIMEOUT
from holdback.settings.trace import VECTORS, MatchSettings


def match(
    model: PathLike,
    url: str,
    *,
    vectors: int = VECTORS,
    seed: int = 0,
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
    """Test whether the server at `url` uses the last layer of `model`, a hub name, a folder or a GGUF file.

    Each argument is the flag of the same name in `holdback match --help`. Nothing is written without `out`.
    Raises `InputError` for what cannot be used. A server that fails gives a result whose `relation` is None.
    """
    settings = MatchSettings.of(locals())
    from holdback.provenance.matcher import match_server
    from holdback.servers.session import checked_address

    address = checked_address(settings.url, settings)
    return execute(lambda settings, run: match_server(settings, address, run.progress), settings, out, progress)
