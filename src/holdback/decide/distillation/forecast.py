"""How long a `distil` run takes if it does not end early, from timed steps of the two models."""

import functools
import math
from dataclasses import dataclass

from holdback.core.countdown import Work
from holdback.decide.distillation.search import FEWEST_BATCH_TOKENS, STEPS_IN_A_PASS
from holdback.decide.distillation.settings import (
    FIRST_PASSES,
    QUICK_TOKENS,
    DistilSettings,
    hardware_for,
    is_searched,
    quotas_up_to,
    takes_one_pass,
)
from holdback.decide.distillation.student import Student
from holdback.decide.step_times import StepTimes
from holdback.model.decoding import batch_limit
from holdback.model.opening import Model

_USUAL_TRIES = 11
"""In a search, counted in trainings of the first recipe."""
_USUAL_GREEDY_TRIES = 16
"""Greedy answers often gain from many more passes."""
_STEP_OVERHEAD = 4
"""What a training step takes however few its tokens, in steps of decoding: both ways, with a LoRA's own products."""
_PROMPT_TOKENS = 32
_ANSWERED_SHARE = 0.75
"""Of an answer's limit. Neither this nor the prompts' length is known before the data is read and answered."""
_FREE_PROMPTS_GROWTH = 1.5
"""The quota at which the answers alone come to the last one, as a multiple of that."""
_SAMPLED_VOCABULARY = 0.1
"""The share that the short form trains on."""


@dataclass(frozen=True)
class WorkKinds:
    """What the countdown calls the work on one curve."""

    greedy: bool

    @property
    def answers(self) -> str:
        return f"{self._curve} answers"

    @property
    def start(self) -> str:
        return f"{self._curve} start"

    def point(self, number: int) -> str:
        return f"{self._curve} point {number}"

    def includes(self, kind: str) -> bool:
        return kind.startswith(self._curve)

    @property
    def _curve(self) -> str:
        return "greedy" if self.greedy else "sampled"


class DistilForecast:
    """The steps are timed once, when they are first needed."""

    def __init__(self, victim: Model, student: Student) -> None:
        self._victim = victim
        self._student = student

    def seconds(self, settings: DistilSettings) -> float:
        return sum(work.seconds for work in self.work(settings).values())

    def work(self, settings: DistilSettings) -> dict[str, Work]:
        quotas = quotas_up_to(settings.tokens)
        if settings.free_prompts:
            quotas.append(math.ceil(_FREE_PROMPTS_GROWTH * settings.tokens))
        work = {}
        for greedy in [False] if settings.quick else [False, True]:
            kinds = WorkKinds(greedy)
            work[kinds.answers] = self._answers(settings, quotas)
            work[kinds.start] = Work(1, _scoring(self._of_victim, settings) + _scoring(self._of_student, settings))
            for number, quota in enumerate(quotas):
                tries = 1
                if greedy and quota == quotas[-1]:
                    tries = _USUAL_GREEDY_TRIES
                elif not greedy and not settings.quick:
                    searched = is_searched(quota, settings.tokens, free_prompts=settings.free_prompts)
                    tries = _USUAL_TRIES if searched else 1
                work[kinds.point(number)] = self._one_try(settings, quota) * tries
        return work

    @functools.cached_property
    def _of_student(self) -> StepTimes:
        return StepTimes.of(self._student.weights, hardware_for(self._victim))

    @functools.cached_property
    def _of_victim(self) -> StepTimes:
        if self._student.is_base:
            return self._of_student
        return StepTimes.of(self._victim.weights, hardware_for(self._victim))

    def _answers(self, settings: DistilSettings, quotas: list[int]) -> Work:
        """Each quota that needs more answers has a bar of all its tokens."""
        asks = sorted({max(quota, min(settings.tokens, QUICK_TOKENS)) for quota in quotas})
        answer = _ANSWERED_SHARE * settings.answer_tokens
        rows = settings.rows_to_score + quotas[-1] / (_PROMPT_TOKENS + answer)
        most_rows = batch_limit(self._victim.architecture, _PROMPT_TOKENS + settings.answer_tokens)
        steps = (len(asks) + rows // most_rows) * settings.answer_tokens
        times = self._of_victim
        return Work(sum(asks), times.sampling(rows * answer, steps) + rows * _PROMPT_TOKENS * times.forward)

    def _one_try(self, settings: DistilSettings, quota: int) -> Work:
        """Training and scoring one student. Its bar counts steps."""
        times = self._of_student
        passes = 1 if takes_one_pass(self._student, settings, quota) else FIRST_PASSES
        steps = passes * min(quota / FEWEST_BATCH_TOKENS, STEPS_IN_A_PASS)
        # A search trains the whole student in about half of its tries.
        trained = 0 if settings.quick else 0.5
        head = (2 + trained) * times.head * (_SAMPLED_VOCABULARY if settings.quick else 1)
        seconds = passes * quota * (times.training(trained=trained) + head)
        update = trained * times.update * self._student.weights.architecture.parameters
        seconds += steps * (_STEP_OVERHEAD * times.decoding + update)
        return Work(steps, seconds + _scoring(times, settings))


def _scoring(times: StepTimes, settings: DistilSettings) -> float:
    answer = _ANSWERED_SHARE * settings.answer_tokens
    return settings.rows_to_score * (_PROMPT_TOKENS * times.forward + answer * (times.forward + times.head))
