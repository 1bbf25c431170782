"""The victim's answers to the queries: worked out once, and shared by every copier and seed.

Logits are kept as what the head gets, which gives them back exactly in a fraction of the space.
"""

from collections.abc import Callable, Sequence

import torch

from holdback.attacks.boundary import MatchBoundary
from holdback.attacks.logits import MatchLogits
from holdback.evaluation.queries import Queries
from holdback.model.batches import Batch
from holdback.model.head import Head
from holdback.model.opening import Model
from holdback.model.states import Place, capture_states
from holdback.results.layers import runs_of
from holdback.run.cache import Cache
from holdback.run.progress import Progress
from holdback.training.objectives import NextToken, Objective
from holdback.training.row_states import RowStates
from holdback.training.trainee import Hardware


class Oracle:
    def __init__(
        self, victim: Model, head: Head, queries: Queries, outputs: str, hardware: Hardware, store: Cache
    ) -> None:
        self._victim, self._rows, self._world, self._store = victim, queries.rows, hardware.world, store
        self._head = head.in_precision(torch.bfloat16) if hardware.bfloat16 else head
        self._for_answers: list[Place] = ["head"] if outputs == "logits" else []
        self._head_inputs = self._states("head")
        self.answers: Objective = (
            MatchLogits(queries.rows, self._distributions)
            if outputs == "logits"
            else NextToken(queries.rows, queries.answer_starts)
        )

    def boundary(self, private: Sequence[int]) -> Objective:
        return MatchBoundary(self._rows, {run[-1]: self._states(run[-1]) for run in runs_of(private)})

    def prepare(self, objective: Objective, progress: Progress) -> None:
        """Ask the victim whatever this objective needs and the folder lacks."""
        places = list[Place](objective.handed_on) if isinstance(objective, MatchBoundary) else self._for_answers
        files = {place: self._states(place) for place in places}
        blocks = self._world.share_of(self._head_inputs.blocks)
        if missing := [block for block in blocks if not all(states.has(block) for states in files.values())]:
            with progress.bar("Querying the victim", len(missing)) as advance:
                for block in missing:
                    rows = self._rows[block.start : block.stop]
                    for place, states in capture_states(self._victim.weights, self._victim.parts, rows, places).items():
                        files[place].write(block, states)
                    advance(1)
        # Training needs the room.
        self._victim.parts.clear()
        self._world.barrier()

    def forget_boundaries(self) -> None:
        (self._store / "answers/boundary").drop()

    def forget(self) -> None:
        (self._store / "answers").drop()

    def _states(self, place: Place) -> RowStates:
        name = "answers/head" if place == "head" else f"answers/boundary/{place}"
        return RowStates(self._store.path / name, self._rows)

    def _distributions(self, batch: Batch) -> Callable[[slice], torch.Tensor]:
        states = self._head_inputs.read(batch)
        return lambda chunk: self._head.logits(states[chunk]).softmax(-1)
