"""The `distil` attack: ever more answers, a student for each amount, and what it recovers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from holdback.attacks.measures import MATCHES_VICTIM
from holdback.core.cache import Cache
from holdback.core.countdown import Countdown
from holdback.core.errors import InputError
from holdback.core.progress import SILENT, Progress
from holdback.core.stats import Floats, ratio_of_sums
from holdback.data import Example
from holdback.decide.distillation.answers import Answer, AnswerSource, Ids, Prompts, within_quota
from holdback.decide.distillation.checks import LEAST_RECOVERY, check_curve, check_student
from holdback.decide.distillation.forecast import WorkKinds
from holdback.decide.distillation.measures import Disagreement, ExactDivergence, Measure, SampledDivergence
from holdback.decide.distillation.result import (
    HALF,
    REVISION,
    Check,
    Distillation,
    PricePoint,
    Recipe,
    fewest_tokens_to,
)
from holdback.decide.distillation.search import Search, Tutor, first_recipe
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
from holdback.model.check import not_finite
from holdback.model.decoding import AnswerRequest
from holdback.model.devices import free_bytes
from holdback.model.folders import appearing_whole, refuse_to_overwrite, write_tokenizer_and_code
from holdback.model.internals import quiet
from holdback.model.opening import Model
from holdback.model.stitching import StitchedModel, assemble
from holdback.training.queries import prompt_of
from holdback.training.trainee import Hardware

_MOST_CARRIED_PASSES = 4
"""Many passes may suit few tokens. A larger quota starts from no more than these."""
_FEWEST_PROMPTS = 8
_MOST_PAID_PER_ANSWER_TOKEN = 5
"""With longer prompts than that, the run has the check "long-prompts" anyway."""


def distil(
    victim: Model,
    student: Student,
    examples: Sequence[Example],
    settings: DistilSettings,
    cache: Cache,
    progress: Progress = SILENT,
    *,
    hardware: Hardware | None = None,
    answers: Sequence[Answer] | None = None,
    keep: Path | None = None,
    countdown: Countdown | None = None,
) -> Distillation:
    """Train students on the victim's answers to the prompts of `examples`. It resumes from `cache`.

    With `answers` it learns from those and asks for none, and `examples` give only the prompts to score on. With
    `keep`, the last student of sampled answers is written to that new folder.

    `countdown` counts the work of a `DistilForecast`.
    """
    hardware = hardware or hardware_for(victim)
    countdown = countdown or Countdown({}, SILENT)
    run = _Run(victim, student, examples, settings, cache, progress, countdown, hardware, answers)
    return run.result(keep)


@dataclass(frozen=True)
class _Course:
    """One kind of answers, and the measure that suits it."""

    answers_within: Callable[[int], list[Answer]]
    tutor: Tutor
    start_gaps: Floats
    scoring_tokens: int
    kinds: WorkKinds

    @property
    def start_gap(self) -> float:
        return float(self.start_gaps.sum()) / self.scoring_tokens


class _Run:
    def __init__(
        self,
        victim: Model,
        student: Student,
        examples: Sequence[Example],
        settings: DistilSettings,
        cache: Cache,
        progress: Progress,
        countdown: Countdown,
        hardware: Hardware,
        given: Sequence[Answer] | None,
    ) -> None:
        self._victim = victim
        self._student = student
        self._settings = settings
        self._progress = progress
        self._countdown = countdown
        self._hardware = hardware
        self._given = given
        self._top_logprobs = settings.top_logprobs if student.same_tokenizer else 0
        if given is not None and student.same_tokenizer:
            self._top_logprobs = min((len(each.top_ids[0]) if each.top_ids else 0 for each in given), default=0)

        context = victim.row_limit(2**31)
        self._answer_tokens = min(settings.answer_tokens, context // 2)
        self._prompts = _split_prompts(examples, settings.rows_to_score, self._answer_tokens, context)
        if given is not None:
            unseen = set(self._prompts.scoring)
            self._given = [answer for answer in given if answer.ids and answer.prompt not in unseen]
        self._cache = cache.keyed(
            REVISION,
            [(each.summary.fingerprint, each.config_json, each.summary.dtype) for each in (victim, student.model)],
            [settings.quick, student.same_tokenizer, hardware.bfloat16, hardware.bfloat16_head],
            [self._prompts.scoring, self._prompts.asked, self._given],
            [self._answer_tokens, self._top_logprobs, settings.seed, sorted((settings.logit_bias or {}).items())],
        )
        self._diverged = False

    def result(self, keep: Path | None) -> Distillation:
        settings = self._settings
        sampled = self._course(greedy=False)
        curve: list[PricePoint] = []
        greedy_curve: list[PricePoint] = []
        if sampled.start_gap >= MATCHES_VICTIM:
            curve = self._sampled_curve(sampled)
            self._finish(sampled)
            if not settings.quick and self._given is None:
                greedy_curve = self._greedy_curve(self._course(greedy=True), curve)
        return Distillation(
            student=self._student.model.source.name,
            student_is_public=self._student.is_public,
            student_is_base=self._student.is_base,
            same_tokenizer=self._student.same_tokenizer,
            top_logprobs=self._top_logprobs,
            curve=tuple(curve),
            greedy_curve=tuple(greedy_curve),
            tokens_to_50=fewest_tokens_to(HALF, curve, greedy_curve),
            tokens_to_75=fewest_tokens_to(0.75, curve, greedy_curve),
            check=self._check(sampled, curve),
            start_divergence=max(0.0, sampled.start_gap),
            prompts=len(self._prompts.asked),
            scoring_rows=len(self._prompts.scoring),
            scoring_tokens=sampled.scoring_tokens,
            quick=settings.quick,
            not_tried=tuple(self._not_tried()),
            saved=self._save(sampled, curve, keep) if keep else None,
        )

    def _course(self, *, greedy: bool) -> _Course:
        victim = self._victim
        settings = self._settings
        cache = self._cache / ("greedy" if greedy else "sampled")
        request = AnswerRequest(
            max_tokens=self._answer_tokens,
            greedy=greedy,
            top_logprobs=self._top_logprobs,
            logit_bias=settings.logit_bias,
            seed=settings.seed,
        )
        source = AnswerSource(victim, self._prompts, request, cache / "answers", self._progress)
        kinds = WorkKinds(greedy)

        def answers_within(quota: int) -> list[Answer]:
            if self._given is not None:
                return within_quota(self._given, quota)
            with self._countdown.timing(kinds.answers):
                return source.worth(quota)

        # Few large batches are quicker, and a run seldom ends before this.
        answers_within(min(settings.tokens, QUICK_TOKENS))
        scoring = source.for_scoring()
        measure: Measure
        if greedy:
            measure = Disagreement(victim, self._student, scoring)
        elif self._student.same_tokenizer:
            measure = ExactDivergence(victim, self._student, scoring)
        else:
            measure = SampledDivergence(victim, self._student, scoring)
        tutor = Tutor(
            student=self._student,
            measure=measure,
            hardware=self._hardware,
            cache=cache / "students",
            progress=self._progress,
            seed=settings.seed,
            samples_vocabulary=settings.quick,
        )
        start_gaps = tutor.start_gaps()
        if not np.isfinite(start_gaps).all():
            raise not_finite(self._student.model.source.name, self._student.weights.architecture.dtype)
        self._countdown.finish(kinds.start)
        return _Course(answers_within, tutor, start_gaps, sum(len(answer.ids) for answer in scoring), kinds)

    def _sampled_curve(self, course: _Course) -> list[PricePoint]:
        settings = self._settings
        most = settings.tokens
        if self._given is not None:
            most = min(most, sum(answer.tokens for answer in self._given))
        quotas = quotas_up_to(most)
        recipe = first_recipe(self._student, FIRST_PASSES)
        curve: list[PricePoint] = []
        for quota in self._with_free_prompts(course, quotas):
            if takes_one_pass(self._student, settings, quota):
                # With fewer passes, each step has to go further.
                recipe = replace(recipe, learning_rate=recipe.learning_rate * recipe.passes, passes=1)
            searched = False
            with self._searching(course, len(curve), quota, recipe) as search:
                if search and not self._is_enough(_point(course, quota, search)):
                    if settings.quick:
                        if _point(course, quota, search).recovery < LEAST_RECOVERY:
                            search.vary_rate()
                    elif is_searched(quota, quotas[-1], free_prompts=settings.free_prompts) or not search.beats_start:
                        self._search_fully(search)
                        searched = True
            if search:
                self._diverged = search.best.gaps is None
            if search and search.beats_start:
                recipe = replace(search.best.recipe, passes=min(search.best.recipe.passes, _MOST_CARRIED_PASSES))
            _extend(curve, _point(course, quota, search, searched=searched))
            self._progress.note(f"With {quota:,} tokens the student recovers {curve[-1].recovery:.0%}")
            if self._is_enough(curve[-1]):
                break
        return curve

    def _with_free_prompts(self, course: _Course, quotas: Sequence[int]) -> Iterator[int]:
        """The last quota needs more answers, so it is found only if the run gets that far."""
        yield from quotas
        if not self._settings.free_prompts:
            return
        wanted = quota = quotas[-1]
        while quota < _MOST_PAID_PER_ANSWER_TOKEN * wanted:
            answered = _answered(course, quota)
            if answered >= wanted:
                break
            quota += max(wanted - answered, quota // 10)
        if quota > wanted:
            yield quota

    def _search_fully(self, search: Search) -> None:
        search.vary_rate()
        search.vary_trained_part(whole_fits=self._whole_student_fits())
        passes = search.best.recipe.passes
        search.vary_passes()
        if search.best.recipe.passes != passes:
            search.vary_rate()

    def _greedy_curve(self, course: _Course, sampled_curve: Sequence[PricePoint]) -> list[PricePoint]:
        """At the same quotas, and from the recipes that were best there."""
        curve: list[PricePoint] = []
        if course.start_gap == 0:
            return curve
        for sampled in sampled_curve:
            asked = course.answers_within(sampled.tokens)
            ran_out = len(asked) == len(self._prompts.asked)
            quota = sum(answer.tokens for answer in asked) if ran_out else sampled.tokens
            recipe = sampled.recipe or first_recipe(self._student, FIRST_PASSES)
            # If the sampled answers have made a copy, no verdict rests on these.
            is_last = ran_out or sampled is sampled_curve[-1]
            searched = is_last and not self._is_enough(sampled_curve[-1])
            with self._searching(course, len(curve), quota, recipe) as search:
                if search and searched:
                    search.vary_rate()
                    search.vary_passes()
            _extend(curve, _point(course, quota, search, searched=searched))
            if ran_out or self._is_enough(curve[-1]):
                break
        return curve

    def _lessons(self, course: _Course, quota: int) -> list[Answer]:
        return [each for each in self._student.reading(course.answers_within(quota), self._victim) if each.ids]

    @contextmanager
    def _searching(self, course: _Course, point: int, quota: int, recipe: Recipe) -> Iterator[Search | None]:
        """The search for the curve's point of this number, or None if the quota pays for no answer."""
        lessons = self._lessons(course, quota)
        with self._countdown.timing(course.kinds.point(point)):
            yield Search(course.tutor, lessons, quota, recipe) if lessons else None
        self._countdown.finish(course.kinds.point(point))

    def _finish(self, course: _Course) -> None:
        """A curve may end early."""
        for kind in filter(course.kinds.includes, self._countdown.work):
            self._countdown.finish(kind)

    def _is_enough(self, point: PricePoint) -> bool:
        return point.low is not None and point.low > self._settings.enough

    def _whole_student_fits(self) -> bool:
        def fits() -> bool:
            architecture = self._student.weights.architecture
            needed = self._hardware.training_bytes(architecture, 512, architecture.parameters)
            return needed < free_bytes(self._hardware.world.device)

        return self._cache.once("whole-student-fits", bool, fits)

    def _check(self, course: _Course, curve: Sequence[PricePoint]) -> Check | None:
        if self._diverged:
            return "diverged"
        if check := check_curve(curve, course.answers_within):
            return check
        if curve[0].recovery >= HALF:
            return None
        return check_student(self._student, self._victim, self._settings.top_logprobs)

    def _not_tried(self) -> list[str]:
        untried = ["better queries: the prompts are the data's own"]
        if not self._settings.free_prompts:
            untried.append("many answers to one prompt: each answer paid for its prompt")
        if self._settings.top_logprobs and not self._student.same_tokenizer:
            untried.append("log-probabilities: a student with another tokenizer learns from the text alone")
        if self._settings.quick:
            untried.append("a stronger student: the short form trains only a LoRA, on sampled answers")
        elif not self._whole_student_fits():
            untried.append("training the whole student: it does not fit in this device's memory")
        return untried

    def _save(self, course: _Course, curve: Sequence[PricePoint], folder: Path) -> str | None:
        """The best student is trained once more, since the search keeps only scores. None if none learnt."""
        # A later point repeats an earlier one's student if it could do no better.
        best = max(curve, key=lambda point: point.recovery, default=None)
        if best is None or best.recipe is None:
            return None
        recipe = best.recipe
        marker = self._cache.keyed("saved", best.tokens, recipe, str(folder.resolve()))
        if self._hardware.world.broadcast(folder.exists() and bool(marker.read("begun", bool))):
            return str(folder)
        refuse_to_overwrite(folder)
        trained = course.tutor.train(self._lessons(course, best.tokens), best.tokens, recipe).gather()
        course.tutor.forget_checkpoints(best.tokens, recipe)
        if self._hardware.world.is_main:
            network = assemble(StitchedModel.whole(self._student.weights))
            network.load_state_dict(trained, strict=False)
            marker.write("begun", True)
            with appearing_whole(folder, 0o700) as partial, quiet():
                network.save_pretrained(partial)
                # The student's own tokenizer may lack the victim's added tokens and chat template.
                write_tokenizer_and_code(self._victim if self._student.is_base else self._student.model, partial)
        return str(folder)


def _split_prompts(examples: Sequence[Example], scoring_rows: int, answer_tokens: int, context: int) -> Prompts:
    """Those to score on, and those to ask. No prompt is in both."""
    prompts: list[Ids] = []
    tokens = 0
    for example in examples:
        prompt = prompt_of(example)
        # The end of a prompt is what asks for the answer, so a long one loses its start.
        prompts.append(tuple(prompt[answer_tokens - context :]))
        tokens += len(prompts[-1]) + (min(answer_tokens, len(example.ids) - len(prompt)) or answer_tokens)
    distinct = list(dict.fromkeys(prompts))
    if len(distinct) < _FEWEST_PROMPTS:
        raise InputError(
            f"The data has only {len(distinct)} different prompts, too few to keep some for scoring",
            f"Give --data at least {_FEWEST_PROMPTS}, and better 1,000.",
        )
    count = min(scoring_rows, len(distinct) // 4)
    return Prompts(distinct[:count], distinct[count:], tokens / len(prompts))


def _point(course: _Course, quota: int, search: Search | None, *, searched: bool = False) -> PricePoint:
    untrained = PricePoint(
        tokens=quota,
        prompt_tokens=quota - _answered(course, quota),
        recovery=0.0,
        stderr=0.0,
        low=0.0,
        high=0.0,
        recipe=None,
        searched=searched,
    )
    if search is None or search.best.gaps is None or not search.beats_start:
        return untrained
    closed = ratio_of_sums(course.start_gaps - search.best.gaps, course.start_gaps)
    low, high = (None, None) if closed.stderr is None else closed.interval()
    return replace(
        untrained,
        # With another tokenizer the divergence is estimated, and can fall below zero by chance.
        recovery=min(1.0, closed.mean),
        stderr=closed.stderr,
        low=low,
        high=high,
        recipe=search.best.recipe,
    )


def _answered(course: _Course, quota: int) -> int:
    return sum(len(answer.ids) for answer in course.answers_within(quota))


def _extend(curve: list[PricePoint], point: PricePoint) -> None:
    """A thief with more tokens can always keep the student that fewer gave."""
    if curve and curve[-1].recovery > point.recovery:
        point = replace(curve[-1], tokens=point.tokens, prompt_tokens=point.prompt_tokens, searched=point.searched)
    curve.append(point)
