"""Growing a table of a server's logits until its spectrum shows the width."""

import math
from dataclasses import dataclass, replace

import numpy as np

from holdback.geometry import costs
from holdback.geometry.linear import LinearRecovery, recover_linear, undo_soft_cap
from holdback.results.recovery import Rotation
from holdback.run.progress import Progress
from holdback.servers.logit_matrix import LogitMatrix
from holdback.servers.transport import Transport
from holdback.stats import Floats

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
        from holdback.geometry.ellipsoid import SolverOptions, fit_ellipsoid
        from holdback.geometry.samples import Samples
        from holdback.model.options import choose_device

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
