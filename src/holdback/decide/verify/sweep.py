"""One run of `sweep`: many sets of private layers, and whether the resilience score ranks them rightly."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from holdback.core.cache import digest
from holdback.core.run import Run
from holdback.core.stats import Estimate, correlations, ratio_over_seeds
from holdback.core.words import parse_layers
from holdback.decide.attack_results import AttackResult
from holdback.decide.engine.evaluation import Evaluation
from holdback.decide.engine.release import Release
from holdback.decide.engine.testbed import Testbed, open_testbed
from holdback.decide.verify.options import SweepOptions
from holdback.decide.verify.result import Correlation, SweepResult, SweepTrial
from holdback.defences.defence import NoisyBoundary
from holdback.model.check import not_finite
from holdback.model.scoring import score_models
from holdback.model.stitching import StitchedModel
from holdback.model.weights import RandomInit

_SCORE_SEEDS = 3

Layers = tuple[int, ...]


def run_sweep(options: SweepOptions, run: Run) -> SweepResult:
    with open_testbed("sweep", options, run, ("finetune",)) as testbed:
        depth = testbed.victim.architecture.depth
        sets = list(dict.fromkeys(parse_layers(text, depth) for text in options.private))
        testbed.commit(testbed.defence(sets[0] if sets else (0,)))
        if options.baselines:
            schemes = _schemes(testbed, sets)
        else:
            ends = range(0, depth, options.every)
            sets = sets or [tuple(range(0 if options.prefixes else last, last + 1)) for last in ends]
            schemes = [(None, Release(testbed, testbed.defence(layers))) for layers in sets]
        releases = [release for _, release in schemes]
        evaluation, trials = Evaluation(testbed, testbed.texts.budget), []
        evaluation.announce(releases, testbed.attacks, at_most=True)
        scores = _resilience(testbed, [release.public.private for release in releases])
        with evaluation:
            for number, ((scheme, release), score) in enumerate(zip(schemes, scores, strict=True), 1):
                with run.progress.step(number, len(schemes)):
                    trial = evaluation.trial(release, testbed.attacks)
                trials.append(SweepTrial(**vars(trial), score=score.mean, score_stderr=score.stderr, scheme=scheme))
        shared = testbed.result(evaluation.method, evaluation.frequency_divergence)
        # Noise changes what is recovered and not the score.
        alike = [trial for trial in trials if trial.defence == trials[0].defence]
        return SweepResult(**vars(shared), sets=tuple(trials), correlations=tuple(correlate(alike)))


def _schemes(testbed: Testbed, given: Sequence[Layers]) -> list[tuple[str | None, Release]]:
    """EX-Priv's choice beside the baselines of its follow-up paper."""
    depth = testbed.victim.architecture.depth
    all_but_a_fifth = tuple(range(min(depth - 1, math.ceil(depth / 5 - 0.5) or 1), depth))
    plain = [("given", layers) for layers in given] or [("EX-Priv", _ex_priv_prefix(testbed))]
    plain += [("DarkneTZ", (depth - 1,)), ("SAP", all_but_a_fifth)]
    noisy = Release(testbed, testbed.defence(all_but_a_fifth, NoisyBoundary))
    return [*((name, Release(testbed, testbed.defence(layers))) for name, layers in plain), ("SAP with noise", noisy)]


def _ex_priv_prefix(testbed: Testbed) -> Layers:
    """The smallest whose score is within ε of that of all layers. `plan` applies the same rule with an error rate."""
    every_layer = tuple(range(testbed.victim.architecture.depth))
    threshold = (1 - testbed.options.epsilon) * _resilience(testbed, [every_layer])[0].mean
    prefixes = (every_layer[: last + 1] for last in every_layer)
    return next(prefix for prefix in prefixes if _resilience(testbed, [prefix])[0].mean >= threshold)


def _resilience(testbed: Testbed, sets: Sequence[Layers]) -> list[Estimate]:
    victim, rows = testbed.victim, testbed.texts.scoring
    whole = StitchedModel.whole(victim.weights)
    draws = [RandomInit(victim.architecture, testbed.options.seed + number) for number in range(_SCORE_SEEDS)]

    def score() -> list[Estimate]:
        models = [whole.replacing(layers, fresh) for fresh in draws for layers in sets]
        losses = np.zeros((len(sets), len(draws), len(rows)))
        if own := list(testbed.world.share_of(range(len(rows)))):
            with testbed.progress.bar("Scoring with random layers", len(models) * len(own)) as advance:
                scores = score_models(models, [rows[row] for row in own], victim.parts, advance=advance)
            losses[..., own] = [[scores[whole.replacing(layers, fresh)].loss for fresh in draws] for layers in sets]
        if not np.isfinite(losses := testbed.world.sum_arrays(losses)).all():
            raise not_finite("the model with random layers", victim.architecture.dtype)
        return [ratio_over_seeds(each, testbed.scorer.tokens) for each in losses]

    return testbed.cache.once(f"resilience/{digest(sets)}", list[Estimate], score)


def correlate(trials: Sequence[SweepTrial]) -> Iterator[Correlation]:
    pairs: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for trial in trials:
        for attack in trial.attacks:
            for measure, value in _measures(attack).items():
                if value is not None:
                    pairs.setdefault((attack.name, measure), []).append((trial.score, value))
    for (name, measure), points in pairs.items():
        spearman, pearson = correlations(points) or (None, None)
        yield Correlation(attack=name, measure=measure, sets=len(points), spearman=spearman, pearson=pearson)


def _measures(attack: AttackResult) -> dict[str, float | None]:
    if attack.benchmarks is None:
        return {"recovery": attack.recovery}
    groups = {group.name: group.arr for group in attack.benchmarks.groups}
    return {"recovery": attack.recovery, "ARR": attack.benchmarks.arr, **groups}
