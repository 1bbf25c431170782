"""What training lowers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from holdback.model import replay
from holdback.model.batches import Batch, Row
from holdback.model.head import Head
from holdback.training.head_loss import Targets, Teacher, head_loss
from holdback.training.row_states import RowStates
from holdback.training.trainee import Trainee


class Objective(Protocol):
    @property
    def rows(self) -> Sequence[Row]: ...

    def counted_tokens(self, row: int) -> int:
        """How many terms this row adds to the loss."""

    def loss(self, trainee: Trainee, batch: Batch) -> torch.Tensor:
        """The sum of the batch's terms. It is called inside `trainee.run`."""


@dataclass(frozen=True)
class NextTokenLoss:
    """Predict each row's tokens from its answer's start on. The head runs on those alone."""

    rows: Sequence[Row]
    answer_starts: Sequence[int]

    def counted_tokens(self, row: int) -> int:
        return max(0, len(self.rows[row]) - max(1, self.answer_starts[row]))

    def loss(self, trainee: Trainee, batch: Batch) -> torch.Tensor:
        device = batch.ids.device
        starts = torch.tensor([[self.answer_starts[row]] for row in batch.rows], device=device)
        counted = batch.scored & (torch.arange(batch.ids.shape[1], device=device) >= starts - 1)
        return _through_head(trainee, trainee.head, batch, counted, batch.next_ids[counted])


@dataclass(frozen=True)
class VocabularySample:
    ids: torch.Tensor
    log_weights: torch.Tensor

    def of(self, head: Head) -> Head:
        bias = (self.log_weights / head.scale).to(head.weight.dtype)
        bias = bias if head.bias is None else bias + head.bias[self.ids]
        return replace(head, weight=head.weight.index_select(0, self.ids), bias=bias)


@dataclass(frozen=True)
class DistillationLoss:
    """Match a teacher's whole next-token distributions, after every token."""

    rows: Sequence[Row]
    teacher_head: Head
    head_inputs: RowStates
    """What the teacher's head gets, which gives its logits back in a fraction of the space."""
    sample: VocabularySample | None = None

    def counted_tokens(self, row: int) -> int:
        return len(self.rows[row])

    def loss(self, trainee: Trainee, batch: Batch) -> torch.Tensor:
        own, teacher = (self.sample.of(head) if self.sample else head for head in (trainee.head, self.teacher_head))
        return _through_head(trainee, own, batch, batch.real, Teacher(teacher, self.head_inputs.read(batch)))


@dataclass(frozen=True)
class FromCachedStates:
    """Another objective, with the frozen layers up to `layer` not run: that layer's output is read instead.

    It does not suit a model whose later layers borrow the keys and values of those.
    """

    objective: Objective
    layer: int
    states: RowStates

    @property
    def rows(self) -> Sequence[Row]:
        return self.objective.rows

    def counted_tokens(self, row: int) -> int:
        return self.objective.counted_tokens(row)

    def loss(self, trainee: Trainee, batch: Batch) -> torch.Tensor:
        architecture = trainee.architecture
        layers = list(architecture.layers(trainee.network))

        def run_layer(index: int, hidden: torch.Tensor, call: replay.Call) -> Any:
            if index > self.layer:
                return layers[index](hidden, *call[0], **call[1])
            if index == self.layer:
                hidden = self.states.read_padded(batch).to(hidden.dtype)
            return replay.as_layer_output(architecture, hidden)

        with replay.with_proxies(architecture, trainee.network, run_layer):
            return self.objective.loss(trainee, batch)


def _through_head(trainee: Trainee, head: Head, batch: Batch, counted: torch.Tensor, targets: Targets) -> torch.Tensor:
    states = replay.head_input(trainee.network, batch.ids)[counted]
    return head_loss(head, states, targets, bfloat16=trainee.hardware.bfloat16_head)
