"""Comparing a model with the victim on the scoring rows."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import astuple

import numpy as np
import torch

from holdback.model.batches import Row, make_batches
from holdback.model.check import not_finite
from holdback.model.head import Head, read_head
from holdback.model.matmul import fast_matmul
from holdback.model.opening import Model
from holdback.model.replay import head_input
from holdback.model.scoring import Prediction, RowScores, add_scores, scored_tokens
from holdback.model.states import Edit, capture_states
from holdback.model.weights import Weights
from holdback.stats import Floats
from holdback.training.trainee import Trainee


class FidelityScorer:
    def __init__(self, victim: Model, rows: Sequence[Row]) -> None:
        self._victim, self._rows = victim, rows
        self._batches = make_batches(rows, victim.architecture.device)
        self.tokens = scored_tokens(rows)
        self.head = read_head(victim.architecture, victim.parts.shell(victim.weights))
        self._target = Prediction(self.head, self._states(victim.weights))
        if not self._target.states.isfinite().all():
            raise not_finite(victim.source.name, victim.architecture.dtype)
        self._target_states = self._target.states.split([int(batch.scored.sum()) for batch in self._batches])

    def victim_losses(self) -> Floats:
        """Summed over each row."""
        return self._compare(self._target).loss

    @torch.no_grad()
    def score(self, trainee: Trainee) -> RowScores:
        """Each process scores its share of the rows, and all get the whole."""
        world = trainee.hardware.world
        own = world.share_of(range(len(self._batches)))

        def job() -> RowScores:
            scores = RowScores.zeros(len(self._rows))
            for turn in range(math.ceil(len(self._batches) / world.size)):
                # A process with nothing left must still take part in each exchange of shards.
                batch = self._batches[own[turn] if turn < len(own) else -1]
                states = head_input(trainee.network, batch.ids)[batch.scored]
                if turn < len(own):
                    target = Prediction(self.head, self._target_states[own[turn]])
                    add_scores(scores, [batch], Prediction(trainee.head, states), target)
            return scores

        scores = trainee.run(job, exact=trainee.architecture.dtype == torch.float32)
        if world.size == 1:
            return scores
        torch.distributed.all_reduce(sums := torch.tensor(np.array(astuple(scores)), device=world.device))
        return RowScores(*sums.cpu().numpy())

    def score_deployed(self, weights: Weights, edit: Edit) -> RowScores:
        """Of other weights whose layers' outputs pass through `edit`."""
        head = read_head(weights.architecture, self._victim.parts.shell(weights))
        return self._compare(Prediction(head, self._states(weights, edit)))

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
            states = self._states(self._victim.weights)
        return self._mean_divergence(Prediction(self.head.in_precision(torch.bfloat16), states))

    def _states(self, weights: Weights, edit: Edit | None = None) -> torch.Tensor:
        states = capture_states(weights, self._victim.parts, self._rows, ["head"], edit)["head"]
        return torch.cat([states[row][:-1] for batch in self._batches for row in batch.rows])

    def _mean_divergence(self, prediction: Prediction) -> float:
        return float(self._compare(prediction).divergence.sum() / self.tokens.sum())

    def _compare(self, prediction: Prediction) -> RowScores:
        scores = RowScores.zeros(len(self._rows))
        with fast_matmul(self._victim.architecture.device):
            add_scores(scores, self._batches, prediction, self._target)
        return scores
