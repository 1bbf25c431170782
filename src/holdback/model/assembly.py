"""A stitched model as one ordinary transformers model, which can train, generate and be saved."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from holdback.model import replay
from holdback.model.architecture import Architecture
from holdback.model.internals import Network
from holdback.model.stitching import StitchedModel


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
