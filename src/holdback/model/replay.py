"""Running a model one layer at a time.

The model's own `forward` runs with stand-ins for its layers, which note the arguments that each layer would
get. Masks, positions and scaling therefore need no code here. The layers are then called with those
arguments, one by one, and a second pass with stand-ins carries the last state to the head.
"""

import copy
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from holdback.model.architecture import Architecture
from holdback.model.internals import Network, quiet

Call = tuple[tuple[Any, ...], dict[str, Any]]
Handler = Callable[[int, torch.Tensor, Call], Any]


@dataclass
class Stream:
    """One batch on its way through the layers."""

    hidden: torch.Tensor
    calls: list[Call]

    def fork(self) -> "Stream":
        """A copy that can take other layers. Layers that share keys pass them in a mapping, so that is copied."""
        copies: dict[int, Any] = {}

        def own(value: Any) -> Any:
            if isinstance(value, MutableMapping):
                return copies.setdefault(id(value), copy.copy(value))
            return value

        calls = [
            (tuple(map(own, args)), {name: own(value) for name, value in kwargs.items()}) for args, kwargs in self.calls
        ]
        return Stream(self.hidden.clone(), calls)

    def step(self, index: int, layer: nn.Module) -> None:
        args, kwargs = self.calls[index]
        self.hidden = hidden_of(layer(self.hidden, *args, **kwargs))


def enter(architecture: Architecture, shell: Network, ids: torch.Tensor) -> Stream:
    """The state before the first layer."""
    states, calls = [], []

    def note(_index: int, hidden: torch.Tensor, call: Call) -> Any:
        states.append(hidden)
        calls.append(call)
        return as_layer_output(architecture, hidden)

    with with_proxies(architecture, shell, note):
        head_input(shell, ids)
    return Stream(states[0], calls)


def leave(architecture: Architecture, shell: Network, ids: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    """What the head gets, given what the last layer gave."""
    with with_proxies(architecture, shell, lambda *_: as_layer_output(architecture, hidden)):
        return head_input(shell, ids)


class _ReachedHead(Exception):
    pass


def head_input(network: Network, ids: torch.Tensor) -> torch.Tensor:
    """Run the model's own forward, and stop before the full-vocabulary product."""
    reached: list[torch.Tensor] = []

    def stop(_head: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        reached.append(args[0])
        raise _ReachedHead

    with network.get_output_embeddings().register_forward_pre_hook(stop), suppress(_ReachedHead), quiet():
        network(input_ids=ids, use_cache=False)
    return reached[0]


def hidden_of(output: Any) -> torch.Tensor:
    hidden: torch.Tensor = output if isinstance(output, torch.Tensor) else output[0]
    return hidden


def as_layer_output(architecture: Architecture, hidden: torch.Tensor) -> Any:
    length = architecture.layer_outputs
    return hidden if length is None else (hidden, *[None] * (length - 1))


@contextmanager
def with_proxies(architecture: Architecture, network: Network, handler: Handler) -> Iterator[None]:
    """Send the calls of the model's layers to `handler`. The list keeps its length and the config is untouched."""
    layers = architecture.layers(network)
    originals = list(layers)
    for index, original in enumerate(originals):
        layers[index] = LayerProxy(index, original, handler)
    try:
        yield
    finally:
        for index, original in enumerate(originals):
            layers[index] = original


class LayerProxy(nn.Module):
    def __init__(self, index: int, original: nn.Module, handler: Handler) -> None:
        super().__init__()
        vars(self).update(_index=index, _original=original, _handler=handler)

    def __getattr__(self, name: str) -> Any:
        if "_original" not in vars(self):  # A copy that is still being made.
            raise AttributeError(name)
        # Some families' loops read attributes of each layer, such as its kind.
        return getattr(vars(self)["_original"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.pop("hidden_states")
        return self._handler(self._index, hidden, (args[1:], kwargs))
