"""The training that `tune` does, on a split's public layers or as a LoRA on a whole model."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from holdback.core.errors import InputError
from holdback.core.process_group import ProcessGroup
from holdback.core.progress import SILENT, Progress
from holdback.data import Example
from holdback.model.adapters import Lora, LowRank, linear_modules
from holdback.model.added_lora import AddedLora
from holdback.model.architecture import Architecture
from holdback.model.opening import Model
from holdback.model.stitching import StitchedModel
from holdback.ship.tune.options import TuneTraining
from holdback.training.objectives import NextTokenLoss, Objective
from holdback.training.schedule import Schedule, steps_by_tokens
from holdback.training.trainee import Hardware, Trainee, unsharded
from holdback.training.trainer import DivergedError, Trainer, mean_loss

_FULL_RATE, _LORA_RATE, _RATE_WIDTH = 1e-4, 1.5e-3, 576
"""The best rates in benchmarks/deploy_tune.py, and that model's width. Wider models need lower ones."""
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 200


@dataclass(frozen=True)
class TrainedLora:
    lora: AddedLora
    losses: list[float]
    """On the held-out rows, at the start and after each epoch."""


def train_lora(
    model: Model,
    examples: Sequence[Example],
    rank: int,
    training: TuneTraining,
    *,
    seed: int = 0,
    world: ProcessGroup | None = None,
    saves: Path | None = None,
    progress: Progress = SILENT,
) -> TrainedLora:
    """A LoRA on every layer, trained on the examples' answers. A stopped run goes on from `saves`."""
    trainee = lora_trainee(model, rank, seed, hardware_of(training, world or ProcessGroup(model.architecture.device)))
    rate = learning_rate(training, model.architecture, lora=True)
    losses = train(trainee, answers_of(examples), training, seed, rate, saves, progress)
    return TrainedLora(lora_of(trainee), losses)


def lora_trainee(model: Model, rank: int, seed: int, hardware: Hardware) -> Trainee:
    architecture = model.architecture
    if not any(map(linear_modules, architecture.layers(architecture.outline))):
        raise InputError(f"The layers of {architecture.name} have no linear module for a LoRA", "Give another model.")
    return Trainee.of(StitchedModel.whole(model.weights), (), hardware, Lora(range(architecture.depth), rank, seed))


@torch.no_grad()
def lora_of(trainee: Trainee) -> AddedLora:
    """What a `lora_trainee` has learnt. All processes call this together."""
    matrices = {}
    for name, module in trainee.network.named_modules():
        if isinstance(module, LowRank):
            down, up = (unsharded(matrix).detach().cpu().clone() for matrix in (module.down, module.up))
            matrices[name.removesuffix(".lora")] = down, up
    return AddedLora.of(trainee.architecture, matrices).scaled(LowRank.SCALE)


def answers_of(examples: Sequence[Example]) -> NextTokenLoss:
    return NextTokenLoss([example.ids for example in examples], [example.answer_start for example in examples])


def hardware_of(training: TuneTraining, world: ProcessGroup) -> Hardware:
    return Hardware(world, training.precision == "bfloat16", training.recompute, training.micro_batch_tokens)


def learning_rate(training: TuneTraining, architecture: Architecture, *, lora: bool) -> float:
    usual = _LORA_RATE if lora else _FULL_RATE
    return training.learning_rate or float(f"{usual * min(1, _RATE_WIDTH / architecture.width):.2g}")


def divide(count: int) -> tuple[range, range]:
    """The held-out rows and the training rows. They are in random order already."""
    held_out = max(1, min(_MOST_HELD_OUT, int(count * _HELD_OUT_SHARE)))
    return range(held_out), range(held_out, count)


def train(
    trainee: Trainee,
    objective: Objective,
    training: TuneTraining,
    seed: int,
    rate: float,
    saves: Path | None,
    progress: Progress,
) -> list[float]:
    """The held-out loss at the start and after each epoch."""
    held_out, trained_on = divide(len(objective.rows))
    epochs = [
        steps_by_tokens(objective.rows, trained_on, training.batch_tokens, f"{seed}/{epoch}")
        for epoch in range(training.epochs)
    ]
    stops = [0, *itertools.accumulate(map(len, epochs))]
    trainer = Trainer(trainee, objective, [step for steps in epochs for step in steps], Schedule(rate), saves)
    with progress.bar(f"Training for {stops[-1]:,} steps", stops[-1]) as advance:
        advance(trainer.done)
        for stop in stops[len(trainer.notes) :]:
            trainer.run_to(stop, advance)
            trainer.notes.append(mean_loss(trainee, objective, held_out))
    if not torch.tensor(trainer.notes).isfinite().all():
        raise DivergedError
    return trainer.notes
