"""A trainer's weights and optimiser state on disk, as one safetensors file per process."""

import json
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

from holdback.run.process_group import ProcessGroup
from holdback.run.tensor_files import open_tensors, write_tensors

LEAST_SECONDS_BETWEEN = 60.0
MOST_TIME_SHARE = 0.05
CHECKPOINT_BYTES = 24
"""For each trained parameter: its value and two moments, twice, since the old save stays until the new is whole."""


class Checkpoints:
    def __init__(
        self, folder: Path, parameters: dict[str, nn.Parameter], optimiser: torch.optim.Optimizer, world: ProcessGroup
    ) -> None:
        self._folder, self._parameters, self._optimiser, self._world = folder, parameters, optimiser, world
        self._due = time.monotonic() + LEAST_SECONDS_BETWEEN

    def save_if_due(self, done: int, notes: list[Any]) -> None:
        began = time.monotonic()
        if not self._world.all_reduce(began >= self._due):
            return
        tensors = {}
        for name, parameter in self._parameters.items():
            for kind, value in {"value": parameter, **self._optimiser.state.get(parameter, {})}.items():
                tensors[f"{kind}/{name}"] = _own_shard(value)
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
                    self._optimiser.state[parameter][kind] = saved.to(parameter.device, copy=True)
                elif kind == "value":
                    _own_shard(parameter).copy_(saved)
                else:
                    moment = self._optimiser.state[parameter][kind] = torch.zeros_like(parameter)
                    _own_shard(moment).copy_(saved)
            return done, json.loads(file.metadata()["notes"])

    def _path(self, done: int | str, rank: int) -> Path:
        return self._folder / f"step-{done}-process-{rank}-of-{self._world.size}.safetensors"


def _own_shard(tensor: Any) -> torch.Tensor:
    shard: torch.Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return shard.detach()
