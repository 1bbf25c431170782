"""The array types, the one decomposition that is worth a GPU, and samples kept in shards so that they need not fit
in memory.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from holdback.core.stats import Floats
from holdback.core.tensor_files import read_arrays, write_tensors

Indices = NDArray[np.intp]
AnyFloats = NDArray[np.floating[Any]]


def svd(matrix: Floats, device: str = "cpu") -> tuple[Floats, Floats, Floats]:
    """The thin decomposition, with the singular vectors of both sides as columns."""
    if not device.startswith("cuda"):
        left, values, right = np.linalg.svd(matrix, full_matrices=False)
        return left, values, right.T
    import torch

    # The default driver is iterative, and blurs the small values that the gap is read from.
    parts = torch.linalg.svd(torch.from_numpy(matrix).to(device), full_matrices=False, driver="gesvd")
    left, values, right = (part.cpu().numpy() for part in parts)
    return left, values, right.T


def centred(matrix: Floats, axis: int) -> Floats:
    result: Floats = matrix - matrix.mean(axis, keepdims=True)
    return result


def root_mean_square(matrix: Floats) -> float:
    return float(np.sqrt(np.mean(np.square(matrix))))


class Samples:
    """With a folder, each shard is a file, and the shards that an earlier run left there are taken up."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._held: list[AnyFloats] = []
        self._lengths: list[int] = []
        self.rank = 0
        while folder and self._path(self.shards).exists():
            length, self.rank = self._read(self.shards).shape
            self._lengths.append(length)

    @classmethod
    def of(cls, coordinates: AnyFloats) -> "Samples":
        samples = cls()
        samples.append(coordinates)
        return samples

    @property
    def shards(self) -> int:
        return len(self._lengths)

    def __len__(self) -> int:
        return sum(self._lengths)

    def append(self, coordinates: AnyFloats) -> None:
        """Rows with a value that is not finite are left out."""
        rows = coordinates[np.isfinite(coordinates).all(1)]
        if self._folder:
            write_tensors(self._path(self.shards), {"coordinates": rows})
        else:
            self._held.append(rows)
        self._lengths.append(len(rows))
        self.rank = rows.shape[1]

    def __iter__(self) -> Iterator[AnyFloats]:
        return (self._read(index) for index in range(self.shards))

    def spread(self, count: int) -> AnyFloats:
        """At least `count` rows, or all, taken evenly."""
        stride = max(1, len(self) // count)
        return np.concatenate([shard[::stride].copy() for shard in self])

    def split(self, held_out: int) -> tuple[Iterator[AnyFloats], AnyFloats]:
        """All but the last `held_out` rows, shard by shard, and those last rows."""
        starts = np.cumsum([0, *self._lengths])
        kept = np.clip(len(self) - held_out - starts[:-1], 0, self._lengths)
        last = [self._read(index)[end:] for index, end in enumerate(kept) if end < self._lengths[index]]
        return (self._read(index)[:end] for index, end in enumerate(kept) if end), np.concatenate(last)

    def _read(self, index: int) -> AnyFloats:
        return read_arrays(self._path(index))["coordinates"] if self._folder else self._held[index]

    def _path(self, index: int) -> Path:
        assert self._folder
        return self._folder / f"samples-{index:05}.safetensors"
