"""Asking a black box for vectors until their rank stops growing."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from holdback.geometry.arrays import AnyFloats, Indices
from holdback.geometry.costs import linear_size
from holdback.geometry.linear import LinearRecovery, extend_layer, recover_linear, undo_soft_cap
from holdback.geometry.spectrum import CLEAR_RATIO
from holdback.geometry.subspace import Subspace
from holdback.last_layer.black_box import BlackBox, Vectors
from holdback.run.progress import Progress
from holdback.stats import Floats

_FIRST_SIZE = 64
_CHUNK_TOKENS = 4096


@dataclass(frozen=True)
class Probe:
    vectors: Vectors
    tokens: Indices
    """The columns of `table`."""
    table: AnyFloats
    linear: LinearRecovery

    def layer(self, subspace: Subspace, tokens: Indices) -> Iterator[Floats]:
        """The layer's rows for any tokens, in the subspace's coordinates, a chunk at a time."""
        rows = self.linear.rows
        level = subspace.levelled(self.table[rows])
        chunks = np.array_split(tokens, len(tokens) // _CHUNK_TOKENS + 1)
        outputs = (level(self.vectors.at(chunk)[rows]) for chunk in chunks)
        return extend_layer(subspace.coordinates(self.table[rows]), outputs)


def probe_rank(box: BlackBox, *, width: int, capped: bool, progress: Progress) -> Probe:
    """Doubles the table until two sizes in a row give one rank, or a larger one could show no more.

    The true `width` and `capped` only save time: the one says when to give up, and the other whether to try
    undoing a soft cap, which an outsider would try on every model.
    """
    most = linear_size(width) + _FIRST_SIZE
    vectors, size, before = box.ask("rank", 0, _FIRST_SIZE), _FIRST_SIZE, None
    while True:
        progress.note(f"Looking for a gap in {size:,} output vectors")
        if len(vectors) < size:
            vectors = vectors.followed_by(box.ask("rank", size, size - len(vectors)))
        table = vectors.at(box.tokens[:size])
        linear = recover_linear(table, logits=box.logits, device=box.device)
        if capped and (linear.rank or size >= most):
            linear = undo_soft_cap(table, linear, logits=box.logits, device=box.device)
        if size >= most or (_clear(linear) and linear.rank == before):
            return Probe(vectors, box.tokens[:size], table, linear)
        before = linear.rank
        size = min(most, max(size + _FIRST_SIZE, linear_size(before)) if before and _clear(linear) else 2 * size)


def _clear(linear: LinearRecovery) -> bool:
    """A few strong directions can pass for the whole span in a small table, but not with so wide a gap."""
    return linear.gap is not None and linear.gap.ratio >= CLEAR_RATIO
