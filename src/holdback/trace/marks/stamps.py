"""The stamp by which `mark` knows a copy that it has marked, with the secret alone and wherever the copy lies.

The secret picks a few weights of one matrix, and a bit for each. In a stamped copy that bit is the last one of the
weight when it is rounded to bfloat16, so the stamp outlasts saving in any plain precision. Without the secret those
bits look like any others. They are drawn apart from every pattern, and are the same for all customers, so finding or
erasing the stamp tells nothing of the mark and leaves it whole. `match` does not use it.
"""

import hashlib
import math
import struct
from collections.abc import Iterable

import torch
from scipy.special import bdtr

from holdback.model.tensors import Tensors
from holdback.model.weights import Checkpoint
from holdback.trace.marks.patterns import Secret
from holdback.trace.marks.weights import layer_matrices

_BITS = 256
_FOUND_BELOW = 1e-9
STAMP_SIZE = math.sqrt(_BITS / 2) * 2**-7
"""About the length of the change, in units of the matrix's RMS: half of the weights move by one step of bfloat16."""


class StampedTensors(Tensors):
    """`tensors` are other values for `weights`. They keep their precision, and zeros stay zeros."""

    def __init__(self, tensors: Tensors, weights: Checkpoint, secret: Secret) -> None:
        self._tensors, self._secret = tensors, secret
        self._stamped = layer_matrices(weights)[0].on_disk

    @property
    def names(self) -> list[str]:
        return self._tensors.names

    def read(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        tensors = self._tensors.read(names)
        if self._stamped in tensors:
            tensors[self._stamped] = _stamp(tensors[self._stamped], self._secret)
        return tensors


def has_stamp(weights: Checkpoint, secret: Secret) -> bool:
    """In a model with no stamp each bit is wrong half of the time, whatever its weights are."""
    matrices = layer_matrices(weights)
    if not matrices:
        return False
    values = weights.files[matrices[0].on_disk].flatten()
    places, bits = _places_and_bits(values, secret)
    wrong = int((_last_bits(values[places]) != bits).sum())
    return float(bdtr(wrong, len(places), 0.5)) < _FOUND_BELOW


def _stamp(matrix: torch.Tensor, secret: Secret) -> torch.Tensor:
    values = matrix.flatten().clone()
    places, bits = _places_and_bits(values, secret)
    places = places[_last_bits(values[places]) != bits]
    rounded = values[places].bfloat16()
    neighbours = (rounded.view(torch.int16) ^ 1).view(torch.bfloat16)
    # Moving by a whole step keeps the finer bits. Setting them to zero would show which weights these are.
    values[places] = (values[places].double() + (neighbours.double() - rounded.double())).to(values.dtype)
    return values.view(matrix.shape)


def _places_and_bits(values: torch.Tensor, secret: Secret) -> tuple[torch.Tensor, torch.Tensor]:
    stream = hashlib.shake_256(b"holdback stamp 1 " + secret.value).digest(8 * _BITS)
    drawn = {(number >> 1) % len(values): number & 1 for number in struct.unpack(f"<{_BITS}Q", stream)}
    places, bits = torch.tensor(list(drawn)), torch.tensor(list(drawn.values()))
    usable = values[places] != 0
    return places[usable], bits[usable]


def _last_bits(values: torch.Tensor) -> torch.Tensor:
    return values.bfloat16().view(torch.int16) & 1
