"""A short fit of the private layers to what they hand on. No later layer runs, so it suits a model of any size."""

import copy
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from holdback.attacks.least_squares import LeastSquares
from holdback.attacks.losses import match_boundary
from holdback.attacks.oracle import Oracle
from holdback.attacks.suite import fit_boundary
from holdback.core.cache import Cache
from holdback.core.process_group import ProcessGroup
from holdback.core.progress import Progress
from holdback.data import Example
from holdback.decide.plan.cheap_attacks import AlignedBase, Attempt, access_of
from holdback.defences.defence import PrivateLayers
from holdback.model import replay
from holdback.model.architecture import Architecture
from holdback.model.internals import Network
from holdback.model.opening import Model
from holdback.model.stitching import StitchedModel
from holdback.training.muon import rate_for_run
from holdback.training.schedule import Schedule, Step, steps_by_tokens
from holdback.training.trainee import Hardware, Trainee
from holdback.training.trainer import DivergedError, Trainer, mean_loss, search_rate

TOKENS, TOKENS_AFTER_BORROWING = 16_384, 4096
"""Fewer do where borrowing is left with little to add."""
MAX_TRAINED_PARAMETERS = 2**27
"""2 GiB with gradients and Adam's moments. Beyond it only the last private layers train, and at least one."""
_STEP_TOKENS, _MUON_STEP_TOKENS = 128, 512
"""A step of Muon costs more, and learns as much from a large batch."""
_PROBE_SHARE = 12


@dataclass(frozen=True, eq=False)
class _Fitted:
    architecture: Architecture
    layers: Mapping[int, nn.Module]

    def shell(self) -> Network:
        raise PermissionError("Only layers were fitted")

    def layer(self, index: int) -> nn.Module:
        return copy.deepcopy(self.layers[index])


def fit_private_layers(
    victim: Model,
    base: AlignedBase | None,
    layers: tuple[int, ...],
    queries: Sequence[Example],
    seed: int,
    cache: Cache,
    progress: Progress,
) -> Attempt:
    """Starts from the base's layers, or else from random ones. Raises `DivergedError`."""
    architecture, access = victim.architecture, access_of(victim, layers, base, seed)
    hardware, source = Hardware(ProcessGroup(architecture.device)), access.base or access.random
    oracle = Oracle(victim, queries, False, hardware.world, cache, progress)
    oracle = oracle.behind(PrivateLayers(layers), gives_boundary=True)
    objective = match_boundary(oracle)
    sizes = itertools.accumulate(architecture.layer_parameters[index] for index in layers[::-1])
    trained = layers[-max(1, sum(size <= MAX_TRAINED_PARAMETERS for size in sizes)) :]
    # Layers that do not train are the base's, read as they are needed, or are left out.
    start = StitchedModel.whole(victim.weights).replacing(layers, access.base)

    @torch.no_grad()
    def run_frozen(index: int, hidden: torch.Tensor, call: replay.Call) -> Any:
        if (weights := start.layers[index]) is None:
            return replay.as_layer_output(architecture, hidden)
        layer = victim.parts.layer(weights, index)
        return (layer if architecture.dtype == torch.float32 else copy.deepcopy(layer).float())(
            hidden, *call[0], **call[1]
        )

    shell = access.public.shell().requires_grad_(False)
    own = {index: source.layer(index) for index in trained}
    slots = [own.get(i) or replay.LayerProxy(i, slot, run_frozen) for i, slot in enumerate(architecture.layers(shell))]
    trainee = Trainee(architecture, shell, hardware, slots)
    first = {name: value.detach().clone() for name, value in trainee.trained.items()}
    passes = range(1 if base else 2)
    every = range(len(queries))
    step_tokens = _STEP_TOKENS if base else _MUON_STEP_TOKENS
    steps = [step for n in passes for step in steps_by_tokens(objective.rows, every, step_tokens, f"{seed} {n}")]
    probe = steps[: max(2, len(steps) // _PROBE_SHARE)]
    unseen = [row for step in steps[len(probe) :][: max(1, len(probe) // 2)] for row in step] or steps[0]

    def train(rate: float, some: Sequence[Step]) -> None:
        trainee.zero_grad()
        for name, value in trainee.trained.items():
            value.data = first[name].clone()
        Trainer(trainee, objective, some, Schedule(rate), muon_layers=access.random_layers).run_to(len(some), advance)

    def loss_at(rate: float) -> float:
        try:
            train(rate, probe)
        except DivergedError:
            return math.inf
        return mean_loss(trainee, objective, unseen)

    tokens = sum(map(len, objective.rows))
    with progress.bar(f"Fitting the boundary on {tokens:,} query tokens", len(steps) + 4 * len(probe)) as advance:
        rate = search_rate(fit_boundary(access).learning_rate * min(1, 512 / architecture.width), loss_at)
        train(rate if base else rate_for_run(rate, len(probe) / len(steps)), steps)
    LeastSquares(trainee, objective, oracle.boundary()).solve(every)
    fitted = {index: layer.to("cpu", architecture.dtype).requires_grad_(False) for index, layer in own.items()}
    surrogate = start.replacing(trained, _Fitted(architecture, fitted))
    name = "boundary-relative" if base else "boundary"
    return Attempt(name, layers, surrogate, base.base.name if base else None, tokens, trained)
