"""The order in which every copier meets the queries, and the points at which its replica is scored."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from holdback.model.batches import Row
from holdback.results.copying import Method
from holdback.training.schedule import Schedule, Step, steps_by_rows, steps_by_tokens

_SHARES_OF_BUDGET = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)
_PROBE_SHARE = 1 / 12
_LEAST_PROBE_STEPS = 8
_CHECK_STEPS = 2


@dataclass(frozen=True)
class Mark:
    query_tokens: int
    trained_tokens: int


class Course:
    """The first pass takes the queries as they come, so a point on a curve has seen no more than it says."""

    def __init__(self, rows: Sequence[Row], method: Method) -> None:
        self._rows, self._method = rows, method
        self._offsets = [0, *itertools.accumulate(map(len, rows))]
        total = self._offsets[-1]
        edges = sorted({0, *(self._rows_within(share * total) for share in _SHARES_OF_BUDGET)})
        self._stages = [range(*ends) for ends in itertools.pairwise(edges)] + [range(len(rows))] * (method.epochs - 1)
        self.marks = [Mark(self._offsets[edge], self._offsets[edge]) for edge in edges]
        self.marks += [Mark(total, passes * total) for passes in range(2, method.epochs + 1)]

    @property
    def halfway(self) -> int:
        """The last mark in the first half of training."""
        return max(i for i, mark in enumerate(self.marks) if 2 * mark.trained_tokens <= self.marks[-1].trained_tokens)

    def schedule(self, learning_rate: float) -> Schedule:
        return Schedule(learning_rate, self._method.weight_decay, self._method.schedule)

    def stages(self, seed: int, passes: int) -> list[list[Step]]:
        """The steps from each mark to the next."""
        return [self._steps(stage, f"{seed} {number}", passes) for number, stage in enumerate(self._stages)]

    def probe(self, passes: int) -> tuple[list[Step], range]:
        """A short course for trying a learning rate, and other queries to check it on."""
        total, batch = self._offsets[-1], self._method.batch_tokens or 512
        check = self._rows_within(total - min(total / 4, max(_CHECK_STEPS * batch, total / 100)))
        stop = min(check, self._rows_within(max(_PROBE_SHARE * total, _LEAST_PROBE_STEPS * batch)))
        return self._steps(range(stop), "probe", passes), range(check, len(self._rows))

    def _rows_within(self, tokens: float) -> int:
        return bisect.bisect_right(self._offsets, tokens) - 1

    def _steps(self, chosen: range, seed: str, passes: int) -> list[Step]:
        return [step for repeat in range(passes) for step in self._pass(chosen, seed + "+" * repeat)]

    def _pass(self, chosen: range, seed: str) -> list[Step]:
        if self._method.batch_tokens:
            return steps_by_tokens(self._rows, chosen, self._method.batch_tokens, seed)
        return steps_by_rows(chosen, self._method.batch_rows or 1, seed)
