"""Learning from the victim's whole next-token distributions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from holdback.model.batches import Batch, Row
from holdback.model.replay import head_input
from holdback.training.head_loss import head_loss
from holdback.training.trainee import Trainee


@dataclass(frozen=True)
class MatchLogits:
    rows: Sequence[Row]
    distributions: Callable[[Batch], Callable[[slice], torch.Tensor]]
    """The victim's probabilities after a stretch of a batch's tokens."""

    def counted_tokens(self, row: int) -> int:
        return len(self.rows[row])

    def loss(self, trainee: Trainee, batch: Batch) -> torch.Tensor:
        return head_loss(trainee.head, head_input(trainee.network, batch.ids)[batch.real], self.distributions(batch))
