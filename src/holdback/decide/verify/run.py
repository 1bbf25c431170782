"""One run of `verify`, from its options to its result."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from holdback.attacks.attack import Attack
from holdback.core.run import Run
from holdback.decide import policy
from holdback.decide.attack_results import Trial
from holdback.decide.engine.evaluation import Evaluation
from holdback.decide.engine.release import Release
from holdback.decide.engine.testbed import Testbed, open_testbed
from holdback.decide.plan.result import inherited_flags, private_layers, read_plan
from holdback.decide.verify.options import EVERYTHING, VerifyOptions
from holdback.decide.verify.result import SearchTrial, VerifyResult

ERROR_RATE = 0.05
_EARLY_SHARES = (1 / 16, 1 / 4)
"""Of the budget, in a run that may stop at the first leak."""
_EARLY_ERROR_RATE = 0.005
"""What the early looks take from `ERROR_RATE` between them, so that the last is hardly blunter than a single one."""
_MIN_EARLY_BUDGET = 4000


def run_verification(options: VerifyOptions, run: Run) -> VerifyResult:
    if options.plan is not None:
        options = options.with_flags(**inherited_flags(read_plan(options.plan), options))
    is_control = options.private == EVERYTHING
    with open_testbed("verify", options, run, ("finetune",) if is_control else ()) as testbed:
        summary = testbed.victim.summary
        if is_control:
            layers = tuple(range(summary.depth))
        elif options.search:
            layers = (0,)
        else:
            layers = private_layers(options.private, options.plan, summary)
        release = Release(testbed, testbed.defence(layers, has_shell=not is_control))
        testbed.commit(release.defence)

        trial: Trial
        search: list[SearchTrial] = []
        if options.search:
            # Any of the prefixes could seem to hold by chance.
            evaluation = Evaluation(testbed, testbed.texts.budget, ERROR_RATE / summary.depth)
            evaluation.announce([release] * (summary.depth + 2), testbed.attacks, at_most=True)
            with evaluation:
                search = _search(testbed, evaluation)
            trial = [each for each in search if each.role == "prefix"][-1]
            release = Release(testbed, testbed.defence(trial.layers))
        elif options.stop_at_leak:
            evaluation, trial = _attack_until_leak(testbed, release)
        else:
            evaluation = Evaluation(testbed, testbed.texts.budget, ERROR_RATE)
            evaluation.announce([release], testbed.attacks, at_most=False)
            with evaluation:
                trial = evaluation.trial(release, testbed.attacks)

        ran = {attack.name for attack in trial.attacks}
        unrun = [f"{each.name}: the verdict was known without it" for each in testbed.attacks if each.name not in ran]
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


def _attack_until_leak(testbed: Testbed, release: Release) -> tuple[Evaluation, Trial]:
    """The quick attacks on small budgets first, and then all on the whole budget."""
    attacks = _needed_attacks(testbed, release)
    quick = [attack for attack in attacks if attack.quick]
    budget = testbed.texts.budget
    early_budgets = []
    # The rule on benchmarks has one error rate, which several looks would exceed.
    if quick and not testbed.options.benchmarks.tasks:
        early_budgets = [int(share * budget) for share in _EARLY_SHARES if share * budget >= _MIN_EARLY_BUDGET]

    for early in early_budgets:
        testbed.progress.note(f"Looking for a leak within {early:,} query tokens")
        with Evaluation(testbed, early, _EARLY_ERROR_RATE / len(early_budgets), coarse=True) as evaluation:
            trial = evaluation.trial(release, quick, stop_at_leak=True)
        if trial.verdict == "leaks":
            return evaluation, trial

    error_rate = ERROR_RATE - _EARLY_ERROR_RATE if early_budgets else ERROR_RATE
    evaluation = Evaluation(testbed, budget, error_rate)
    evaluation.announce([release], attacks, at_most=True)
    with evaluation:
        return evaluation, evaluation.trial(release, attacks, stop_at_leak=True)


def _needed_attacks(testbed: Testbed, release: Release) -> list[Attack]:
    """What is public already cannot leak, so behind a hardened prefix only the hidden states are left to attack."""
    required = {requirement.name for requirement in release.assess(()).requirements}
    if "base-equality" not in required:
        return testbed.attacks
    return [attack for attack in testbed.attacks if attack.needs_boundary or attack.name in required]


def _search(testbed: Testbed, evaluation: Evaluation) -> list[SearchTrial]:
    """Each prefix up to the first that holds, then as many layers from elsewhere for comparison."""
    depth = testbed.victim.architecture.depth
    trials: list[SearchTrial] = []

    def withstood(layers: Sequence[int], role: Literal["prefix", "last layers", "evenly spaced"]) -> bool:
        trial = evaluation.trial(Release(testbed, testbed.defence(tuple(layers))), testbed.attacks, stop_at_leak=True)
        trials.append(SearchTrial(**vars(trial), role=role))
        # With some of the attacks left out nothing holds, but a longer prefix would show no more.
        return trial.verdict == "holds" or {attack.verdict for attack in trial.attacks} == {"holds"}

    # Protection need not grow with the prefix, so none is skipped.
    count = max(1, depth // 3)
    for size in range(1, depth + 1):
        if withstood(range(size), "prefix"):
            count = size
            break
    last = tuple(range(depth - count, depth))
    spaced = tuple((2 * index + 1) * depth // (2 * count) for index in range(count))
    if all(last != trial.layers for trial in trials):
        withstood(last, "last layers")
    if all(spaced != trial.layers for trial in trials):
        withstood(spaced, "evenly spaced")
    return trials
