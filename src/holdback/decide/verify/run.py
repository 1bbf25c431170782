"""One run of `verify`, from its options to its result."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from holdback.attacks.attack import Attack
from holdback.core.option_groups import BaseOptions
from holdback.core.run import Run
from holdback.data.options import DataOptions
from holdback.decide import policy
from holdback.decide.attack_results import Trial
from holdback.decide.engine.evaluation import Evaluation, Release
from holdback.decide.engine.testbed import Testbed, open_testbed
from holdback.decide.plan.result import private_layers, read_plan
from holdback.decide.verify.options import EVERYTHING, VerifyOptions
from holdback.decide.verify.result import SearchTrial, VerifyResult

ERROR_RATE = 0.05
_EARLY_SHARES = (1 / 16, 1 / 4)
"""Of the budget, in a run that may stop at the first leak."""
_EARLY_ERROR_RATE = 0.005
"""What the early looks take from `ERROR_RATE` between them, so that the last is hardly blunter than a single one."""
_MIN_EARLY_BUDGET = 4000


def run_verification(options: VerifyOptions, run: Run) -> VerifyResult:
    options, everything = _inherit(options), options.private == EVERYTHING
    with open_testbed("verify", options, run, ("finetune",) * everything) as testbed:
        summary, search = testbed.victim.summary, list[SearchTrial]()
        if options.search or everything:
            layers = tuple(range(summary.depth if everything else 1))
        else:
            layers = private_layers(options.private, options.plan, summary)
        release = Release(testbed, testbed.defence(layers, has_shell=not everything))
        testbed.commit(release.defence)
        trial: Trial
        if options.search:
            # Any of the prefixes could seem to hold by chance.
            evaluation = Evaluation(testbed, testbed.texts.budget, ERROR_RATE / summary.depth)
            evaluation.announce([release] * (summary.depth + 2), testbed.attacks, at_most=True)
            with evaluation:
                search = _search(testbed, evaluation)
            trial = [each for each in search if each.role == "prefix"][-1]
            release = Release(testbed, testbed.defence(trial.layers))
        else:
            evaluation, trial = _attack(testbed, release, stop_at_leak=options.stop_at_leak)
        ran, why = {attack.name for attack in trial.attacks}, "the verdict was known without it"
        unrun = [f"{attack.name}: {why}" for attack in testbed.attacks if attack.name not in ran]
        shared = testbed.result(evaluation.method, evaluation.frequency_divergence, unrun)
        result = VerifyResult(
            **vars(replace(shared, base_equality=release.equality, defence=trial.defence)),
            verdict=trial.verdict,
            private_layers=trial.layers,
            attacks=trial.attacks,
            search=tuple(search),
            defence_cost=trial.defence_cost,
        )
        assessment = policy.assess_verification(result)
        return replace(result, verdict=assessment.verdict, assessment=assessment)


def _inherit(options: VerifyOptions) -> VerifyOptions:
    """The plan's base and data stand where the command names none. Consent to run code or pickles does not pass."""
    if options.plan is None:
        return options
    planned = vars(read_plan(options.plan).settings)
    names: list[str] = []
    if not options.base.names and not options.base.none:
        names += BaseOptions.offered()
    if not options.data.sources:
        names += [name for name in DataOptions.offered() if name not in options.changed()]
    return options.with_flags(**{name: planned[name] for name in names if name in planned})


def _attack(testbed: Testbed, release: Release, *, stop_at_leak: bool) -> tuple[Evaluation, Trial]:
    attacks, budget, error_rate = testbed.attacks, testbed.texts.budget, ERROR_RATE
    if stop_at_leak:
        attacks = list(_needed(testbed, release))
        # The rule on benchmarks has one error rate, which several looks would exceed.
        quick = [attack for attack in attacks if attack.quick and not testbed.options.benchmarks.tasks]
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
        return trial.verdict == "holds" or {attack.verdict for attack in trial.attacks} == {"holds"}

    count = next((size for size in range(1, depth + 1) if withstood(range(size), "prefix")), max(1, depth // 3))
    last = tuple(range(depth - count, depth))
    spaced = tuple((2 * index + 1) * depth // (2 * count) for index in range(count))
    if all(last != trial.layers for trial in trials):
        withstood(last, "last layers")
    if all(spaced != trial.layers for trial in trials):
        withstood(spaced, "evenly spaced")
    return trials
