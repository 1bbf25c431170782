"""One pass over a server: its metadata, the probes, and a table of its logits that grows until its spectrum shows
the width.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from holdback.auditing.geometry import costs
from holdback.auditing.geometry.linear import LinearRecovery, recover_linear, undo_soft_cap
from holdback.auditing.options import AuditOptions
from holdback.auditing.result import Basis, Rotation, Sizes
from holdback.auditing.served import ServedLayer
from holdback.auditing.server.channels import Channel, works
from holdback.auditing.server.costs import ASSUMED_VOCABULARY, ASSUMED_WIDTH, LEAST_WIDTH, CostModel
from holdback.auditing.server.logit_matrix import LogitMatrix
from holdback.auditing.server.session import Metadata, Server
from holdback.auditing.server.survey import Survey
from holdback.core.errors import InputError
from holdback.core.progress import Progress
from holdback.core.stats import Floats
from holdback.dialects.replies import BudgetSpent, Changed, Stopped, Unanswered
from holdback.dialects.transport import Transport

_FIRST_SIZE, _GROWTH, _LEAST_GROWTH = 24, 1.25, 1.04
_CERTAIN_RATIO, _CLEAR_RATIO = 100, 10
"""A gap below the first must show again in a larger table. If the budget allows none, the second will do."""
_LARGEST_SOFT_CAP_FIT = 1500
_SPARE_BUDGET = 0.95


def size_for(width: int) -> int:
    """The prompts, and the tokens, at which a gap can show."""
    return width + max(8, width // 16) + 4


@dataclass
class WidthSearch:
    """Keeps what it has found, so that a `Stopped` loses none of it."""

    table: LogitMatrix
    transport: Transport
    progress: Progress
    linear: LinearRecovery | None = None
    short_of_budget: bool = False
    rotation: Rotation | None = None
    axes: Floats | None = None

    @property
    def reach(self) -> int:
        """The size of the table that was used. Without a gap, the width is not much below this."""
        return min(len(self.linear.rows), len(self.linear.columns)) if self.linear else 0

    def find_width(self) -> None:
        table, earlier = self.table, None
        while size := self._next_size():
            with self.progress.bar(f"Reading {size:,} prompts", size) as advance:
                table.grow(size, self._columns(size), advance)
            latest = recover_linear(table.values, noise=table.error)
            if latest.gap and (latest.gap.ratio >= _CERTAIN_RATIO or (earlier and earlier.rank == latest.rank)):
                self.linear = self._straightened(latest)
                return
            earlier, self.linear = latest, _without_gap(latest)
            if table.is_exhausted and (len(latest.rows) >= len(table.tokens) or size >= 2 * len(table.tokens)):
                break
        else:
            self.short_of_budget = True
        if earlier:
            clear = earlier.gap and earlier.gap.ratio >= _CLEAR_RATIO
            self.linear = self._straightened(earlier if clear else _without_gap(earlier))

    def fit_rotation(self, device: str) -> int | None:
        """Returns the requests that it would take, if the budget lacks them."""
        from holdback.auditing.geometry.arrays import Samples
        from holdback.auditing.geometry.ellipsoid import SolverOptions, fit_ellipsoid
        from holdback.model.devices import choose_device

        table, subspace = self.table, self.linear.subspace if self.linear else None
        assert subspace, "the width comes first"
        prompts = max(table.prompts, costs.rotation_samples(subspace.rank))
        if (cost := table.cost(prompts, len(table.tokens))) > self.transport.remaining:
            self.short_of_budget = True
            return cost
        with self.progress.bar(f"Reading {prompts:,} prompts", prompts) as advance:
            table.grow(prompts, len(table.tokens), advance)
        values = table.values
        samples = Samples.of(subspace.coordinates(values[np.isfinite(values[:, subspace.columns]).all(1)]))
        fitted = fit_ellipsoid(samples, SolverOptions(device=str(choose_device(device))), progress=self.progress)
        self.rotation, self.axes = fitted.rotation, fitted.axes
        return None

    def _columns(self, size: int) -> int:
        return len(self.table.tokens) if self.table.is_exhausted else self.table.columns_for(size)

    def _next_size(self) -> int | None:
        """The next step, or as much of it as the budget pays for."""
        now, allowed = self.table.prompts, _SPARE_BUDGET * self.transport.remaining
        sizes = range(math.ceil(now * _GROWTH), math.ceil(now * _LEAST_GROWTH), -1) if now else [_FIRST_SIZE]
        return next((size for size in sizes if self.table.cost(size, self._columns(size)) <= allowed), None)

    def _straightened(self, plain: LinearRecovery) -> LinearRecovery:
        """A soft cap leaves more outside the subspace than reading errors explain."""
        explained = plain.gap and plain.gap.residual < 10 * self.table.error + 1e-4
        if explained or len(plain.rows) > _LARGEST_SOFT_CAP_FIT:
            return plain
        return undo_soft_cap(self.table.values, plain)


def _without_gap(linear: LinearRecovery) -> LinearRecovery:
    return replace(linear, status="no gap", gap=None, subspace=None) if linear.gap else linear


_HOPELESS = 100
"""No table is begun if the stated width needs this many times the budget."""


@dataclass
class Examination:
    """Filled in as it goes. Nothing that the server states decides how the width is measured, only whether."""

    options: AuditOptions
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
            self.survey.run(self.options.server, self.progress)
            self._check_tokenizer()
            if self.head_is_public or not self._projects_a_leak():
                self.survey.run_spare(self.progress)
            if self.survey.routes and not self.options.server.route:
                self.survey.run_side_routes(self.progress)
            self.channel = self.survey.cheapest()
            if self.channel and self.channel.extractor:
                self._check_resumed(self.channel)
                table = LogitMatrix(self.channel.extractor, self.survey.noise_of(self.channel))
                self.search = WidthSearch(table, self.server.client.transport, self.progress)
                if not self.options.dry_run and not self._is_hopeless(table):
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
            adversary_budget=self.options.adversary_budget,
            price=self.options.price,
        )

    def _projects_a_leak(self) -> bool:
        costs, survey = self.cost_model(), self.survey
        return any(costs.judge(channel, survey)[0] == "leaks" for channel in survey.channels if channel.open)

    def _measure(self, search: WidthSearch) -> None:
        before = self.server.traffic
        try:
            search.find_width()
            if self.options.full and search.linear and search.linear.subspace:
                self.rotation_requests = search.fit_rotation(self.options.loading.device)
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
        return table.cost(size := size_for(width), table.columns_for(size)) > _HOPELESS * self.options.server.budget

    def _check_tokenizer(self) -> None:
        if self.server.vocabulary.misfits:
            raise InputError(
                f"The server's tokens are not those of {self.options.loading.tokenizer or self.options.weights}",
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
