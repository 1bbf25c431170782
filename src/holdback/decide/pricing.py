"""The price of a copy from answers, as `plan` and `check` measure it: which student learns, and on how much."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from holdback.core.cache import Cache
from holdback.core.countdown import Countdown
from holdback.core.progress import Progress, duration
from holdback.data.options import DataOptions
from holdback.decide.distillation.forecast import DistilForecast
from holdback.decide.distillation.result import HALF, Distillation, PricePoint, fewest_tokens_to
from holdback.decide.distillation.run import distil
from holdback.decide.distillation.settings import QUICK_TOKENS, DistilSettings
from holdback.decide.distillation.student import Student
from holdback.model.base_models import BaseModels
from holdback.model.devices import free_bytes
from holdback.model.inputs import read_corpus
from holdback.model.opening import Model

GOOD_COPY = 0.75
"""A full curve ends once the recovery is clearly above this."""
NO_STUDENT = "no public base is known to train as a student; name one with --base, or any public model with --student"

_LONGEST_SHORT_SECONDS = 120
"""Above this forecast, the short form is run only when it is asked for."""
_LARGER_SHORT_TOKENS = (8000, 32_000)
_FEWEST_ROWS = 256
_MOST_ROWS = 20_000
_TOKENS_FOR_EACH_ROW = 16
"""Fewer than an answer and its prompt cost, so that no prompt is asked twice while the data has others."""
_PROOF_TOKENS = (2000, 8000, 32_000)
"""A student that learnt nothing within a small quota gets these in turn, to show whether it can learn at all."""


def choose_student(victim: Model, bases: BaseModels, named: str | None) -> Student | None:
    """That of `--student`, or else the nearest public base, or else the nearest that may be public."""
    if named:
        return Student.named(named, victim)
    public = [base for base in bases.usable if base.is_public]
    doubtful = [base for base in bases.usable if base.model.ancestor.public == "unknown"]
    candidates = public or doubtful
    return Student.of_base(candidates[0]) if candidates else None


class Pricing:
    """Students of one model, on the prompts of one body of data."""

    def __init__(
        self, victim: Model, student: Student, data: DataOptions, seed: int, cache: Cache, progress: Progress
    ) -> None:
        self._victim = victim
        self._student = student
        self._data = data
        self._seed = seed
        self._cache = cache
        self._progress = progress
        self._forecast = DistilForecast(victim, student)

    def obstacle_to_short(self) -> str | None:
        """Why even the short form should not be run unasked."""
        architectures = (self._victim.architecture, self._student.weights.architecture)
        # Both models are held at once, and the student in float32.
        needed = sum(each.parameters * torch.float32.itemsize for each in architectures)
        if needed > free_bytes(self._victim.architecture.device):
            return "the model and a student do not fit in this device's memory together"
        seconds = self._forecast.seconds(DistilSettings(tokens=QUICK_TOKENS, quick=True))
        if seconds > _LONGEST_SHORT_SECONDS:
            return f"training a student would take about {seconds / 60:,.0f} minutes on this device"
        return None

    def short(self, top_logprobs: int, up_to: int = 0) -> Distillation:
        """While it has made no copy, it goes on to more tokens as far as `up_to`, which is quicker than a search."""
        settings = DistilSettings(tokens=QUICK_TOKENS, top_logprobs=top_logprobs, quick=True)
        result = self._run(settings)
        for more in _LARGER_SHORT_TOKENS:
            if result.curve and result.tokens_to_50 is None and more <= up_to:
                result = self._run(replace(settings, tokens=more))
        return result

    def full(self, tokens: int, top_logprobs: int, enough: float, *, free_prompts: bool = False) -> Distillation:
        """The curve has a point at `tokens`, unless the recovery is clearly above `enough` before that."""
        settings = DistilSettings(tokens=tokens, top_logprobs=top_logprobs, enough=enough, free_prompts=free_prompts)
        if self._progress.shown:
            longest = duration(self._forecast.seconds(settings))
            self._progress.note(f"Training students on up to {tokens:,} tokens of answers: up to about {longest}")
        result = self._run(settings)
        for more in _PROOF_TOKENS:
            if result.check == "did-not-learn" and more > tokens:
                result = _joined(result, self._run(replace(settings, tokens=more)))
        if result.check is None and not self._data.sources:
            result = replace(result, check="generic-prompts")
        return result

    def _run(self, settings: DistilSettings) -> Distillation:
        # Other rows would make other students, so the rows are the same for all small quotas.
        rows = _FEWEST_ROWS if settings.quick else max(settings.tokens, _PROOF_TOKENS[-1]) // _TOKENS_FOR_EACH_ROW
        corpus = read_corpus(self._data, self._victim, seed=self._seed, rows=min(rows, _MOST_ROWS))
        settings = replace(settings, seed=self._seed)
        progress = self._progress
        countdown = Countdown(self._forecast.work(settings), progress, at_most=True) if progress.shown else None
        return distil(
            self._victim, self._student, corpus.examples, settings, self._cache, progress, countdown=countdown
        )


def _joined(shorter: Distillation, longer: Distillation) -> Distillation:
    """The longer run, with the shorter's points that it lacks."""
    curve = _all_points(longer.curve, shorter.curve)
    greedy_curve = _all_points(longer.greedy_curve, shorter.greedy_curve)
    return replace(
        longer,
        curve=curve,
        greedy_curve=greedy_curve,
        tokens_to_50=fewest_tokens_to(HALF, curve, greedy_curve),
        tokens_to_75=fewest_tokens_to(0.75, curve, greedy_curve),
    )


def _all_points(longer: Sequence[PricePoint], shorter: Sequence[PricePoint]) -> tuple[PricePoint, ...]:
    by_tokens = {point.tokens: point for point in (*longer, *shorter)}
    return tuple(by_tokens[tokens] for tokens in sorted(by_tokens))
