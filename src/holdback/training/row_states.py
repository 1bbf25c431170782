"""Hidden states for each row of a training set, kept on disk and read a batch at a time."""

import bisect
import itertools
from collections.abc import Sequence
from pathlib import Path

import torch

from holdback.model.batches import Batch, Row
from holdback.run.tensor_files import open_tensors, write_tensors

_BLOCK_TOKENS = 16_384


class RowStates:
    """Rows are stored in blocks, one file each, so filling the folder can stop and go on."""

    def __init__(self, folder: Path, rows: Sequence[Row]) -> None:
        self._folder = folder
        self._offsets = [0, *itertools.accumulate(map(len, rows))]
        by_block = itertools.groupby(range(len(rows)), lambda row: self._offsets[row] // _BLOCK_TOKENS)
        self._starts = [next(group) for _, group in by_block]
        self.blocks = [range(*ends) for ends in itertools.pairwise([*self._starts, len(rows)])]

    def has(self, block: range) -> bool:
        return self._path(block.start).exists()

    def write(self, block: range, states: Sequence[torch.Tensor]) -> None:
        """`states` holds [tokens, width] for each row of the block."""
        write_tensors(self._path(block.start), {"states": torch.cat(list(states))})

    def read(self, batch: Batch) -> torch.Tensor:
        """[tokens, width], in the order of `hidden[batch.real]`."""
        return torch.cat([self._row(row) for row in batch.rows]).to(batch.ids.device)

    def read_padded(self, batch: Batch) -> torch.Tensor:
        """[rows, tokens, width], with zeros for padding."""
        real = self.read(batch)
        return real.new_zeros(*batch.ids.shape, *real.shape[1:]).index_put_((batch.real,), real)

    def _row(self, row: int) -> torch.Tensor:
        first = self._starts[bisect.bisect_right(self._starts, row) - 1]
        start, stop = (self._offsets[edge] - self._offsets[first] for edge in (row, row + 1))
        with open_tensors(self._path(first)) as file:
            states: torch.Tensor = file.get_slice("states")[start:stop]
        return states

    def _path(self, first_row: int) -> Path:
        return self._folder / f"rows-from-{first_row}.safetensors"
