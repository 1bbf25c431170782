"""Comparing a model with the victim on the scoring rows."""

from collections.abc import Iterable, Sequence

import torch

from holdback.model.batches import Row, make_batches
from holdback.model.check import not_finite
from holdback.model.head import Head, read_head
from holdback.model.matmul import fast_matmul
from holdback.model.opening import Model
from holdback.model.replay import head_input
from holdback.model.scoring import Prediction, RowScores, add_scores, scored_tokens
from holdback.model.states import capture_states
from holdback.training.trainee import Trainee


class FidelityScorer:
    def __init__(self, victim: Model, rows: Sequence[Row]) -> None:
        self._victim, self._rows = victim, rows
        self._batches = make_batches(rows, victim.architecture.device)
        self.tokens = scored_tokens(rows)
        self.head = read_head(victim.architecture, victim.parts.shell(victim.weights))
        self._target = Prediction(self.head, self._victim_states())
        if not self._target.states.isfinite().all():
            raise not_finite(victim.source.name, victim.architecture.dtype)

    def victim_loss(self) -> float:
        return float(self._compare(self._target).loss.sum() / self.tokens.sum())

    @torch.no_grad()
    def score(self, trainee: Trainee) -> RowScores:
        def job() -> RowScores:
            states = torch.cat([head_input(trainee.network, batch.ids)[batch.scored] for batch in self._batches])
            return self._compare(Prediction(trainee.head, states))

        return trainee.run(job, exact=trainee.architecture.dtype == torch.float32)

    def frequency_divergence(self, rows: Iterable[Row]) -> float:
        """Of a model that knows only how often each token occurs. Unseen tokens share Good and Turing's estimate."""
        ids = torch.tensor([token for row in rows for token in row[1:]])
        counts = torch.bincount(ids, minlength=len(self.head.weight))[: len(self.head.weight)].float()
        unseen = counts == 0
        counts[unseen] = ((counts == 1).sum() + 1) / unseen.sum().clamp(min=1)
        bias = counts.log().to(self.head.weight.device)
        blind = Prediction(Head(bias.new_zeros(len(bias), 1), bias), bias.new_zeros(len(self._target.states), 1))
        return self._mean_divergence(blind)

    def bfloat16_divergence(self) -> float:
        """How far the victim moves from itself when its products are done in bfloat16."""
        with torch.autocast(self._victim.architecture.device.type, torch.bfloat16, cache_enabled=False):
            states = self._victim_states()
        return self._mean_divergence(Prediction(self.head.in_precision(torch.bfloat16), states))

    def _victim_states(self) -> torch.Tensor:
        states = capture_states(self._victim.weights, self._victim.parts, self._rows, ["head"])["head"]
        return torch.cat([states[row][:-1] for batch in self._batches for row in batch.rows])

    def _mean_divergence(self, prediction: Prediction) -> float:
        return float(self._compare(prediction).divergence.sum() / self.tokens.sum())

    def _compare(self, prediction: Prediction) -> RowScores:
        scores = RowScores.zeros(len(self._rows))
        with fast_matmul(self._victim.architecture.device):
            add_scores(scores, self._batches, prediction, self._target)
        return scores
