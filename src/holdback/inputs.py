"""From a command's settings to the victim and its data."""

from dataclasses import fields
from pathlib import Path

from holdback.data import Corpus, ReadOptions, check_sources, load_corpus
from holdback.errors import InputError
from holdback.model.opening import Model, open_model
from holdback.model.options import LoadOptions
from holdback.results.common import ModelSummary
from holdback.results.layers import parse_layers
from holdback.results.plan import PlanResult
from holdback.results.storage import read_result
from holdback.run.progress import Progress
from holdback.settings.common import DataSettings, VictimSettings
from holdback.settings.flags import Flags


def open_victim(settings: VictimSettings, progress: Progress, *, stream: bool = False) -> Model:
    # A mistyped data file should not cost a model's download.
    check_sources(settings.data, read_options(settings))
    progress.note(f"Opening {settings.model}")
    return open_model(settings.model, LoadOptions.of(settings, stream=stream))


def read_corpus(settings: DataSettings, victim: Model, *, rows: int, token_limit: int | None = None) -> Corpus:
    corpus = load_corpus(
        settings.data,
        victim.tokenizer,
        rows=rows,
        max_tokens=victim.row_limit(settings.max_tokens),
        seed=settings.seed,
        options=read_options(settings),
        token_limit=token_limit,
    )
    victim.check_rows(example.ids for example in corpus.examples)
    return corpus


def private_layers(private: str | None, plan: str | None, model: ModelSummary) -> tuple[int, ...]:
    """The layers that `--private` names, or that the plan in `--plan` chose for these very weights."""
    if private is not None and plan is None:
        return parse_layers(private, model.depth)
    if plan is None or private is not None:
        raise InputError("The private layers must be named once", "Give either --private LAYERS or --plan DIR.")
    result = read_result(Path(plan).expanduser())
    if not isinstance(result, PlanResult):
        raise InputError(f"{plan} holds a {result.kind} result", "Give --plan the folder of a `holdback plan` run.")
    if result.model.fingerprint != model.fingerprint:
        raise InputError(
            f"The plan in {plan} was made for other weights ({result.model.name})",
            "Plan this model, or name the layers with --private.",
        )
    if result.deployed_layers is None or (result.decision == "uninformative" and not result.hardened_layers):
        raise InputError(f"The plan in {plan} could not choose any layers", "Name them with --private.")
    return result.deployed_layers


def read_options(settings: Flags) -> ReadOptions:
    """Each option is the flag of the same name."""
    return ReadOptions(**{field.name: getattr(settings, field.name) for field in fields(ReadOptions)})
