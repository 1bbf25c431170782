"""One pass over a server: its metadata, the probes, and the table of logits."""

from dataclasses import dataclass, field

from holdback.errors import InputError
from holdback.last_layer.server.judging import ASSUMED_VOCABULARY, ASSUMED_WIDTH, LEAST_WIDTH, Judge
from holdback.last_layer.server.measuring import Measurer, size_for
from holdback.model.served_layer import ServedLayer
from holdback.results.server_audit import Basis, Sizes
from holdback.run.progress import Progress
from holdback.servers.doors import Door, works
from holdback.servers.failures import BudgetSpent, Changed, Stopped, Unanswered
from holdback.servers.metadata import Metadata
from holdback.servers.server import Server
from holdback.servers.survey import Survey
from holdback.servers.table import Table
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
    survey: Survey = field(init=False)
    door: Door | None = None
    """The channel that was, or would be, measured."""
    measurer: Measurer | None = None
    spent_measuring: tuple[int, int] = (0, 0)
    """Requests and tokens."""
    rotation_requests: int | None = None
    stop: Stopped | None = None

    def __post_init__(self) -> None:
        self.survey = Survey(self.server)

    @property
    def metadata(self) -> Metadata:
        return self.survey.metadata

    @property
    def can_go_on(self) -> bool:
        """Whether a later run has a use for the answers so far."""
        if self.stop:
            return not isinstance(self.stop, Changed)
        return bool(self.measurer and self.measurer.short_of_budget)

    def run(self) -> None:
        try:
            self.survey.run(self.settings, self.progress)
            self._check_tokenizer()
            if not self._projects_a_leak():
                self.survey.run_spare(self.progress)
            self.door = self.survey.cheapest()
            if self.door and self.door.reader:
                self._check_resumed(self.door)
                table = Table(self.door.reader, self.survey.noise_of(self.door))
                self.measurer = Measurer(table, self.server.client.transport, self.progress)
                if not self.settings.dry_run and not self._is_hopeless(table):
                    self._measure(self.measurer)
        except Stopped as stop:
            self.stop = stop

    def judge(self, measured_width: int | None = None) -> Judge:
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
        return Judge(
            sizes=Sizes(width=width, width_basis=width_basis, vocabulary=size, vocabulary_basis=size_basis),
            least_width=LEAST_WIDTH if width_basis == "assumed" else width,
            least_vocabulary=vocabulary.least_size if size_basis == "assumed" else size,
            adversary_budget=self.settings.adversary_budget,
            price=self.settings.price,
        )

    def _projects_a_leak(self) -> bool:
        judge, survey = self.judge(), self.survey
        doors = (door for door in survey.doors if door.open)
        return any(judge.judge(door, survey.noise_of(door), measured=False)[0] == "leaks" for door in doors)

    def _measure(self, measurer: Measurer) -> None:
        before = self.server.traffic
        try:
            measurer.find_width()
            if self.settings.full and measurer.linear and measurer.linear.subspace:
                self.rotation_requests = measurer.fit_rotation(self.settings.device)
        except BudgetSpent:
            # The channel is known to be open, so the projection stands.
            measurer.short_of_budget = True
        finally:
            after = self.server.traffic
            self.spent_measuring = after.requests - before.requests, after.tokens - before.tokens

    def _is_hopeless(self, table: Table) -> bool:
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

    def _check_resumed(self, door: Door) -> None:
        """The owner may have closed the channel since the journal was written."""
        client = self.server.client
        if client.resumed and door.reader:
            with client.live():
                try:
                    still_open = works(door.reader)
                except Unanswered:
                    still_open = False
            if not still_open:
                raise Changed("The server no longer grants what it did")


def _first_known(*candidates: tuple[int | None, Basis]) -> tuple[int, Basis]:
    return next((value, basis) for value, basis in candidates if value)
