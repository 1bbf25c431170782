"""The experiments by name. Each is a module with `reproduce(settings, run) -> Outcome`."""

import importlib
from dataclasses import dataclass, fields

from holdback.errors import InputError
from holdback.papers.outcome import Outcome
from holdback.results.common import Versions
from holdback.results.reproduction import ReproductionResult
from holdback.run.run import Run
from holdback.settings.flags import flag
from holdback.settings.reproduce import ReproductionSettings


@dataclass(frozen=True, kw_only=True)
class Experiment:
    module: str
    paper: str
    scope: str
    options: tuple[str, ...] = ()
    """The settings that it reads, besides the seed."""


EX_PRIV_PAPER = "Enhancing the Resilience of LLMs Against Grey-box Extractions"
EXPERIMENTS = {
    "geometry": Experiment(
        module="geometry",
        paper="The Geometry of Last-Layer Model Stealing",
        scope="These are the paper's toy models, drawn again. To measure a real one, audit it.",
    ),
    "collapse": Experiment(
        module="collapse",
        paper=EX_PRIV_PAPER,
        scope="Theorem 1 is about the limit of infinite depth. A simulation shows the trend at finite depth.",
        options=("model", "data", "device"),
    ),
    "ex-priv": Experiment(
        module="ex_priv",
        paper=EX_PRIV_PAPER,
        scope="The paper ran 7B models only. A claim that fails on a small model or budget may still hold for those.",
        options=("scale", "model", "data", "benchmark_data", "budget", "device", "dry_run"),
    ),
}


def find_experiment(settings: ReproductionSettings) -> Experiment:
    if settings.name not in EXPERIMENTS:
        raise InputError(f"There is no experiment {settings.name!r}", f"Give one of: {', '.join(EXPERIMENTS)}.")
    experiment = EXPERIMENTS[settings.name]
    for field in fields(settings):
        if field.name not in ("name", "seed", *experiment.options) and getattr(settings, field.name) != field.default:
            raise InputError(f"{settings.name} does not use {flag(field.name)}", "Leave it out.")
    return experiment


def run_experiment(experiment: Experiment, settings: ReproductionSettings, run: Run) -> ReproductionResult:
    outcome: Outcome = importlib.import_module(f"{__package__}.{experiment.module}").reproduce(settings, run)
    return ReproductionResult(
        command=settings.command("reproduce"),
        versions=Versions.installed(),
        settings=settings,
        paper=experiment.paper,
        scope=experiment.scope,
        **vars(outcome),
    )
