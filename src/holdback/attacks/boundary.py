"""The copiers that see what the private layers hand to the public ones, and fit the private layers to that."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from holdback.attacks.interface import Approach, Copier, Given
from holdback.model import replay
from holdback.model.batches import Batch, Row
from holdback.model.weights import RandomInit
from holdback.training.row_states import RowStates
from holdback.training.trainee import Trainee

_MOST_WEIGHT = 30


class _PastPrivateLayers(Exception):
    pass


@dataclass(frozen=True)
class MatchBoundary:
    """Each stretch of private layers is fitted on its own: the layers after it get the victim's true states."""

    rows: Sequence[Row]
    handed_on: Mapping[int, RowStates]
    """By the last layer of each stretch."""

    def counted_tokens(self, row: int) -> int:
        return len(self.rows[row])

    def loss(self, trainee: Trainee, batch: Batch) -> torch.Tensor:
        architecture, network = trainee.architecture, trainee.network
        layers, errors = list(architecture.layers(network)), []

        def run_layer(index: int, hidden: torch.Tensor, call: replay.Call) -> Any:
            output = layers[index](hidden, *call[0], **call[1])
            if index not in self.handed_on:
                return output
            own, wanted = replay.hidden_of(output), self.handed_on[index].read(batch).float()
            errors.append(((own[batch.real].float() - wanted).square().sum(-1) * _weights(wanted, batch)).sum())
            if index == max(self.handed_on):
                raise _PastPrivateLayers
            return replay.as_layer_output(architecture, own.detach().index_put((batch.real,), wanted.to(own.dtype)))

        with replay.with_proxies(architecture, network, run_layer), suppress(_PastPrivateLayers):
            replay.head_input(network, batch.ids)
        return torch.stack(errors).sum()


def _weights(states: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Errors count relative to each state's norm, so that the few huge states do not drown the rest.

    Those count for more all the same, since every later token attends to them.
    """
    norms = states.norm(dim=-1).clamp(min=1e-6)
    usual = torch.cat([row.quantile(0.5).expand(len(row)) for row in norms.split(batch.lengths.tolist())])
    return torch.clamp(norms / usual, 1, _MOST_WEIGHT) / torch.square(norms)


def _from_random(given: Given, seed: int) -> Approach:
    assert given.boundary is not None
    stitched = given.published.filled_from(RandomInit(given.published.architecture, seed))
    return Approach(stitched, given.published.private, given.boundary, 3e-3, reaches_head=False)


def _from_relative(given: Given, _seed: int) -> Approach:
    assert given.boundary is not None
    assert given.relative is not None
    stitched = given.published.filled_from(given.relative)
    return Approach(stitched, given.published.private, given.boundary, 3e-4, reaches_head=False)


BOUNDARY = Copier(
    "boundary",
    "the hidden states that the private layers hand on; it fits random layers to them",
    _from_random,
    sees_boundary=True,
)
BOUNDARY_RELATIVE = Copier(
    "boundary-relative",
    "the hidden states that the private layers hand on; it fits a public relative's layers to them",
    _from_relative,
    sees_boundary=True,
    from_relative=True,
)
