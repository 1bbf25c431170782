"""The victim's answers to the queries: worked out when first asked for, and shared by every attack and seed.

Logits are kept as what the head gets, which gives them back exactly in a fraction of the space.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from holdback.core.cache import Cache, digest
from holdback.core.process_group import ProcessGroup
from holdback.core.progress import Progress
from holdback.data import Example
from holdback.defences.defence import Defence, PublicWeights
from holdback.model.batches import Row
from holdback.model.head import Head, read_head
from holdback.model.opening import Model
from holdback.model.states import Place, capture_states
from holdback.model.stitching import StitchedModel
from holdback.model.weights import Weights
from holdback.training.objectives import RowStates


@dataclass(frozen=True)
class Oracle:
    """Under torchrun all processes must ask together."""

    _victim: Model
    queries: Sequence[Example]
    gives_logits: bool
    _world: ProcessGroup
    _cache: Cache
    _progress: Progress
    _defence: Defence | None = None
    gives_boundary: bool = False

    def behind(self, defence: Defence, *, gives_boundary: bool) -> "Oracle":
        return replace(self, _defence=defence, gives_boundary=gives_boundary)

    def asking(self, queries: Sequence[Example]) -> "Oracle":
        return replace(self, queries=queries, _cache=self._cache / "chosen" / digest([each.ids for each in queries]))

    @functools.cached_property
    def rows(self) -> list[Row]:
        return [query.ids for query in self.queries]

    @property
    def vocabulary_size(self) -> int:
        return self._victim.architecture.vocabulary_size

    def logits(self) -> tuple[Head, RowStates]:
        """The head, and what it gets for each query."""
        if not self.gives_logits:
            raise PermissionError("The victim answers with text alone")
        defence = None if self._defence is None or self._defence.keeps_outputs else self._defence
        weights = self._weights(defence)
        return read_head(weights.architecture, self._victim.parts.shell(weights)), self._states(["head"], defence)[
            "head"
        ]

    def boundary(self) -> dict[int, RowStates]:
        """What each stretch of private layers hands on, by its last layer."""
        if self._defence is None or not self.gives_boundary:
            raise PermissionError("This deployment gives out no hidden states")
        states = self._states(self._defence.exposed(), self._defence)
        return {layer: states[layer] for layer in self._defence.exposed()}

    def public_states(self, model: StitchedModel, layer: int) -> RowStates | None:
        """The output of `model`'s layer, if it and all below it are published, so that anyone can compute it."""
        if self._defence is None or not all(
            isinstance(w, PublicWeights) for w in (model.shell, *model.layers[: layer + 1])
        ):
            return None
        return self._states([layer], self._defence)[layer]

    def forget_defence(self) -> None:
        if self._defence:
            self._folder(self._defence).drop()
            (self._cache / "chosen").drop()

    def _weights(self, defence: Defence | None) -> Weights:
        return self._deployed if defence else self._victim.weights

    @functools.cached_property
    def _deployed(self) -> Weights:
        return self._defence.deployed(self._victim.weights) if self._defence else self._victim.weights

    def _folder(self, defence: Defence | None) -> Cache:
        return self._cache.keyed(defence.name, defence.strength, defence.private) if defence else self._cache / "plain"

    def _states(self, places: Sequence[Place], defence: Defence | None) -> dict[Place, RowStates]:
        files = {place: RowStates(self._folder(defence).path / str(place), self.rows) for place in places}
        blocks = self._world.share_of(files[places[0]].blocks) if places else ()
        if missing := [block for block in blocks if not all(states.has(block) for states in files.values())]:
            weights = self._weights(defence)
            edit = defence.hand_on if defence else None
            with self._progress.bar("Querying the model", len(missing)) as advance:
                for block in missing:
                    rows = self.rows[block.start : block.stop]
                    for place, states in capture_states(weights, self._victim.parts, rows, places, edit).items():
                        files[place].write(block, states)
                    advance(1)
        self._world.barrier()
        return files
