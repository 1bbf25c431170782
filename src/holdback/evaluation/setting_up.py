"""From the settings of `verify` or `sweep` to a study that is ready to run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from holdback.attacks.from_answers import fresh_baseline
from holdback.attacks.interface import Approach, Given, PublicWeights
from holdback.attacks.relatives import Relative, find_relative
from holdback.evaluation.appraisal import Appraiser
from holdback.evaluation.course import Course
from holdback.evaluation.finishing import Finisher
from holdback.evaluation.forecast import forecast
from holdback.evaluation.lineup import Lineup, line_up
from holdback.evaluation.oracle import Oracle
from holdback.evaluation.presets import Preset, resolve
from holdback.evaluation.queries import Texts, make_queries, read_texts
from holdback.evaluation.replicas import Workshop
from holdback.evaluation.study import Study
from holdback.inputs import open_victim
from holdback.model.opening import Model
from holdback.model.options import choose_device, has_native_bfloat16
from holdback.results.common import Versions
from holdback.results.copying import Method
from holdback.run.cache import Cache
from holdback.run.process_group import ProcessGroup
from holdback.run.progress import Progress
from holdback.run.run import Run
from holdback.settings.flags import flag
from holdback.settings.verify import AttackSettings
from holdback.training.fidelity import FidelityScorer
from holdback.training.objectives import NextToken
from holdback.training.trainee import Hardware

_HARMLESS_ROUNDING = 0.005
"""In nats per token. bfloat16 moves some models by far more, which would weaken every copier."""


@dataclass(frozen=True)
class Opened:
    study: Study
    texts: Texts
    sets: Sequence[PublicWeights]
    fields: dict[str, Any]
    """What a `CopyResult` holds."""


@contextmanager
def open_study(
    command: str,
    settings: AttackSettings,
    run: Run,
    choose_sets: Callable[[Model], Sequence[PublicWeights]],
    default_copiers: tuple[str, ...] = (),
) -> Iterator[Opened]:
    """Bad input is refused before the folder is tied to these settings."""
    with run.distributed(choose_device(settings.device)) as world:
        if settings.save_replicas:
            run.folder("Saving replicas")
        store, progress = run.cache("copiers"), run.progress
        store.refuse_changes(identity_of(command, settings))
        preset = resolve(settings)
        preset = replace(preset, copiers=settings.copiers or default_copiers or preset.copiers)
        victim = open_victim(settings, progress)
        opened = _prepare(command, settings, preset, victim, choose_sets(victim), store, world, progress)
        yield opened
        opened.study.workshop.oracle.forget()
        (store / "checkpoints").drop()


def _prepare(
    command: str,
    settings: AttackSettings,
    preset: Preset,
    victim: Model,
    sets: Sequence[PublicWeights],
    store: Cache,
    world: ProcessGroup,
    progress: Progress,
) -> Opened:
    texts = read_texts(victim, settings, preset)
    relative = find_relative(victim, settings, texts.scoring, progress)
    lineup = line_up(settings, preset.copiers, relative)
    finisher = Finisher(victim, settings, store, world, progress)
    examiner = FidelityScorer(victim, texts.scoring)
    store.commit_to(
        {
            **identity_of(command, settings),
            "the model's weights": victim.summary.fingerprint,
            "the model's config": victim.source.read_json("config.json"),
            "the data's content": texts.corpus.digest,
            "the relative's weights": relative.model.summary.fingerprint if isinstance(relative, Relative) else None,
        }
    )
    precision = store.once("precision", str, lambda: _precision(preset, victim, examiner))
    recompute = settings.recompute or world.size > 1
    hardware = Hardware(world, precision == "bfloat16", recompute, settings.micro_batch_tokens)
    method = _planned_method(preset, texts, precision, world)
    approaches = _approaches(victim, lineup, sets)
    progress.note(forecast(victim.architecture, approaches, method, hardware, at_most=len(sets) > 1))

    queries = make_queries(victim, settings, texts, store, world, progress)
    method = replace(method, query_tokens=queries.tokens, sampled_tokens=queries.sampled_tokens)
    course, seeds = Course(queries.rows, method), range(settings.seed, settings.seed + method.seeds)
    oracle = Oracle(victim, examiner.head, queries, settings.outputs, hardware, store)
    workshop = Workshop(method, seeds, course, hardware, oracle, examiner, finisher, store, progress)
    # Counting tokens needs no query, so a starved budget must not make this yardstick easy to beat.
    unscored = {*queries.rows, *(example.ids for example in texts.for_queries)}
    victim_loss, frequency = store.once(
        "yardsticks", tuple[float, float], lambda: (examiner.victim_loss(), examiner.frequency_divergence(unscored))
    )
    appraiser = Appraiser(course, examiner.tokens, frequency, settings.epsilon)
    fields = {
        "command": settings.command(command),
        "versions": Versions.installed(),
        "not_tried": (*lineup.not_tried, *finisher.not_tried, *_limits(settings, method)),
        "model": victim.summary,
        "settings": settings,
        "method": method,
        "relative": relative.name if isinstance(relative, Relative) else None,
        "victim_loss": victim_loss,
        "frequency_divergence": frequency,
        "data": texts.corpus.summaries,
    }
    return Opened(Study(victim, relative, settings, lineup.copiers, workshop, appraiser), texts, sets, fields)


def _precision(preset: Preset, victim: Model, examiner: FidelityScorer) -> str:
    architecture = victim.architecture
    if preset.precision != "auto":
        return preset.precision
    if not has_native_bfloat16(architecture.device):
        return "float32"
    harmless = architecture.dtype == torch.bfloat16 or examiner.bfloat16_divergence() < _HARMLESS_ROUNDING
    return "bfloat16" if harmless else "float32"


def _planned_method(preset: Preset, texts: Texts, precision: str, world: ProcessGroup) -> Method:
    return Method(
        query_tokens=texts.budget,
        sampled_tokens=max(0, texts.budget - sum(len(example.ids) for example in texts.for_queries)),
        seeds=preset.seeds,
        epochs=preset.epochs,
        learning_rate=preset.learning_rate,
        weight_decay=preset.weight_decay,
        schedule=preset.schedule,
        batch_tokens=preset.tokens_per_step(texts.budget),
        batch_rows=preset.batch_rows,
        precision=precision,
        processes=world.size,
        scoring_rows=len(texts.scoring),
        scoring_tokens=sum(len(row) - 1 for row in texts.scoring),
    )


def _approaches(victim: Model, lineup: Lineup, sets: Sequence[PublicWeights]) -> list[Approach]:
    """What will be trained, to count its arithmetic. The queries do not exist yet, and are not needed for that."""
    nothing = NextToken((), ())
    starts = {copier.from_relative for copier in lineup.copiers}
    return [fresh_baseline(victim.architecture, nothing, 0) for _ in starts] + [
        copier.approach(Given(published, nothing, nothing, published), 0)
        for published in sets
        for copier in lineup.copiers
    ]


def _limits(settings: AttackSettings, method: Method) -> list[str]:
    limits = [f"a larger effort: no copier had more than {method.query_tokens:,} query tokens, or a baseline's compute"]
    if settings.outputs == "text":
        limits.append(
            "log-probabilities: the victim gave text alone, and any that a server returns would help a copier"
        )
    if method.seeds == 1:
        limits.append("other seeds: the intervals cover the scoring text, and not the luck of training")
    if method.learning_rate:
        limits.append(f"other learning rates: all trained at {method.learning_rate:g}, and another may copy far better")
    if settings.preset == "paper" and len(settings.data) < 2:
        limits.append("the paper's data: give --data twice, with Alpaca and with MMLU's auxiliary training set")
    return limits


def identity_of(command: str, settings: AttackSettings) -> dict[str, Any]:
    # The weights' fingerprint stands for the model's name, so a folder may be moved.
    free = ("model", "micro_batch_tokens", "recompute")
    return {"the command": command, **{flag(name): v for name, v in vars(settings).items() if name not in free}}
