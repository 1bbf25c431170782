"""The mark on a whole model: each layer's matrices plus a customer's pattern."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from holdback.model import internals
from holdback.model.tensors import Tensors
from holdback.model.weights import Checkpoint
from holdback.trace.marks.patterns import Pattern

_SHORTEST_SIDE = 16
"""A narrower matrix, such as a router, holds little of a mark and is hurt most by it."""
_CHUNK_VALUES = 2**22


@dataclass(frozen=True)
class Matrix:
    on_disk: str
    layer: int
    name: str
    """In memory, within its layer."""
    shape: tuple[int, int]

    @property
    def label(self) -> str:
        """From the layer's index on. What stands before it depends on the class that saved the model."""
        steps = self.on_disk.split(".")
        return "weights " + ".".join(steps[steps.index(str(self.layer)) :])


def layer_matrices(weights: Checkpoint) -> list[Matrix]:
    """In the order of the layers. Those that loading stacks or transposes, such as experts, are left out."""
    architecture, outline = weights.architecture, weights.architecture.outline
    in_memory = internals.names_in_memory(outline, weights.files.names)
    uses, parameters = Counter(in_memory.values()), dict(outline.named_parameters())
    found = []
    for on_disk, name in in_memory.items():
        layer, shape = architecture.layer_of(name), list(parameters[name].shape if name in parameters else ())
        if layer is None or len(shape) != 2 or min(shape) < _SHORTEST_SIDE or not name.endswith(".weight"):
            continue
        if uses[name] == 1 and str(layer) in on_disk.split(".") and not internals.is_converted(outline, on_disk):
            within = name.removeprefix(f"{architecture.layers_path}.{layer}.")
            found.append(Matrix(on_disk, layer, within, (shape[0], shape[1])))
    return sorted(found, key=lambda matrix: (matrix.layer, matrix.on_disk))


class MarkedTensors(Tensors):
    """`strength` is a share of each matrix's RMS. Tensors keep their precision, and zeros stay zeros."""

    def __init__(self, weights: Checkpoint, pattern: Pattern, strength: float) -> None:
        self._files, self._pattern, self._strength = weights.files, pattern, strength
        self._labels = {matrix.on_disk: matrix.label for matrix in layer_matrices(weights)}

    @property
    def names(self) -> list[str]:
        return self._files.names

    def read(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        return {
            name: self._marked(self._labels[name], tensor) if name in self._labels else tensor
            for name, tensor in self._files.read(names).items()
        }

    def _marked(self, label: str, matrix: torch.Tensor) -> torch.Tensor:
        height, width = matrix.shape
        marked, step = torch.empty_like(matrix), max(1, _CHUNK_VALUES // width)
        size = self._strength * rms(matrix)
        for at in range(0, height, step):
            rows = matrix[at : at + step]
            pattern = self._pattern.rows(label, range(at, at + len(rows)), width)
            marked[at : at + step] = pattern.mul_(rows != 0).mul_(size).add_(rows)
        return marked


def rms(values: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(values.float(), dim=-1).double().norm()) / math.sqrt(values.numel())
