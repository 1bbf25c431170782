"""A model made ready to train: float32 weights, the chosen precision for products, and shards under torchrun."""

import time
from collections.abc import Callable, Collection, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from holdback.core.process_group import ProcessGroup
from holdback.model.adapters import Lora, LowRank
from holdback.model.architecture import Architecture
from holdback.model.devices import fast_matmul, fuse_activations, matmul
from holdback.model.head import Head, read_head
from holdback.model.internals import Network
from holdback.model.stitching import StitchedModel, new_layers

Outcome = TypeVar("Outcome")
_TIMED_SECONDS = 0.05
_NUMBERS_PER_STATE = 30
"""What a layer keeps for its gradient, per token and unit of width."""


@dataclass(frozen=True)
class Hardware:
    """How the arithmetic is done. Only bfloat16 changes its results by more than rounding."""

    world: ProcessGroup
    bfloat16: bool = False
    recompute: bool = False
    """Keep no activations inside a layer, and compute them again for the gradient."""
    micro_batch_tokens: int = 2048
    bfloat16_head: bool = False
    """Do a training step's products with the vocabulary in bfloat16, which suits even models that `bfloat16` harms."""

    @property
    def recomputes(self) -> bool:
        """Otherwise the backward pass would keep a bfloat16 copy of every layer, whole, on each process."""
        return self.recompute or (self.bfloat16 and self.world.size > 1)

    def seconds_for(self, flops: float, share_of_peak: float) -> float:
        """An estimate for all processes together, from a timed matrix product."""
        side = 768 if self.world.device.type == "cpu" else 4096
        matrix = torch.ones(side, side, device=self.world.device).to(torch.bfloat16 if self.bfloat16 else torch.float32)

        float(matmul(matrix, matrix)[0, 0])
        # The mean over a while, since the quickest product would hide whatever else the machine is doing.
        began, products = time.perf_counter(), 0
        while (seconds := time.perf_counter() - began) < _TIMED_SECONDS or not products:
            float(matmul(matrix, matrix)[0, 0])
            products += 1
        return seconds * flops / (products * 2 * side**3 * share_of_peak * self.world.size)

    def training_bytes(self, architecture: Architecture, step_tokens: int, trained: int) -> float:
        """An estimate for one process, where `trained` parameters have a gradient and two moments."""
        processes, vocabulary = self.world.size, architecture.vocabulary_size
        shell = architecture.parameters - sum(architecture.layer_parameters)
        shards = (4 * architecture.parameters + 12 * trained) / processes
        # The shell and two layers are gathered, each with its gradient and a buffer for the exchange.
        gathered = 12 * (shell + 2 * max(architecture.layer_parameters)) * (processes > 1)
        # The teacher's head as a scorer and the loss hold it, its lowered copies, and the gradient of the student's.
        heads = 16 * vocabulary * architecture.width
        tokens = min(self.micro_batch_tokens, max(step_tokens / processes, 512))
        kept_layers = 2 + architecture.depth / (_NUMBERS_PER_STATE if self.recomputes else 1)
        activations = 4 * _NUMBERS_PER_STATE * tokens * architecture.width * kept_layers
        logits = 16 * vocabulary * min(tokens, 128 if self.world.device.type == "cpu" else tokens)
        return shards + gathered + heads + activations + logits


class Trainee(nn.Module):
    """Parameters that require a gradient are trained. Dropout stays off, so a run repeats exactly."""

    def __init__(
        self, architecture: Architecture, network: Network, hardware: Hardware, layers: Iterable[nn.Module] = ()
    ) -> None:
        """`layers` fill a shell one by one, so that no device ever holds a sharded model whole."""
        super().__init__()
        self.architecture, self.network, self.hardware = architecture, network.eval().float(), hardware
        self._head = read_head(architecture, network)
        slots = architecture.layers(network)
        for index, layer in enumerate(layers or list(slots)):
            slots[index] = layer.eval().float()
            fuse_activations(layer)
            if hardware.recomputes:
                _recompute(layer, hardware.world.device)
            self._place(layer)
        # A tied embedding and head must be in one group, so both stay in the root's.
        self._place(self)

    @classmethod
    def of(
        cls, stitched: StitchedModel, trained: Collection[int] | None, hardware: Hardware, lora: Lora | None = None
    ) -> "Trainee":
        """Train these layers or, for None, the whole model. In the layers of `lora`, only its matrices are trained."""
        shell, layers = stitched.shell.shell(), new_layers(stitched)
        if trained is not None:
            shell.requires_grad_(False)
            layers = (layer if i in trained else layer.requires_grad_(False) for i, layer in enumerate(layers))
        if lora is not None:
            layers = (lora.attach(layer, index) for index, layer in enumerate(layers))
        return cls(stitched.shell.architecture, shell, hardware, layers)

    @property
    def trained(self) -> dict[str, nn.Parameter]:
        return {name: value for name, value in self.network.named_parameters() if value.requires_grad}

    @property
    def head(self) -> Head:
        """For use inside `run`, where sharded weights are whole."""
        linear = self.network.get_output_embeddings()
        return replace(self._head, weight=linear.weight, bias=linear.bias)

    def run(self, job: Callable[[], Outcome], *, exact: bool = False) -> Outcome:
        """Every use of the network goes through here, on all processes together. `exact` computes in float32."""
        device, lower = self.hardware.world.device, self.hardware.bfloat16 and not exact
        # Autocast's cache would hold every layer's weights, whole, until the pass ends.
        precision = torch.autocast(device.type, torch.bfloat16, cache_enabled=False) if lower else nullcontext()
        with precision, fast_matmul(device):
            outcome: Outcome = self(job)
        return outcome

    def forward(self, job: Callable[[], Any]) -> Any:
        return job()

    @torch.no_grad()
    def gather(self, *, everywhere: bool = False) -> dict[str, torch.Tensor]:
        """The weights that training changes, whole and on the CPU, for the first process or for all."""
        gathered, keeps = {}, everywhere or self.hardware.world.is_main
        for name, parameter in self.trained.items():
            owner, _, kind = name.rpartition(".")
            if not isinstance(lora := self.network.get_submodule(owner), LowRank):
                whole = unsharded(parameter)
            elif kind == "up":
                name = owner.removesuffix("lora") + "weight"
                whole = lora.merged(*map(unsharded, (self.network.get_parameter(name), lora.down, lora.up)))
            else:
                continue
            if keeps:
                gathered[name] = whole.detach().cpu()
        return gathered

    def _place(self, part: nn.Module) -> None:
        world = self.hardware.world
        if world.size == 1:
            part.to(world.device)
            return
        if next(part.parameters(), None) is None:
            return
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(part, mesh=init_device_mesh(world.device.type, (world.size,)), reshard_after_forward=True)


def unsharded(parameter: Any) -> torch.Tensor:
    whole: torch.Tensor = parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter
    return whole


def own_shard(tensor: Any) -> torch.Tensor:
    shard: torch.Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return shard.detach()


def add_to(parameter: Any, change: torch.Tensor, factor: float = 1.0) -> None:
    """`change` is whole and the same on every process, and `parameter` may be sharded."""
    if hasattr(parameter, "to_local"):
        from torch.distributed.tensor import distribute_tensor

        change = distribute_tensor(change.contiguous(), parameter.device_mesh, parameter.placements, src_data_rank=None)
    own_shard(parameter).add_(own_shard(change), alpha=factor)


def _recompute(layer: nn.Module, device: torch.device) -> None:
    forward = layer.forward

    def alike_both_times(*args: Any, **kwargs: Any) -> Any:
        with fast_matmul(device):
            return forward(*args, **kwargs)

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(alike_both_times, *args, use_reentrant=False, **kwargs)

    layer.forward = checkpointed
