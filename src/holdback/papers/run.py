"""The experiments by name. Each is a module with `reproduce(settings, run) -> ExperimentOutcome`."""

import importlib
from dataclasses import dataclass, fields

from holdback.core.errors import InputError
from holdback.core.options import flag
from holdback.core.results import Versions
from holdback.core.run import Run
from holdback.papers.options import ReproductionOptions
from holdback.papers.result import ExperimentOutcome, ReproductionResult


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


def find_experiment(options: ReproductionOptions) -> Experiment:
    if options.name not in EXPERIMENTS:
        raise InputError(f"There is no experiment {options.name!r}", f"Give one of: {', '.join(EXPERIMENTS)}.")
    experiment = EXPERIMENTS[options.name]
    for field in fields(options):
        if field.name not in ("name", "seed", *experiment.options) and getattr(options, field.name) != field.default:
            raise InputError(f"{options.name} does not use {flag(field.name)}", "Leave it out.")
    return experiment


def run_experiment(experiment: Experiment, options: ReproductionOptions, run: Run) -> ReproductionResult:
    outcome: ExperimentOutcome = importlib.import_module(f"{__package__}.{experiment.module}").reproduce(options, run)
    return ReproductionResult(
        command=options.command("reproduce"),
        versions=Versions.installed(),
        settings=options.settings(),
        paper=experiment.paper,
        scope=experiment.scope,
        **vars(outcome),
    )
