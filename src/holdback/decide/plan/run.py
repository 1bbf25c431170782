"""One run of `plan`, from its options to its result."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from holdback.core.errors import HoldbackError
from holdback.core.results import Versions
from holdback.core.run import Run
from holdback.core.stats import ratio_over_seeds
from holdback.core.words import name_layers, percent
from holdback.data import Example
from holdback.decide.distillation.result import NAME as DISTIL
from holdback.decide.distillation.result import Distillation
from holdback.decide.plan import boundary_fit
from holdback.decide.plan.advice import recommend
from holdback.decide.plan.cheap_attacks import (
    AlignedBase,
    AttackScorer,
    Attempt,
    borrowing,
    curve_lengths,
    describe_base,
    judged,
    without_queries,
)
from holdback.decide.plan.decision import outlooks
from holdback.decide.plan.options import PlanOptions
from holdback.decide.plan.resilience import (
    FULL,
    MAX_ROWS,
    VICTIM,
    Resilience,
    Selector,
    Variant,
    default_rows,
    doubling_looks,
    prefix,
)
from holdback.decide.plan.result import AnswerPrice, Choice, Decision, PlanAttack, PlanResult, Score
from holdback.decide.policy import GUARD_LOGPROBS
from holdback.decide.pricing import GOOD_COPY, NO_STUDENT, Pricing, choose_student
from holdback.defences.hardened import hardened_prefix, nearest
from holdback.model.alignment import align
from holdback.model.base_models import BaseModels, find_bases
from holdback.model.inputs import open_victim, read_corpus
from holdback.model.scoring import scored_tokens
from holdback.trace.marks.text_run import FEWEST_TOKENS
from holdback.trace.marks.text_tokens import markable_tokens
from holdback.training.trainer import DivergedError

_EPSILONS = [step / 10 for step in range(1, 11)]
_FULL_CURVE_TOKENS = 32_000


@dataclass(frozen=True)
class _Attacks:
    curve: tuple[PlanAttack, ...]
    free: tuple[PlanAttack, ...] = ()
    fit: PlanAttack | None = None
    not_tried: Sequence[str] = ()


def make_plan(options: PlanOptions, run: Run, *, show_advice: bool = False) -> PlanResult:
    """The advice seldom depends on the score, so it can be shown before the score is settled."""
    progress, epsilon = run.progress, options.epsilon
    with progress.step(1, 5):
        planner = _Planner(options, run)

    with progress.step(2, 5):
        first_choice = planner.first_look()
        planner.align_bases(first_choice)
        curve = planner.base_curve(first_choice)
        if show_advice:
            for line in _early_news(planner.result(first_choice, _Attacks(curve=curve))):
                progress.note(line)

    with progress.step(3, 5):
        selector = planner.selector
        selector.settle(epsilon)
        choices = tuple(selector.choose(each) for each in sorted({*_EPSILONS, epsilon}))
        choice = next(each for each in choices if each.epsilon == epsilon)
        clear_layers = selector.first_clear_pass(epsilon)

    with progress.step(4, 5):
        if choice.private_layers != first_choice.private_layers:
            planner.align_bases(choice)
        attacks = planner.attack(choice)

    with progress.step(5, 5):
        planner.price_answers()
        result = planner.result(choice, attacks)
    run.cache("plan").drop()
    if result.distillation and result.distillation.quick:
        run.cache("distil").drop()
    return replace(result, choices=choices, clear_layers=clear_layers)


def _early_news(plan: PlanResult) -> Iterator[str]:
    """What no later measurement will change."""
    advice = plan.recommendation
    if advice and advice.ground not in ("no-base", "no-layers-chosen"):
        yield advice.advice
        yield f"Start with: {advice.command}"
    if plan.base_curve and not plan.hardened_layers and (first := plan.base_curve[0]).recovery is not None:
        yield f"With {name_layers(first.layers)} private, borrowing from the base recovers {percent(first.recovery)}."


class _Planner:
    """The opened model, its bases and its data, and all that has been measured on them."""

    def __init__(self, options: PlanOptions, run: Run) -> None:
        self._options, self._run = options, run
        self._distillation: Distillation | None = None
        self._not_priced: str | None = None
        progress = run.progress
        self._victim = victim = open_victim(
            options.model,
            replace(options.loading.with_base(options.base), stream=options.stream),
            options.data,
            progress,
        )
        self._corpus = read_corpus(
            options.data, victim, seed=options.seed, rows=options.samples or max(MAX_ROWS, options.max_samples or 0)
        )
        self._rows = rows = [example.ids for example in self._corpus.examples]
        self._found = find_bases(victim, options.base, rows, progress)
        self._can_mark_answers = len(markable_tokens(victim.tokenizer)) >= FEWEST_TOKENS
        self._student = choose_student(victim, self._found, options.student)
        # Where a public base is known, being equal to any other is not being hardened.
        candidates = [base for base in self._found.usable if base.is_public] or self._found.usable
        self._equality = nearest(hardened_prefix(victim, base.model) for base in candidates)

        if options.samples:
            attack_looks = score_looks = [len(rows)]
        else:
            most = options.max_samples or default_rows(scored_tokens(rows), victim.architecture.parameters)
            attack_looks, score_looks = doubling_looks(len(rows)), doubling_looks(min(most, len(rows)))
        seeds = range(options.seed, options.seed + options.seeds)
        looks = sorted({*attack_looks, *score_looks})
        self._resilience = resilience = Resilience(victim, rows, looks, seeds, run.cache("plan"), progress)
        self.selector = Selector(resilience, victim.architecture.depth, score_looks)
        self._scorer = AttackScorer(
            victim,
            (),
            rows,
            resilience.blocks,
            attack_looks,
            options.epsilon,
            options.seed,
            resilience.kept,
            progress,
        )

    def first_look(self) -> Choice:
        if self._options.curve:
            depth = self._victim.architecture.depth
            prefixes = [prefix(length) for length in range(1, depth + 1)]
            singles = [(index,) for index in range(1, depth)]
            self._resilience.measure([VICTIM, FULL, *prefixes, *singles], self.selector.looks[0])
        return self.selector.choose(self._options.epsilon)

    def align_bases(self, choice: Choice) -> None:
        """From the layers that an attacker could read."""
        readable = range(len(self._private(choice) or (0,)), self._victim.architecture.depth)
        self._scorer.bases = [
            AlignedBase(base, align(self._victim.weights, base.weights, readable)) for base in self._found.usable
        ]

    def base_curve(self, choice: Choice) -> tuple[PlanAttack, ...]:
        """For each prefix, the best borrowing from any base, or from any public one if there is one."""
        lengths = curve_lengths(self._victim.architecture.depth, every=self._options.curve)
        lengths = sorted({*lengths, len(self._private(choice) or (0,))})
        bases = [each for each in self._scorer.bases if each.base.is_public] or self._scorer.bases
        points = [list(borrowing(self._victim, bases, prefix(length))) for length in lengths]
        results = self._scorer.first_look([each for point in points for each in point])
        return tuple(best for point in points for best in _best_first(point, results)[:1])

    def attack(self, choice: Choice) -> _Attacks:
        curve, layers = self.base_curve(choice), self._private(choice)
        if not layers:
            names = ("skip", "align", "boundary")
            return _Attacks(curve=curve, not_tried=[f"{name}: no private layers were chosen" for name in names])
        options, scorer, hardened = self._options, self._scorer, self._equality is not None
        free, not_tried = without_queries(self._victim, scorer.bases, layers, options.seed, skip=not hardened)
        fit = _fit(options, scorer, self._corpus.examples, layers, hardened, self._run)
        attempts = free if isinstance(fit, str) else [*free, fit]
        results = scorer.settle(attempts)
        not_tried += [f"{each.name}: its loss was not finite" for each in attempts if each not in results]
        if isinstance(fit, str):
            not_tried.append(f"boundary: {fit}")
        in_order = []
        for name in dict.fromkeys(each.name for each in free):
            in_order += _best_first([each for each in free if each.name == name], results)
        fitted = None if isinstance(fit, str) else results.get(fit)
        return _Attacks(curve=curve, free=tuple(in_order), fit=fitted, not_tried=not_tried)

    def price_answers(self) -> None:
        options = self._options
        if options.distil_tokens == 0:
            self._not_priced = "turned off with --distil-tokens 0"
            return
        if self._student is None:
            self._not_priced = NO_STUDENT
            return
        run = self._run
        pricing = Pricing(self._victim, self._student, options.data, options.seed, run.cache("distil"), run.progress)
        if options.distil_tokens:
            self._distillation = pricing.full(options.distil_tokens, GUARD_LOGPROBS, enough=GOOD_COPY)
            return
        self._not_priced = "--stream holds one layer at a time" if options.stream else pricing.obstacle_to_short()
        if self._not_priced is None:
            try:
                self._distillation = pricing.short(GUARD_LOGPROBS)
            except HoldbackError as error:
                self._not_priced = error.cause

    def _price(self) -> AnswerPrice:
        options = self._options
        distillation = self._distillation

        def cost(tokens: int | None) -> float | None:
            return None if tokens is None else tokens * options.price / 1e6

        command = None
        if self._student and not options.distil_tokens:
            command = options.with_flags(distil_tokens=_FULL_CURVE_TOKENS).command("plan")
        return AnswerPrice(
            per_million_tokens=options.price,
            cost_to_50=cost(distillation.tokens_to_50) if distillation else None,
            cost_to_75=cost(distillation.tokens_to_75) if distillation else None,
            not_measured=self._not_priced,
            command=command,
        )

    def result(self, choice: Choice, attacks: _Attacks) -> PlanResult:
        """On what has been measured so far, without the choices that would take more."""
        options, victim, resilience, bases = self._options, self._victim, self._resilience, self._scorer.bases
        epsilon, private = options.epsilon, choice.private_layers
        decision: Decision = "clear" if choice.clear else "too close"
        if self.selector.passes(VICTIM, epsilon):
            decision = "uninformative"
        full = _score(resilience, FULL, epsilon)
        result = PlanResult(
            command=options.command("plan"),
            model=victim.summary,
            versions=Versions.installed(),
            not_tried=(
                *attacks.not_tried,
                *_untried_bases(self._found, bases),
                *(self._distillation.not_tried if self._distillation else ()),
                *([f"{DISTIL}: {self._not_priced}"] if self._not_priced else ()),
            ),
            settings=options.settings(),
            private_layers=private,
            private_share=victim.summary.share_of(private) if private else None,
            decision=decision,
            clear_layers=None,
            victim_loss=_score(resilience, VICTIM, epsilon).mean,
            full_score=full.mean,
            full_stderr=full.stderr,
            threshold=(1 - epsilon) * full.mean,
            scores=tuple(_score(resilience, layers, epsilon) for layers in resilience.measured),
            choices=(choice,),
            base=next((each.base for each in attacks.free if each.base), bases[0].base.name if bases else None),
            attacks=tuple(judged(each, epsilon, full.mean) for each in attacks.free),
            rows_read=full.rows,
            tokens_read=int(resilience.tokens[: full.rows].sum()),
            data=self._corpus.summaries,
            streamed=victim.parts.streams,
            base_status=self._found.status,
            base_equality=self._equality,
            base_curve=tuple(judged(each, epsilon, full.mean) for each in attacks.curve),
            boundary_fit=judged(attacks.fit, epsilon, full.mean) if attacks.fit else None,
            bases=tuple(describe_base(victim, each, self._rows) for each in bases),
            distillation=self._distillation,
            price=self._price(),
            can_mark_answers=self._can_mark_answers,
        )
        recommendations = recommend(result)
        chosen = next(each for each in recommendations if each.need == options.need)
        return replace(result, deployments=outlooks(result), recommendation=chosen, recommendations=recommendations)

    def _private(self, choice: Choice) -> tuple[int, ...] | None:
        return self._equality.private_layers if self._equality else choice.private_layers


def _best_first(attempts: Sequence[Attempt], results: Mapping[Attempt, PlanAttack]) -> list[PlanAttack]:
    return sorted((results[each] for each in attempts if each in results), key=lambda each: -(each.recovery or 0))


def _fit(
    options: PlanOptions,
    scorer: AttackScorer,
    examples: Sequence[Example],
    layers: tuple[int, ...],
    hardened: bool,
    run: Run,
) -> Attempt | str:
    """The fitted surrogate, or why there is none."""
    if options.fit_tokens == 0:
        return "turned off with --fit-tokens 0"
    victim = scorer.victim
    related = [each for each in scorer.bases if each.alignment.outcome != "unrelated"]
    lender = scorer.nearest_base(list(borrowing(victim, related, layers)))
    base = next((each for each in related if each.base.name == lender), None)
    budget = (
        max(2, options.fit_tokens)
        if options.fit_tokens
        else (boundary_fit.TOKENS_AFTER_BORROWING if base and not hardened else boundary_fit.TOKENS)
    )
    if options.samples:
        examples = read_corpus(options.data, victim, seed=options.seed, rows=MAX_ROWS).examples
    scored = set(map(tuple, scorer.rows[: scorer.reserved_rows]))
    queries: list[Example] = []
    seen = set()
    for example in (each for each in reversed(examples) if tuple(each.ids) not in scored):
        if budget < 2:
            break
        queries.append(Example(example.ids[:budget], 0))
        seen.add(tuple(example.ids))
        budget -= len(example.ids)
    if not queries:
        return "the data has no rows besides those that are scored"
    cache = run.cache("plan").keyed(victim.summary, victim.config_json, layers, [each.ids for each in queries])
    try:
        fit = boundary_fit.fit_private_layers(victim, base, layers, queries, options.seed, cache, run.progress)
    except DivergedError:
        return "the fit diverged"
    except KeyError:
        return "a private layer uses the keys of one that was left out"
    return replace(fit, trained_rows=frozenset(seen))


def _untried_bases(found: BaseModels, bases: Sequence[AlignedBase]) -> list[str]:
    failed = [each for each in bases if each.alignment.outcome == "failed"]
    return [
        *(f"align: {reason}" for reason in (found.none_because, *found.unusable) if reason),
        *(f"align: with {each.base.name}, {each.alignment.summary}" for each in failed),
    ]


def _score(resilience: Resilience, variant: Variant, epsilon: float) -> Score:
    losses = resilience.losses(variant)
    tokens = resilience.tokens[: losses.shape[1]]
    estimate = ratio_over_seeds(losses, tokens)

    def on_these_rows(other: Variant) -> float:
        return ratio_over_seeds(resilience.losses(other)[:, : len(tokens)], tokens).mean

    return Score(
        layers=variant if isinstance(variant, tuple) else (),
        mean=estimate.mean,
        stderr=estimate.stderr,
        by_seed=tuple((losses.sum(1) / tokens.sum()).tolist()),
        rows=estimate.rows,
        victim_loss=on_these_rows(VICTIM),
        threshold=(1 - epsilon) * on_these_rows(FULL),
    )
