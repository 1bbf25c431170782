"""The training loop: AdamW with clipping, gradient accumulation, and checkpoints."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from holdback.errors import RunError
from holdback.model.batches import Batch, group_by_length
from holdback.run.progress import Advance
from holdback.training.checkpoints import Checkpoints
from holdback.training.objectives import Objective
from holdback.training.schedule import Schedule, Step
from holdback.training.trainee import Trainee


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
    ) -> None:
        """`rate_scales` gives a factor on the learning rate for some parameters, by name. `estimate` gives each step
        a cheaper loss in the objective's place.
        """
        self._estimate = estimate
        self._trainee, self._objective, self._steps, self._schedule = trainee, objective, steps, schedule
        self._world = trainee.hardware.world
        self._parameters = list(trainee.trained.values())
        by_scale: dict[float, list[torch.nn.Parameter]] = {}
        for name, parameter in trainee.trained.items():
            by_scale.setdefault((rate_scales or {}).get(name, 1.0), []).append(parameter)
        groups = [{"params": parameters, "scale": scale} for scale, parameters in by_scale.items()]
        self._optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=schedule.weight_decay, fused=True)
        self._checkpoints = Checkpoints(folder, trainee.trained, self._optimiser, self._world) if folder else None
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
        if not math.isfinite(self._world.all_reduce(float(torch.nn.utils.clip_grad_norm_(self._parameters, 1.0)))):
            raise DivergedError
        for group in self._optimiser.param_groups:
            group["lr"] = group["scale"] * self._schedule.rate(self.done, len(self._steps))
        self._optimiser.step()
        self._optimiser.zero_grad()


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
