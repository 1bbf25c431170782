"""One run of `verify`, from settings to result."""

from collections.abc import Sequence

from holdback.attacks.interface import PublicWeights
from holdback.evaluation.setting_up import open_study
from holdback.evaluation.study import Study
from holdback.inputs import private_layers
from holdback.model.opening import Model
from holdback.results.verify import SearchTrial, VerifyResult
from holdback.run.run import Run
from holdback.settings.verify import EVERYTHING, VerifySettings


def run_verification(settings: VerifySettings, run: Run) -> VerifyResult:
    def choose_sets(victim: Model) -> list[PublicWeights]:
        every_layer = tuple(range(victim.architecture.depth))
        if settings.search:
            return [PublicWeights(victim.weights, every_layer[: last + 1]) for last in every_layer]
        if settings.private == EVERYTHING:
            return [PublicWeights(victim.weights, every_layer, has_shell=False)]
        return [PublicWeights(victim.weights, private_layers(settings.private, settings.plan, victim.summary))]

    default_copiers = ("finetune",) if settings.private == EVERYTHING else ()
    with open_study("verify", settings, run, choose_sets, default_copiers) as opened:
        search = _search(opened.study, opened.sets) if settings.search else []
        prefixes = [trial for trial in search if trial.role == "prefix"]
        trial = prefixes[-1] if prefixes else opened.study.trial(opened.sets[0])
        return VerifyResult(
            **opened.fields,
            verdict=trial.verdict,
            private_layers=trial.layers,
            copiers=trial.copiers,
            search=tuple(search),
        )


def _search(study: Study, prefixes: Sequence[PublicWeights]) -> list[SearchTrial]:
    """Protection need not grow with the prefix, so none is jumped."""
    trials = []
    for published in prefixes:
        trials.append(SearchTrial(**vars(study.trial(published, stop_at_leak=True)), role="prefix"))
        if trials[-1].verdict == "holds":
            break
    depth = len(prefixes)
    count = len(trials) if trials[-1].verdict == "holds" else max(1, depth // 3)
    last = tuple(range(depth - count, depth))
    spaced = tuple((2 * index + 1) * depth // (2 * count) for index in range(count))
    for role, layers in (("last layers", last), ("evenly spaced", spaced)):
        if all(layers != trial.layers for trial in trials):
            trial = study.trial(PublicWeights(study.victim.weights, layers), stop_at_leak=True)
            trials.append(SearchTrial(**vars(trial), role=role))  # type: ignore[arg-type]
    return trials
