"""One audit of a server, from its options to its result."""

from collections.abc import Sequence
from dataclasses import replace

from holdback.auditing.options import AuditOptions
from holdback.auditing.result import AuditResult
from holdback.auditing.served import open_served
from holdback.auditing.server.conclusion import Conclusion
from holdback.auditing.server.examination import Examination
from holdback.auditing.server.public_head import PublicHead, find_public_head, open_weights
from holdback.auditing.server.session import Server, connect
from holdback.auditing.server.vocabulary import Vocabulary
from holdback.core.run import Run
from holdback.dialects.replies import Changed
from holdback.dialects.transport import Address


def audit_server(options: AuditOptions, address: Address, run: Run, bases: Sequence[str] = ()) -> AuditResult:
    """`bases` are all the values of `--base`, for a command that takes several."""
    progress, cache = run.progress, run.cache("server")
    opened = open_weights(options.weights, options, progress) if options.weights else None
    weights, tokens = open_served(opened, options.loading.with_base(options.base), progress)
    head = PublicHead()
    if opened is not None and weights is not None:
        head = find_public_head(opened, weights, bases or options.base.names, options, progress)
    del opened
    with connect(address, options.server, cache) as client:

        def examine() -> Examination:
            seen = Examination(
                options, Server(client, Vocabulary(tokens), options.seed), weights, progress, head.is_public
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
