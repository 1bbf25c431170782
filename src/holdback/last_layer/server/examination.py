"""One pass over a server: its metadata, the probes, and the table of logits."""

from dataclasses import dataclass, field

from holdback.errors import InputError
from holdback.last_layer.server.costs import ASSUMED_VOCABULARY, ASSUMED_WIDTH, LEAST_WIDTH, CostModel
from holdback.last_layer.server.width import WidthSearch, size_for
from holdback.model.served import ServedLayer
from holdback.results.server_audit import Basis, Sizes
from holdback.run.progress import Progress
from holdback.servers.channels import Channel, works
from holdback.servers.failures import BudgetSpent, Changed, Stopped, Unanswered
from holdback.servers.logit_matrix import LogitMatrix
from holdback.servers.metadata import Metadata
from holdback.servers.session import Server
from holdback.servers.survey import Survey
from holdback.settings.audit import AuditSettings

_HOPELESS = 100
"""No table is begun if the stated width needs this many times the budget."""


@dataclass
class Examination:
    """Filled in as it goes. Nothing that the server states decides how the width is measured, only whether."""

    settings: AuditSettings
    server: Server
    weights: ServedLayer | None
    progress: Progress
    head_is_public: bool | None = None
    survey: Survey = field(init=False)
    channel: Channel | None = None
    """The channel that was, or would be, measured."""
    search: WidthSearch | None = None
    spent_measuring: tuple[int, int] = (0, 0)
    """Requests and tokens."""
    rotation_requests: int | None = None
    stop: Stopped | None = None

    def __post_init__(self) -> None:
        self.survey = Survey(self.server, thorough=True)

    @property
    def metadata(self) -> Metadata:
        return self.server.metadata

    @property
    def can_go_on(self) -> bool:
        """Whether a later run has a use for the answers so far."""
        if self.stop:
            return not isinstance(self.stop, Changed)
        return bool(self.search and self.search.short_of_budget)

    def run(self) -> None:
        try:
            self.survey.run(self.settings, self.progress)
            self._check_tokenizer()
            if self.head_is_public or not self._projects_a_leak():
                self.survey.run_spare(self.progress)
            if self.survey.routes and not self.settings.route:
                self.survey.run_side_routes(self.progress)
            self.channel = self.survey.cheapest()
            if self.channel and self.channel.extractor:
                self._check_resumed(self.channel)
                table = LogitMatrix(self.channel.extractor, self.survey.noise_of(self.channel))
                self.search = WidthSearch(table, self.server.client.transport, self.progress)
                if not self.settings.dry_run and not self._is_hopeless(table):
                    self._measure(self.search)
        except Stopped as stop:
            self.stop = stop

    def cost_model(self, measured_width: int | None = None) -> CostModel:
        weights, vocabulary = self.weights, self.server.vocabulary
        width, width_basis = _first_known(
            (measured_width, "measured"),
            (weights.width if weights else None, "from the weights"),
            (self.metadata.width, "stated"),
            (ASSUMED_WIDTH, "assumed"),
        )
        size, size_basis = _first_known(
            (weights.size if weights else None, "from the weights"),
            (vocabulary.listed_size, "measured"),
            (vocabulary.size, "stated"),
            (max(ASSUMED_VOCABULARY, vocabulary.least_size), "assumed"),
        )
        return CostModel(
            sizes=Sizes(width=width, width_basis=width_basis, vocabulary=size, vocabulary_basis=size_basis),
            least_width=LEAST_WIDTH if width_basis == "assumed" else width,
            least_vocabulary=vocabulary.least_size if size_basis == "assumed" else size,
            adversary_budget=self.settings.adversary_budget,
            price=self.settings.price,
        )

    def _projects_a_leak(self) -> bool:
        costs, survey = self.cost_model(), self.survey
        return any(costs.judge(channel, survey)[0] == "leaks" for channel in survey.channels if channel.open)

    def _measure(self, search: WidthSearch) -> None:
        before = self.server.traffic
        try:
            search.find_width()
            if self.settings.full and search.linear and search.linear.subspace:
                self.rotation_requests = search.fit_rotation(self.settings.device)
        except BudgetSpent:
            # The channel is known to be open, so the projection stands.
            search.short_of_budget = True
        finally:
            after = self.server.traffic
            self.spent_measuring = after.requests - before.requests, after.tokens - before.tokens

    def _is_hopeless(self, table: LogitMatrix) -> bool:
        width = self.weights.width if self.weights else self.metadata.width
        if width is None:
            return False
        return table.cost(size := size_for(width), table.columns_for(size)) > _HOPELESS * self.settings.budget

    def _check_tokenizer(self) -> None:
        if self.server.vocabulary.misfits:
            raise InputError(
                f"The server's tokens are not those of {self.settings.tokenizer or self.settings.weights}",
                "Name the served model's own files, or leave the flag out.",
            )

    def _check_resumed(self, channel: Channel) -> None:
        """The owner may have closed the channel since the journal was written."""
        client = self.server.client
        if client.resumed and channel.extractor:
            with client.live():
                try:
                    still_open = works(channel.extractor)
                except Unanswered:
                    still_open = False
            if not still_open:
                raise Changed("The server no longer grants what it did")


def _first_known(*candidates: tuple[int | None, Basis]) -> tuple[int, Basis]:
    return next((value, basis) for value, basis in candidates if value)
