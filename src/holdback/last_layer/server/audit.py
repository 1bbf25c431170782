"""One audit of a server, from settings to result."""

from collections.abc import Sequence
from dataclasses import replace

from holdback.last_layer.server.conclusion import Conclusion
from holdback.last_layer.server.examination import Examination
from holdback.last_layer.server.public_head import PublicHead, find_public_head, open_weights
from holdback.model.served import open_served
from holdback.results.audit import AuditResult
from holdback.run.run import Run
from holdback.servers.address import Address
from holdback.servers.failures import Changed
from holdback.servers.session import Server, connect
from holdback.servers.vocabulary import Vocabulary
from holdback.settings.audit import AuditSettings


def audit_server(settings: AuditSettings, address: Address, run: Run, bases: Sequence[str] = ()) -> AuditResult:
    """`bases` are all the values of `--base`, for a command that takes several."""
    progress, cache = run.progress, run.cache("server")
    opened = open_weights(settings.weights, settings, progress) if settings.weights else None
    weights, tokens = open_served(opened, settings, progress)
    head = PublicHead()
    if opened is not None and weights is not None:
        head = find_public_head(opened, weights, bases or settings.bases, settings, progress)
    del opened
    with connect(address, settings, cache) as client:

        def examine() -> Examination:
            seen = Examination(
                settings, Server(client, Vocabulary(tokens), settings.seed), weights, progress, head.is_public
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
    return replace(result, public_base=head.base, not_tried=(*result.not_tried, *head.not_tried))
