"""The processes of one run: one, or all that torchrun started."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
from torch import distributed

from holdback.core.errors import InputError
from holdback.core.stats import Floats

Item = TypeVar("Item")
# The others wait while the first process saves or examines a model, or has the longest share of the benchmarks.
_PATIENCE = timedelta(days=2)


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share_of(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.size]

    def all_reduce(self, value: float) -> float:
        return value if self.size == 1 else float(self.sum_arrays(np.array(value)))

    def sum_arrays(self, values: Floats) -> Floats:
        if self.size == 1:
            return values
        distributed.all_reduce(tensor := torch.tensor(values, dtype=torch.float64, device=self.device))
        return tensor.cpu().numpy()

    def barrier(self) -> None:
        self.all_reduce(0)

    def broadcast(self, value: Any) -> Any:
        """The first process's value, after a trip through JSON, so that all take the same next step."""
        text = json.dumps(value).encode()
        if self.size == 1:
            return json.loads(text)
        length = int(self.all_reduce(len(text) if self.is_main else 0))
        buffer = torch.frombuffer(bytearray(text if self.is_main else length), dtype=torch.uint8).to(self.device)
        distributed.broadcast(buffer, 0)
        return json.loads(buffer.cpu().numpy().tobytes())


@contextmanager
def joined(device: torch.device) -> Iterator[ProcessGroup]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield ProcessGroup(device)
        return
    if device.type == "mps" or device.index is not None:
        raise InputError(f"Several processes cannot share the device {device}", "Use --device cuda or --device cpu.")
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    if ours := not distributed.is_initialized():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    world = ProcessGroup(device, distributed.get_rank(), distributed.get_world_size())
    yield world
    world.barrier()
    if ours:
        distributed.destroy_process_group()
