"""EX-Priv's Theorem 1: that a wrong early layer makes every token's output the same."""

from holdback.papers.collapse_real import measure
from holdback.papers.collapse_simulation import simulate
from holdback.papers.outcome import Outcome
from holdback.run.run import Run
from holdback.settings.reproduce import ReproductionSettings

_NOT_TRIED = ("training: the replaced layer is random, and not one that a copier has fitted",)


def reproduce(settings: ReproductionSettings, run: Run) -> Outcome:
    progress = run.progress
    # A mistyped model or file should not cost the simulation.
    trained = measure(settings, progress)
    progress.note("Simulating the theorem's network")
    return simulate(settings.seed) + trained + Outcome(not_tried=_NOT_TRIED)
