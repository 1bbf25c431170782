"""One audit of a server, from settings to result."""

import numpy as np

from holdback.last_layer.server.conclusion import Conclusion
from holdback.last_layer.server.examination import Examination
from holdback.model.served import ServedLayer, open_served
from holdback.results.audit import AuditResult
from holdback.run.run import Run
from holdback.servers.address import Address
from holdback.servers.failures import Changed
from holdback.servers.session import Server, connect
from holdback.servers.vocabulary import Vocabulary
from holdback.settings.audit import AuditSettings
from holdback.stats import Floats

_ROWS_AT_ONCE = 4096
_NORM_TOLERANCE = 1e-6
"""A checkpoint's gain and shift are fitted to its norm's float32 outputs, where a GGUF file's are read."""


def audit_server(settings: AuditSettings, address: Address, run: Run) -> AuditResult:
    progress, cache = run.progress, run.cache("server")
    weights, tokens = open_served(settings.weights, settings, progress)
    base, _ = open_served(settings.base, settings, progress)
    is_public = _same_layer(weights, base) if weights and base else None
    with connect(address, settings, cache) as client:

        def examine() -> Examination:
            seen = Examination(
                settings, Server(client, Vocabulary(tokens), settings.seed), weights, progress, is_public
            )
            seen.run()
            return seen

        seen = examine()
        # An old refusal does not show that a field is still refused.
        if client.resumed and (isinstance(seen.stop, Changed) or Conclusion(seen).verdict_on_probed == "holds"):
            progress.note("Asking again, since the server may have changed after the earlier run")
            client.forget()
            seen = examine()
        result = Conclusion(seen).result()
    # The next run must see the server as it is then, and the journal holds part of the layer.
    if not seen.can_go_on:
        cache.drop()
    return result


def _same_layer(served: ServedLayer, base: ServedLayer) -> bool:
    """Value for value. Quantising changes a layer by as much as tuning can, so the two cannot be told apart."""
    if (served.width, served.size, served.norm) != (base.width, base.size, base.norm):
        return False
    own, public = _norm_values(served), _norm_values(base)
    blocks = (range(start, min(start + _ROWS_AT_ONCE, served.size)) for start in range(0, served.size, _ROWS_AT_ONCE))
    return (
        bool(np.abs(own - public).max() <= _NORM_TOLERANCE * np.abs(public).max())
        and np.array_equal(_or_zeros(served.bias, served.size), _or_zeros(base.bias, base.size))
        and all(np.array_equal(served.rows(block), base.rows(block)) for block in blocks)
    )


def _norm_values(layer: ServedLayer) -> Floats:
    return np.concatenate([_or_zeros(layer.gain, layer.width), _or_zeros(layer.shift, layer.width)])


def _or_zeros(values: Floats | None, size: int) -> Floats:
    return np.zeros(size) if values is None else values
