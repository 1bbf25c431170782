"""What an attack lowers: its distance from the victim's text, its logits, or what its private layers hand on."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from holdback.attacks.oracle import Oracle
from holdback.model import replay
from holdback.model.batches import Batch, Row
from holdback.training.objectives import DistillationLoss, NextTokenLoss, Objective, RowStates
from holdback.training.trainee import Trainee

_MAX_WEIGHT = 30


def match_answers(oracle: Oracle) -> Objective:
    if oracle.gives_logits:
        return DistillationLoss(oracle.rows, *oracle.logits())
    return NextTokenLoss(oracle.rows, [query.answer_start for query in oracle.queries])


def match_boundary(oracle: Oracle) -> Objective:
    return HiddenStateLoss(oracle.rows, oracle.boundary())


class _PastPrivateLayers(Exception):
    pass


@dataclass(frozen=True)
class HiddenStateLoss:
    """Each stretch of private layers is fitted on its own: the layers after it get the victim's true states."""

    rows: Sequence[Row]
    handed_on: Mapping[int, RowStates]
    """By the last layer of each stretch."""

    def counted_tokens(self, row: int) -> int:
        return len(self.rows[row])

    def loss(self, trainee: Trainee, batch: Batch) -> torch.Tensor:
        architecture = trainee.architecture
        network = trainee.network
        layers = list(architecture.layers(network))
        errors = []

        def run_layer(index: int, hidden: torch.Tensor, call: replay.Call) -> Any:
            output = layers[index](hidden, *call[0], **call[1])
            if index not in self.handed_on:
                return output
            own = replay.hidden_of(output)
            wanted = self.handed_on[index].read(batch).float()
            errors.append(((own[batch.real].float() - wanted).square().sum(-1) * error_weights(wanted, batch)).sum())
            if index == max(self.handed_on):
                raise _PastPrivateLayers
            return replay.as_layer_output(architecture, own.detach().index_put((batch.real,), wanted.to(own.dtype)))

        with replay.with_proxies(architecture, network, run_layer), suppress(_PastPrivateLayers):
            replay.head_input(network, batch.ids)
        return torch.stack(errors).sum()


def error_weights(states: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Errors count relative to each state's norm, so that the few huge states do not drown the rest.

    Those count for more all the same, since every later token attends to them.
    """
    norms = states.norm(dim=-1).clamp(min=1e-6)
    usual = torch.cat([row.quantile(0.5).expand(len(row)) for row in norms.split(batch.lengths.tolist())])
    return torch.clamp(norms / usual, 1, _MAX_WEIGHT) / torch.square(norms)
