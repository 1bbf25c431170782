"""Models put together from parts, and such a model as one ordinary transformers model that can train, generate and
be saved.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from holdback.model import replay
from holdback.model.architecture import Architecture
from holdback.model.internals import Network
from holdback.model.weights import Weights


@dataclass(frozen=True)
class StitchedModel:
    """Whose shell a model has, and whose weights in each layer. None leaves the layer out."""

    shell: Weights
    layers: tuple[Weights | None, ...]

    @classmethod
    def whole(cls, weights: Weights) -> "StitchedModel":
        return cls(weights, (weights,) * weights.architecture.depth)

    def replacing(self, indices: Collection[int], weights: Weights | None) -> "StitchedModel":
        layers = (weights if index in indices else own for index, own in enumerate(self.layers))
        return StitchedModel(self.shell, tuple(layers))


class PartCache:
    """Parts ready to run. They are visited in a cycle, so the first that fit stay and none is evicted."""

    def __init__(self, capacity_bytes: int) -> None:
        self._room = capacity_bytes
        self.streams = capacity_bytes == 0
        self.holds_all = not self.streams
        """Whether every part so far has fitted."""
        self._kept: dict[tuple[Weights, int | None], Any] = {}

    def shell(self, weights: Weights) -> Network:
        return self._get(weights, None)

    def layer(self, weights: Weights, index: int) -> nn.Module:
        layer: nn.Module = self._get(weights, index)
        return layer

    def clear(self) -> None:
        self._room += sum(_size(part) for part in self._kept.values())
        self._kept.clear()

    def _get(self, weights: Weights, index: int | None) -> Any:
        if (weights, index) in self._kept:
            return self._kept[weights, index]
        part = weights.shell() if index is None else weights.layer(index)
        to_device(part, weights.architecture)
        if (size := _size(part)) <= self._room:
            self._room -= size
            self._kept[weights, index] = part
        else:
            self.holds_all = False
        return part


def to_device(part: nn.Module, architecture: Architecture) -> None:
    """Move what has weights. `Module.to` fails on a shell, whose layers have none."""
    part._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(architecture.device))


def _size(part: nn.Module) -> int:
    tensors: list[torch.Tensor] = [*part.parameters(), *part.buffers()]
    return sum(tensor.nbytes for tensor in tensors if not tensor.is_meta)


def assemble(stitched: StitchedModel) -> Network:
    """On the CPU, from new parts."""
    network = stitched.shell.shell()
    slots = stitched.shell.architecture.layers(network)
    for index, layer in enumerate(new_layers(stitched)):
        slots[index] = layer
    return network


def new_layers(stitched: StitchedModel) -> Iterator[nn.Module]:
    for index, weights in enumerate(stitched.layers):
        yield _left_out(stitched.shell.architecture, index) if weights is None else weights.layer(index)


@torch.no_grad()
def make_ordinary(stitched: StitchedModel, network: Network) -> bool:
    """Let left-out layers run as the layers of zeros that they are, and say whether the model is unchanged.

    It is where each layer adds to its input, and is not where a norm follows the addition.
    """
    ids = torch.arange(2, device=network.device)[None]
    before = replay.head_input(network, ids)
    for layer in stitched.shell.architecture.layers(network):
        vars(layer).pop("forward", None)
    return torch.allclose(before, replay.head_input(network, ids), atol=1e-5)


def _left_out(architecture: Architecture, index: int) -> nn.Module:
    """A layer of zeros that hands its input on. It still runs, so that its slot in a cache is filled."""
    layer = architecture.fresh_layer(0, index).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.zero_()
    forward = layer.forward

    def hand_on(*args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.pop("hidden_states")
        with torch.no_grad():
            forward(hidden.detach().clone(), *args[1:], **kwargs)
        return replay.as_layer_output(architecture, hidden)

    layer.forward = hand_on
    return layer
