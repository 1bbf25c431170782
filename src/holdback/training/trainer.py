"""The training loop, with clipping, gradient accumulation and checkpoints, and the search for its learning rate."""

import functools
import json
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from holdback.core.errors import RunError
from holdback.core.process_group import ProcessGroup
from holdback.core.progress import Advance
from holdback.core.tensor_files import open_tensors, write_tensors
from holdback.model.batches import Batch, group_by_length
from holdback.training.muon import Muon
from holdback.training.objectives import Objective
from holdback.training.schedule import Schedule, Step
from holdback.training.trainee import Trainee, own_shard

LEAST_SECONDS_BETWEEN = 60.0
MOST_TIME_SHARE = 0.05
CHECKPOINT_BYTES = 24
"""For each trained parameter: its value and two moments, twice, since the old save stays until the new is whole."""


class Checkpoints:
    def __init__(
        self, folder: Path, parameters: dict[str, nn.Parameter], optimisers: Sequence[Optimizer], world: ProcessGroup
    ) -> None:
        self._folder, self._parameters, self._world = folder, parameters, world
        self._states = {
            parameter: optimiser.state[parameter]
            for optimiser in optimisers
            for group in optimiser.param_groups
            for parameter in group["params"]
        }
        self._due = time.monotonic() + LEAST_SECONDS_BETWEEN

    def save_if_due(self, done: int, notes: list[Any]) -> None:
        began = time.monotonic()
        if not self._world.all_reduce(began >= self._due):
            return
        tensors = {}
        for name, parameter in self._parameters.items():
            for kind, value in {"value": parameter, **self._states[parameter]}.items():
                tensors[f"{kind}/{name}"] = own_shard(value)
        write_tensors(path := self._path(done, self._world.rank), tensors, notes=json.dumps(notes))
        # The earlier save goes only when every process has the new one.
        self._world.barrier()
        for old in self._folder.glob(self._path("*", self._world.rank).name):
            if old != path:
                old.unlink()
        now = time.monotonic()
        self._due = now + max(LEAST_SECONDS_BETWEEN, (now - began) / MOST_TIME_SHARE)

    @torch.no_grad()
    def restore(self) -> tuple[int, list[Any]] | None:
        """The steps done and the notes. A save by another number of processes is not used."""
        saves = [int(path.name.split("-")[1]) for path in self._folder.glob(self._path("*", 0).name)]
        whole = [done for done in saves if all(self._path(done, rank).exists() for rank in range(self._world.size))]
        if (done := self._world.broadcast(max(whole, default=None))) is None:
            return None
        with open_tensors(self._path(done, self._world.rank)) as file:
            for key in file.keys():  # noqa: SIM118 (not a mapping)
                kind, name = key.split("/", 1)
                parameter, saved = self._parameters[name], file.get_tensor(key)
                if kind == "step":
                    self._states[parameter][kind] = saved.to(parameter.device, copy=True)
                elif kind == "value":
                    own_shard(parameter).copy_(saved)
                else:
                    moment = self._states[parameter][kind] = torch.zeros_like(parameter)
                    own_shard(moment).copy_(saved)
            return done, json.loads(file.metadata()["notes"])

    def _path(self, done: int | str, rank: int) -> Path:
        return self._folder / f"step-{done}-process-{rank}-of-{self._world.size}.safetensors"


class DivergedError(RunError):
    def __init__(self) -> None:
        super().__init__("The gradient is not finite", "Lower --learning-rate.")


class Trainer:
    """Given a folder, it saves there now and then, and a new trainer goes on from the last save."""

    def __init__(
        self,
        trainee: Trainee,
        objective: Objective,
        steps: Sequence[Step],
        schedule: Schedule,
        folder: Path | None = None,
        *,
        rate_scales: Mapping[str, float] | None = None,
        estimate: Callable[[Step], Objective] | None = None,
        muon_layers: Collection[int] = (),
    ) -> None:
        """`rate_scales` gives a factor on the learning rate for some parameters, by name. `estimate` gives each step
        a cheaper loss in the objective's place. The matrices of `muon_layers` train with Muon, and all else with AdamW.
        """
        self._estimate = estimate
        self._trainee, self._objective, self._steps, self._schedule = trainee, objective, steps, schedule
        self._world = trainee.hardware.world
        self._parameters = list(trainee.trained.values())
        for_adamw, for_muon = {}, {}
        for name, parameter in trainee.trained.items():
            is_matrix = parameter.ndim == 2 and name.endswith(".weight")
            if is_matrix and trainee.architecture.layer_of(name) in muon_layers:
                for_muon[name] = parameter
            else:
                for_adamw[name] = parameter
        self._adamw = torch.optim.AdamW(
            _groups(for_adamw, rate_scales or {}), betas=(0.9, 0.95), weight_decay=schedule.weight_decay, fused=True
        )
        self._muon = Muon(_groups(for_muon, rate_scales or {}))
        self._optimisers = (self._adamw, self._muon)
        self._checkpoints = Checkpoints(folder, trainee.trained, self._optimisers, self._world) if folder else None
        self.done = 0
        self.notes: list[Any] = []
        """What the caller has measured so far, as JSON values. They are saved with the weights."""
        if self._checkpoints and (saved := self._checkpoints.restore()):
            self.done, self.notes = saved

    def run_to(self, stop: int, advance: Advance = lambda _: None) -> None:
        """Take steps until `stop` are done. Raises `DivergedError`."""
        while self.done < stop:
            if self._checkpoints:
                self._checkpoints.save_if_due(self.done, self.notes)
            self._step(self._steps[self.done])
            self.done += 1
            advance(1)

    def _step(self, rows: Step) -> None:
        counted = max(1, sum(map(self._objective.counted_tokens, rows)))
        for loss in _losses(self._trainee, self._estimate(rows) if self._estimate else self._objective, rows):
            # FSDP averages the processes' gradients, and the mean is over the whole step's tokens.
            (loss * (self._world.size / counted)).backward()
        if not math.isfinite(self._world.all_reduce(self._clip_gradients())):
            raise DivergedError
        for optimiser in self._optimisers:
            for group in optimiser.param_groups:
                group["lr"] = group["scale"] * self._schedule.rate(self.done, len(self._steps))
            optimiser.step()
            optimiser.zero_grad()

    def _clip_gradients(self) -> float:
        """To a norm of 1. It gives the norm that they had."""
        if self._world.size > 1 or self._world.device.type != "cpu":
            return float(torch.nn.utils.clip_grad_norm_(self._parameters, 1.0))
        gradients = (parameter.grad.flatten() for parameter in self._parameters if parameter.grad is not None)
        norm = math.sqrt(sum(float(torch.dot(each, each)) for each in gradients))
        # The fused AdamW divides by this as it reads each gradient, which saves a CPU one pass over them all.
        self._adamw.grad_scale = torch.tensor(max(1.0, norm))  # type: ignore[attr-defined]
        for group in self._muon.param_groups:
            for matrix in group["params"]:
                if matrix.grad is not None:
                    matrix.grad /= max(1.0, norm)
        return norm


def _groups(parameters: Mapping[str, nn.Parameter], scales: Mapping[str, float]) -> list[dict[str, Any]]:
    """An optimiser's groups, one for each factor on the learning rate. It must have one, even if that is empty."""
    by_scale: dict[float, list[nn.Parameter]] = {1.0: []}
    for name, parameter in parameters.items():
        by_scale.setdefault(scales.get(name, 1.0), []).append(parameter)
    return [{"params": each, "scale": scale} for scale, each in by_scale.items()]


@torch.no_grad()
def mean_loss(trainee: Trainee, objective: Objective, rows: Sequence[int]) -> float:
    total = trainee.hardware.world.all_reduce(sum(float(loss) for loss in _losses(trainee, objective, rows)))
    return total / max(1, sum(map(objective.counted_tokens, rows)))


def _losses(trainee: Trainee, objective: Objective, rows: Sequence[int]) -> Iterator[torch.Tensor]:
    """This process's share of the rows, one micro-batch at a time."""
    world, limit = trainee.hardware.world, trainee.hardware.micro_batch_tokens
    ordered = sorted(rows, key=lambda row: -len(objective.rows[row]))
    shares = [ordered[rank :: world.size] for rank in range(world.size)]
    groups = [group_by_length([objective.rows[row] for row in share], limit) for share in shares]
    for turn in range(max(map(len, groups))):
        # A process with nothing left must still take part in each exchange of shards.
        idle = turn >= len(groups[world.rank])
        chosen = ordered[-1:] if idle else [shares[world.rank][index] for index in groups[world.rank][turn]]
        loss = trainee.run(functools.partial(objective.loss, trainee, Batch.of(objective.rows, chosen, world.device)))
        yield loss * 0 if idle else loss


FACTOR = 3.0
MOST_PROBES = 6
USUAL_PROBES = 3
"""For forecasts. A search takes at least three, and drops some halfway."""
_INERTIA = 0.25
"""Probes are short and noisy, so each step from the first rate must win by this share of that one's late gain."""


def search_rate(first: float, loss_at: Callable[[float], float]) -> float:
    """Step by `FACTOR` until the best rate has a worse one on each side."""
    losses: dict[int, float] = {}

    def best() -> int:
        return min(losses, key=lambda power: (losses[power], power))

    wanted = [0]
    while wanted and len(losses) < MOST_PROBES:
        loss = loss_at(first * FACTOR ** wanted[0])
        losses[wanted[0]] = loss if math.isfinite(loss) else math.inf
        wanted = [power for power in (best() - 1, best() + 1) if power not in losses]
    return first * FACTOR ** best()


@dataclass(frozen=True)
class Probe:
    """The held-out loss of a short run at one rate. It is infinite past where the run diverged or was dropped."""

    halfway: float = math.inf
    final: float = math.inf

    @classmethod
    def of(cls, trainer: Trainer, steps: int, loss: Callable[[], float], rival: "Probe", advance: Advance) -> "Probe":
        """A rate is dropped halfway if it would lose even by gaining twice as much from there as `rival` did."""
        try:
            trainer.run_to(steps // 2, advance)
            if (halfway := loss()) > rival.halfway + abs(rival.halfway - rival.final):
                return cls(halfway)
            trainer.run_to(steps, advance)
        except DivergedError:
            return cls()
        return cls(halfway, final) if math.isfinite(final := loss()) else cls()


def search_with_probes(first: float, probe: Callable[[float, Probe], Probe]) -> float:
    """`probe` gets a rate and the best probe so far."""
    done = [Probe()]

    def loss_at(rate: float) -> float:
        done.append(probe(rate, min(done, key=lambda each: each.final)))
        gain = abs(done[1].halfway - done[1].final) if math.isfinite(done[1].final) else 0
        return done[-1].final + _INERTIA * gain * abs(math.log(rate / first, FACTOR))

    return search_rate(first, loss_at)
