"""Comparing a model with the victim on the scoring rows."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass

import numpy as np
import torch

from holdback.core.process_group import ProcessGroup
from holdback.core.stats import Floats
from holdback.model.batches import Row, make_batches
from holdback.model.check import not_finite
from holdback.model.devices import fast_matmul, matmul
from holdback.model.head import Head, read_head
from holdback.model.opening import Model
from holdback.model.replay import head_input
from holdback.model.scoring import Prediction, RowScores, add_scores, scored_tokens
from holdback.model.states import Edit, capture_states
from holdback.model.weights import Weights
from holdback.training.trainee import Trainee


@dataclass(frozen=True)
class TeacherSummary:
    """What scoring needs of the victim's distributions after a chunk of tokens, in a few numbers a token."""

    head: Head
    states: torch.Tensor
    likeliest: torch.Tensor
    entropy: torch.Tensor
    log_total: torch.Tensor
    mean_row: torch.Tensor
    """The head's rows, weighted by their probabilities."""

    @classmethod
    def of(cls, head: Head, states: torch.Tensor) -> "TeacherSummary":
        logits = head.logits(states)
        top, likeliest = logits.max(-1, keepdim=True)
        chances = logits.sub_(top).softmax(-1)
        log_sum = -chances.gather(1, likeliest)[:, 0].double().log()
        entropy = log_sum - logits.mul_(chances).sum(-1)
        mean_row = matmul(chances.to(head.weight.dtype), head.weight.T)
        return cls(head, states, likeliest, entropy, top[:, 0].double() + log_sum, mean_row)

    def compare(self, head: Head, states: torch.Tensor, next_ids: torch.Tensor) -> torch.Tensor:
        """The loss, the divergence and the agreement, as [3, tokens]."""
        logits = head.logits(states)
        top = logits.amax(-1, keepdim=True)
        of_next, of_likeliest = logits.sub_(top).gather(1, torch.cat([next_ids[:, None], self.likeliest], 1)).T
        if head is self.head:
            moved = (self.mean_row.double() * (states - self.states)).sum(-1) * head.scale
            divergence = top[:, 0] - self.log_total - moved
        else:
            divergence = -self.entropy - self.head.logits(self.states).softmax(-1).mul_(logits).sum(-1)
        log_sum = logits.exp_().sum(-1).double().log()
        return torch.stack([log_sum - of_next, divergence + log_sum, of_likeliest == 0])


def is_same_head(head: Head, other: Head) -> bool:
    """Whether both are one linear map, in a precision that leaves a small divergence visible."""
    if head.cap is not None or other.weight.dtype != torch.float32 or (head.bias is None) != (other.bias is None):
        return False
    pairs = [(head.weight, other.weight), (head.bias, other.bias)]
    return head.scale == other.scale and all(a is None or b is None or torch.equal(a, b) for a, b in pairs)


class FidelityScorer:
    """Each process holds and scores its share of the rows, and all get the whole. So all must call each method."""

    def __init__(self, victim: Model, rows: Sequence[Row], world: ProcessGroup) -> None:
        self._victim, self._rows, self._world = victim, rows, world
        batches = make_batches(rows, victim.architecture.device)
        self._batches, self._turns = world.share_of(batches), math.ceil(len(batches) / world.size)
        self._filler = batches[-1]
        self.tokens = scored_tokens(rows)
        self.head = read_head(victim.architecture, victim.parts.shell(victim.weights))
        self._target = Prediction(self.head, self._states(victim.weights))
        if world.all_reduce(float(not self._target.states.isfinite().all())):
            raise not_finite(victim.source.name, victim.architecture.dtype)
        self._target_states = self._target.states.split([int(batch.scored.sum()) for batch in self._batches])
        self._summaries: dict[int, list[TeacherSummary]] = {}

    def victim_losses(self) -> Floats:
        """Summed over each row."""
        return self._compare(self._target).loss

    @torch.no_grad()
    def score(self, trainee: Trainee) -> RowScores:
        def job() -> RowScores:
            scores, head = RowScores.zeros(len(self._rows)), trainee.head
            # With the victim's own head, the divergence follows from the summaries and one product.
            head = self.head if is_same_head(head, self.head) else head
            for turn in range(self._turns):
                # A process with nothing left must still take part in each exchange of shards.
                idle = turn >= len(self._batches)
                batch = self._filler if idle else self._batches[turn]
                states = head_input(trainee.network, batch.ids)[batch.scored]
                if not idle:
                    self._add(scores, turn, head, states)
            return scores

        return self._of_all(trainee.run(job, exact=trainee.architecture.dtype == torch.float32))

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

    def _add(self, scores: RowScores, number: int, head: Head, states: torch.Tensor) -> None:
        batch, step = self._batches[number], self.head.chunk_tokens
        if number not in self._summaries:
            self._summaries[number] = [
                TeacherSummary.of(self.head, each) for each in self._target_states[number].split(step)
            ]
        chunks = zip(self._summaries[number], states.split(step), batch.next_ids[batch.scored].split(step), strict=True)
        values = torch.cat([summary.compare(head, own, next_ids) for summary, own, next_ids in chunks], 1).cpu().numpy()
        rows = np.repeat(batch.rows, batch.lengths.cpu().numpy() - 1)
        for total, each in zip((scores.loss, scores.divergence, scores.agreement), values, strict=True):
            np.add.at(total, rows, each)

    def _states(self, weights: Weights, edit: Edit | None = None) -> torch.Tensor:
        if not (rows := [self._rows[row] for batch in self._batches for row in batch.rows]):
            return self.head.weight.new_zeros(0, self.head.weight.shape[1])
        states = capture_states(weights, self._victim.parts, rows, ["head"], edit)["head"]
        return torch.cat([own[:-1] for own in states])

    def _mean_divergence(self, prediction: Prediction) -> float:
        return float(self._compare(prediction).divergence.sum() / self.tokens.sum())

    def _compare(self, prediction: Prediction) -> RowScores:
        scores = RowScores.zeros(len(self._rows))
        with fast_matmul(self._victim.architecture.device):
            add_scores(scores, self._batches, prediction, self._target)
        return self._of_all(scores)

    def _of_all(self, own: RowScores) -> RowScores:
        return RowScores(*self._world.sum_arrays(np.array(astuple(own))))
