"""One run of `verify`, from settings to result."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Literal

from holdback import policy
from holdback.attacks.attack import Attack
from holdback.evaluation.evaluation import Evaluation, Release
from holdback.evaluation.testbed import Testbed, open_testbed
from holdback.inputs import private_layers
from holdback.results.attacks import Trial
from holdback.results.plan import PlanResult
from holdback.results.storage import read_result
from holdback.results.verify import SearchTrial, VerifyResult
from holdback.run.run import Run
from holdback.settings.common import DataSettings
from holdback.settings.verify import EVERYTHING, VerifySettings

ERROR_RATE = 0.05
_EARLY_SHARES = (1 / 16, 1 / 4)
"""Of the budget, in a run that may stop at the first leak."""
_EARLY_ERROR_RATE = 0.005
"""What the early looks take from `ERROR_RATE` between them, so that the last is hardly blunter than a single one."""
_MIN_EARLY_BUDGET = 4000


def run_verification(settings: VerifySettings, run: Run) -> VerifyResult:
    settings, everything = _inherit(settings), settings.private == EVERYTHING
    with open_testbed("verify", settings, run, ("finetune",) * everything) as testbed:
        summary, search = testbed.victim.summary, list[SearchTrial]()
        if settings.search or everything:
            layers = tuple(range(summary.depth if everything else 1))
        else:
            layers = private_layers(settings.private, settings.plan, summary)
        release = Release(testbed, testbed.defence(layers, has_shell=not everything))
        testbed.commit(release.defence)
        trial: Trial
        if settings.search:
            # Any of the prefixes could seem to hold by chance.
            evaluation = Evaluation(testbed, testbed.texts.budget, ERROR_RATE / summary.depth)
            evaluation.announce([release] * (summary.depth + 2), testbed.attacks, at_most=True)
            with evaluation:
                search = _search(testbed, evaluation)
            trial = [each for each in search if each.role == "prefix"][-1]
            release = Release(testbed, testbed.defence(trial.layers))
        else:
            evaluation, trial = _attack(testbed, release, stop_at_leak=settings.stop_at_leak)
        ran, why = {attack.name for attack in trial.copiers}, "the verdict was known without it"
        unrun = [f"{attack.name}: {why}" for attack in testbed.attacks if attack.name not in ran]
        shared = testbed.result(evaluation.method, evaluation.frequency_divergence, unrun)
        result = VerifyResult(
            **vars(replace(shared, base_equality=release.equality, defence=trial.defence)),
            settings=settings,
            verdict=trial.verdict,
            private_layers=trial.layers,
            copiers=trial.copiers,
            search=tuple(search),
            defence_cost=trial.defence_cost,
        )
        assessment = policy.assess_verification(result)
        return replace(result, verdict=assessment.verdict, assessment=assessment)


def _inherit(settings: VerifySettings) -> VerifySettings:
    """The plan's base and data stand where the command names none. Consent to run code or pickles does not pass."""
    plan = read_result(Path(settings.plan).expanduser()) if settings.plan else None
    if not isinstance(plan, PlanResult):
        return settings
    names = [] if settings.base or settings.no_relative else ["base", "other_bases", "no_relative"]
    if not settings.data:
        names += [each.name for each in fields(DataSettings) if each.name not in ("seed", *settings.changed)]
    return replace(settings, **{name: getattr(plan.settings, name) for name in names})


def _attack(testbed: Testbed, release: Release, *, stop_at_leak: bool) -> tuple[Evaluation, Trial]:
    attacks, budget, error_rate = testbed.attacks, testbed.texts.budget, ERROR_RATE
    if stop_at_leak:
        attacks = list(_needed(testbed, release))
        # The rule on benchmarks has one error rate, which several looks would exceed.
        quick = [attack for attack in attacks if attack.quick and not testbed.settings.benchmarks]
        looks = [int(share * budget) for share in _EARLY_SHARES if quick and share * budget >= _MIN_EARLY_BUDGET]
        for early in looks:
            testbed.progress.note(f"Looking for a leak within {early:,} query tokens")
            with Evaluation(testbed, early, _EARLY_ERROR_RATE / len(looks), coarse=True) as evaluation:
                trial = evaluation.trial(release, quick, stop_at_leak=True)
            if trial.verdict == "leaks":
                return evaluation, trial
        error_rate -= _EARLY_ERROR_RATE * bool(looks)
    evaluation = Evaluation(testbed, budget, error_rate)
    evaluation.announce([release], attacks, at_most=stop_at_leak)
    with evaluation:
        return evaluation, evaluation.trial(release, attacks, stop_at_leak=stop_at_leak)


def _needed(testbed: Testbed, release: Release) -> Iterator[Attack]:
    """What is public already cannot leak, so behind a hardened prefix only the hidden states are left to attack."""
    assessment = release.assess(())
    asked = {requirement.name for requirement in assessment.requirements}
    hardened = "base-equality" in asked
    return (attack for attack in testbed.attacks if attack.needs_boundary or attack.name in asked or not hardened)


def _search(testbed: Testbed, evaluation: Evaluation) -> list[SearchTrial]:
    """Protection need not grow with the prefix, so none is jumped."""
    depth, trials = testbed.victim.architecture.depth, list[SearchTrial]()

    def withstood(layers: Sequence[int], role: Literal["prefix", "last layers", "evenly spaced"]) -> bool:
        trial = evaluation.trial(Release(testbed, testbed.defence(tuple(layers))), testbed.attacks, stop_at_leak=True)
        trials.append(SearchTrial(**vars(trial), role=role))
        # With some of the attacks left out nothing holds, but a longer prefix would show no more.
        return trial.verdict == "holds" or {attack.verdict for attack in trial.copiers} == {"holds"}

    count = next((size for size in range(1, depth + 1) if withstood(range(size), "prefix")), max(1, depth // 3))
    last = tuple(range(depth - count, depth))
    spaced = tuple((2 * index + 1) * depth // (2 * count) for index in range(count))
    if all(last != trial.layers for trial in trials):
        withstood(last, "last layers")
    if all(spaced != trial.layers for trial in trials):
        withstood(spaced, "evenly spaced")
    return trials
