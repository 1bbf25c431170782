"""How far a student is from the victim, on the victim's answers to prompts that no student was trained on.

Prompts are not scored: an API never predicts them, so they are no part of what it gives away.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from holdback.core.stats import Floats
from holdback.decide.distillation.answers import Answer
from holdback.decide.distillation.student import Student, predicting_answers, rows_of
from holdback.model.batches import make_batches
from holdback.model.head import Head, read_head
from holdback.model.opening import Model
from holdback.model.replay import head_input
from holdback.model.states import capture_states
from holdback.training.fidelity import TeacherSummary, is_same_head
from holdback.training.trainee import Trainee

_RUN_TOKENS = 4
_TokenValues = Callable[[Head, torch.Tensor, torch.Tensor], torch.Tensor]
"""From a student's head, its input before each token of the answers, and those tokens, to a value for each."""


class Measure(Protocol):
    def gaps(self, trainee: Trainee) -> Floats:
        """A sum for each answer, which is 0 for a perfect copy."""


class ExactDivergence:
    """KL(victim ‖ student) at each token of sampled answers, for a student with the victim's tokens."""

    def __init__(self, victim: Model, student: Student, answers: Sequence[Answer]) -> None:
        self._answers = student.reading(answers, victim)
        self._head = read_head(victim.architecture, victim.parts.shell(victim.weights))
        states = capture_states(victim.weights, victim.parts, rows_of(self._answers), ["head"])["head"]
        of_answers = [own[len(answer.prompt) - 1 : -1] for own, answer in zip(states, self._answers, strict=True)]
        with torch.no_grad():
            chunks = torch.cat(of_answers).split(self._head.chunk_tokens)
            self._summaries = [TeacherSummary.of(self._head, chunk) for chunk in chunks]

    def gaps(self, trainee: Trainee) -> Floats:
        def divergences(head: Head, states: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
            # With the victim's own head, the summaries spare a product with the whole vocabulary.
            head = self._head if is_same_head(head, self._head) else head
            size = self._head.chunk_tokens
            chunks = zip(self._summaries, states.split(size), ids.split(size), strict=True)
            return torch.cat([summary.compare(head, own, next_ids)[1] for summary, own, next_ids in chunks])

        return _sum_by_answer(trainee, self._answers, divergences)


class SampledDivergence:
    """The same divergence for a student with another tokenizer: log p(answer) − log q(answer), whose mean it is."""

    def __init__(self, victim: Model, student: Student, answers: Sequence[Answer]) -> None:
        answers = [student.readable_part(answer, victim) for answer in answers]
        self._answers = student.reading(answers, victim)
        self._victim_losses: Floats = -np.array([sum(answer.logprobs) for answer in answers])

    def gaps(self, trainee: Trainee) -> Floats:
        def losses(head: Head, states: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
            chunks = zip(states.split(head.chunk_tokens), ids.split(head.chunk_tokens), strict=True)
            return torch.cat([cross_entropy(head.logits(own), wanted, reduction="none") for own, wanted in chunks])

        return _sum_by_answer(trainee, self._answers, losses) - self._victim_losses


class Disagreement:
    """How many tokens of greedy answers are not the student's likeliest.

    A student of greedy answers is sharper than its teacher, which KL counts against it and this does not. Greedy
    answers often loop or share a stock phrase, which is learnt at once, so each run of four tokens counts only once.
    """

    def __init__(self, victim: Model, student: Student, answers: Sequence[Answer]) -> None:
        self._answers = student.reading(answers, victim)
        self._is_new = torch.tensor(_is_new(self._answers), dtype=torch.bool)

    def gaps(self, trainee: Trainee) -> Floats:
        def misses(head: Head, states: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
            best = [head.logits(own).max(-1) for own in states.split(head.chunk_tokens)]
            missed = torch.cat([each.indices for each in best]) != ids
            missed &= self._is_new.to(missed.device)
            return torch.where(torch.cat([each.values for each in best]).isfinite(), missed.float(), torch.nan)

        return _sum_by_answer(trainee, self._answers, misses)


def _is_new(answers: Sequence[Answer]) -> list[bool]:
    """For each token, whether the run that it ends is the first of its kind. An answer's opening always is."""
    seen = set()
    new = []
    for answer in answers:
        for end in range(1, len(answer.ids) + 1):
            run = answer.ids[max(0, end - _RUN_TOKENS) : end]
            new.append(len(run) < _RUN_TOKENS or run not in seen)
            seen.add(run)
    return new


@torch.no_grad()
def _sum_by_answer(trainee: Trainee, answers: Sequence[Answer], values_of: _TokenValues) -> Floats:
    device = trainee.hardware.world.device
    lengths = [len(answer.ids) for answer in answers]

    def job() -> torch.Tensor:
        states: dict[int, torch.Tensor] = {}
        for batch in make_batches(rows_of(answers), device):
            own = head_input(trainee.network, batch.ids)[predicting_answers(answers, batch)]
            states.update(zip(batch.rows, own.split([lengths[row] for row in batch.rows]), strict=True))
        ids = torch.tensor([token for answer in answers for token in answer.ids], dtype=torch.long, device=device)
        return values_of(trainee.head, torch.cat([states[row] for row in range(len(answers))]), ids)

    values = trainee.run(job, exact=trainee.architecture.dtype == torch.float32).cpu().double()
    return np.array([float(own.sum()) for own in values.split(lengths)])
