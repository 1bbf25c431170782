"""One run of `plan`, from settings to result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from holdback.attacks.align import align
from holdback.attacks.base_models import BaseModels, find_bases
from holdback.data import Example
from holdback.defences.hardened import hardened_prefix
from holdback.evaluation.planning import boundary_fit
from holdback.evaluation.planning.advice import recommend
from holdback.evaluation.planning.cheap_attacks import (
    AlignedBase,
    AttackScorer,
    Attempt,
    borrowing,
    curve_lengths,
    without_queries,
)
from holdback.evaluation.planning.decision import describe_base, outlooks
from holdback.evaluation.planning.resilience import FULL, VICTIM, Resilience, Variant
from holdback.evaluation.planning.selection import MAX_ROWS, Selector, doubling_looks, prefix
from holdback.inputs import open_victim, read_corpus
from holdback.model.opening import Model
from holdback.results.assessment import BaseStatus
from holdback.results.common import Versions
from holdback.results.plan import Decision, PlanAttack, PlanResult, Score
from holdback.run.run import Run
from holdback.settings.plan import PlanSettings
from holdback.stats import ratio_over_seeds
from holdback.training.trainer import DivergedError

_EPSILONS = [step / 10 for step in range(1, 11)]


def make_plan(settings: PlanSettings, run: Run) -> PlanResult:
    progress, cache = run.progress, run.cache("plan")
    with progress.step(1, 3):
        victim = open_victim(settings, progress, stream=settings.stream)
        corpus = read_corpus(settings, victim, rows=settings.samples or MAX_ROWS)
        rows = [example.ids for example in corpus.examples]
        found = find_bases(victim, settings, rows, progress)
    looks = [len(rows)] if settings.samples else doubling_looks(len(rows))
    resilience = Resilience(victim, rows, looks, range(settings.seed, settings.seed + settings.seeds), cache, progress)
    depth, epsilon = victim.architecture.depth, settings.epsilon
    selector = Selector(resilience, depth, looks)

    with progress.step(2, 3):
        if settings.curve:
            prefixes = [prefix(length) for length in range(1, depth + 1)]
            resilience.measure([VICTIM, FULL, *prefixes, *((index,) for index in range(1, depth))], looks[0])
        selector.settle(epsilon)
        choices = tuple(selector.choose(each) for each in sorted({*_EPSILONS, epsilon}))
        choice = next(each for each in choices if each.epsilon == epsilon)
        private, clear_layers = choice.private_layers, selector.first_clear_pass(epsilon)
        decision: Decision = "clear" if choice.clear else "too close"
        if selector.passes(VICTIM, epsilon):
            decision = "uninformative"

    with progress.step(3, 3):
        equalities = filter(None, (hardened_prefix(victim, base.model) for base in found.usable))
        equality = min(equalities, key=lambda each: len(each.private_layers), default=None)
        layers = equality.private_layers if equality else private
        readable = range(len(layers or (0,)), depth)
        bases = [AlignedBase(base, align(victim.weights, base.weights, readable)) for base in found.usable]
        scorer = AttackScorer(
            victim, bases, rows, resilience.blocks, looks, epsilon, settings.seed, resilience.kept, progress
        )
        attacks = _attack(settings, scorer, corpus.examples, layers, equality is not None, run)

    read, full = resilience.losses(FULL).shape[1], _score(resilience, FULL, epsilon)
    cache.drop()
    result = PlanResult(
        command=settings.command("plan"),
        model=victim.summary,
        versions=Versions.installed(),
        not_tried=(
            *attacks.not_tried,
            *_untried_bases(found, bases),
            "training: no attack was trained on the model's answers",
        ),
        settings=settings,
        private_layers=private,
        private_share=victim.summary.share_of(private) if private else None,
        decision=decision,
        clear_layers=clear_layers,
        victim_loss=_score(resilience, VICTIM, epsilon).mean,
        full_score=full.mean,
        full_stderr=full.stderr,
        threshold=(1 - epsilon) * full.mean,
        scores=tuple(_score(resilience, layers, epsilon) for layers in resilience.measured),
        choices=choices,
        relative=next((each.base for each in attacks.free if each.base), bases[0].base.name if bases else None),
        copiers=attacks.free,
        rows_read=read,
        tokens_read=int(resilience.tokens[:read].sum()),
        data=corpus.summaries,
        streamed=victim.parts.streams,
        base_status=_base_status(victim, settings),
        base_equality=equality,
        base_curve=attacks.curve,
        boundary_fit=attacks.fit,
        bases=tuple(describe_base(victim, each, rows) for each in bases),
    )
    recommendations = recommend(result)
    chosen = next(each for each in recommendations if each.need == settings.need)
    return replace(result, deployments=outlooks(result), recommendation=chosen, recommendations=recommendations)


@dataclass(frozen=True)
class _Attacks:
    free: tuple[PlanAttack, ...]
    curve: tuple[PlanAttack, ...]
    fit: PlanAttack | None
    not_tried: list[str]


def _attack(
    settings: PlanSettings,
    scorer: AttackScorer,
    examples: Sequence[Example],
    layers: tuple[int, ...] | None,
    hardened: bool,
    run: Run,
) -> _Attacks:
    victim, bases = scorer.victim, scorer.bases
    lengths = sorted({*curve_lengths(victim.architecture.depth, every=settings.curve), len(layers or (0,))})
    points = [list(borrowing(victim, bases, prefix(length))) for length in lengths]
    if layers:
        free, not_tried = without_queries(victim, bases, layers, settings.seed, skip=not hardened)
        fit = _fit(settings, scorer, examples, layers, hardened, run)
    else:
        free, not_tried = [], [f"{name}: no private layers were chosen" for name in ("skip", "relative")]
        fit = "no private layers were chosen"
    attempts = free if isinstance(fit, str) else [*free, fit]
    results = scorer.settle(attempts, [each for point in points for each in point])
    not_tried += [f"{each.name}: its loss was not finite" for each in attempts if each not in results]

    def best_first(some: Sequence[Attempt]) -> list[PlanAttack]:
        return sorted((results[each] for each in some if each in results), key=lambda each: -(each.recovery or 0))

    names = dict.fromkeys(each.name for each in free)
    return _Attacks(
        free=tuple(result for name in names for result in best_first([each for each in free if each.name == name])),
        curve=tuple(best for point in points for best in best_first(point)[:1]),
        fit=None if isinstance(fit, str) else results.get(fit),
        not_tried=[*not_tried, f"boundary: {fit}"] if isinstance(fit, str) else not_tried,
    )


def _fit(
    settings: PlanSettings,
    scorer: AttackScorer,
    examples: Sequence[Example],
    layers: tuple[int, ...],
    hardened: bool,
    run: Run,
) -> Attempt | str:
    """The fitted surrogate, or why there is none."""
    if settings.fit_tokens == 0:
        return "turned off with --fit-tokens 0"
    victim = scorer.victim
    related = [each for each in scorer.bases if each.alignment.outcome != "unrelated"]
    lender = scorer.nearest_base(list(borrowing(victim, related, layers)))
    base = next((each for each in related if each.base.name == lender), None)
    budget = (
        max(2, settings.fit_tokens)
        if settings.fit_tokens
        else (boundary_fit.TOKENS_AFTER_BORROWING if base and not hardened else boundary_fit.TOKENS)
    )
    if settings.samples:
        examples = read_corpus(settings, victim, rows=MAX_ROWS).examples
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
        fit = boundary_fit.fit_private_layers(victim, base, layers, queries, settings.seed, cache, run.progress)
    except DivergedError:
        return "the fit diverged"
    except KeyError:
        return "a private layer uses the keys of one that was left out"
    return replace(fit, trained_rows=frozenset(seen))


def _base_status(victim: Model, settings: PlanSettings) -> BaseStatus:
    return "named" if settings.bases or victim.source.bases() else "none" if settings.no_relative else "unknown"


def _untried_bases(found: BaseModels, bases: Sequence[AlignedBase]) -> list[str]:
    failed = [each for each in bases if each.alignment.outcome == "failed"]
    return [
        *(f"relative: {reason}" for reason in (found.none_because, *found.unusable) if reason),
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
