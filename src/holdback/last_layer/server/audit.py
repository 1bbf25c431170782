"""One audit of a server, from settings to result."""

import itertools
from collections.abc import Iterator
from typing import Any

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

_ROWS_AT_ONCE = 4096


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
        if client.resumed and (isinstance(seen.stop, Changed) or Conclusion(seen).verdict == "holds"):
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
    if (served.width, served.size) != (base.width, base.size):
        return False
    blocks = (range(start, min(start + _ROWS_AT_ONCE, served.size)) for start in range(0, served.size, _ROWS_AT_ONCE))
    pairs: Iterator[tuple[Any, Any]] = itertools.chain(
        [(served.bias, base.bias), (served.gain, base.gain), (served.shift, base.shift)],
        ((served.rows(block), base.rows(block)) for block in blocks),
    )
    return all(np.array_equal(own, public) for own, public in pairs)
