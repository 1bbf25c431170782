"""What a model's passes take on this machine, which every forecast of a run's time starts from.

A few real layers and a slice of the head are timed, and scaled to the whole model. That counts attention, norms and
Python's overhead, which take most of a small model's time.
"""

import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import nn

from holdback.core.process_group import ProcessGroup
from holdback.model import replay
from holdback.model.architecture import Architecture
from holdback.model.devices import free_bytes
from holdback.model.weights import Weights
from holdback.training.head_loss import head_loss
from holdback.training.trainee import Hardware, Trainee

_LARGEST_TIMED_LAYER = 30_000_000
"""In parameters. A larger one is slow to time, and spends nearly all of its time in products anyway."""
_TIMED_PARAMETERS = 2_000_000
"""As many layers are timed as have this many, and at least one."""
_TIMED_VOCABULARY = 4096
_TIMED_TOKENS = 512
"""The usual step."""
_TIMED_TOKENS_ON_CPU = 256
_ROW_TOKENS = 128
_TIMED_SECONDS = 0.02
_SHARE_OF_PEAK = 0.6
"""What the products inside a large model reach of the rate of a bare one."""
_WEIGHTS_PER_UPDATE = 75
"""Updating one parameter takes as long as a product with this many weights."""
_LEAST_DECODED_ROWS = 16
"""Decoding fewer rows at once is no faster, since each step reads all of the weights."""


@dataclass(frozen=True)
class StepTimes:
    """In seconds, with all processes sharing the work."""

    forward: float
    """One token through every layer."""
    backward: float
    """One token's gradient through every layer, with the weights' gradients."""
    update: float
    """Clipping and updating one parameter."""
    head: float
    """One token's product with the vocabulary, and its softmax."""
    decoding: float
    """What a step of decoding takes however few rows it has."""

    @classmethod
    def of(cls, weights: Weights, hardware: Hardware) -> "StepTimes":
        """Timed where that is cheap. It involves no other process."""
        architecture = weights.architecture
        shell = architecture.parameters - sum(architecture.layer_parameters)
        layer = architecture.layer_parameters[0]
        needed = torch.float32.itemsize * (2 * shell + 4 * layer)
        if layer > _LARGEST_TIMED_LAYER or needed > free_bytes(hardware.world.device) / 2:
            return cls.from_matrix_rate(architecture, hardware)
        return _timed(weights, hardware)

    @classmethod
    def from_matrix_rate(cls, architecture: Architecture, hardware: Hardware) -> "StepTimes":
        per_weight = hardware.seconds_for(2, _SHARE_OF_PEAK)
        forward = per_weight * sum(architecture.layer_parameters)
        head = per_weight * architecture.vocabulary_size * architecture.width
        backward = forward * (3 if hardware.recomputes else 2)
        return cls(forward, backward, _WEIGHTS_PER_UPDATE * per_weight, head, _LEAST_DECODED_ROWS * (forward + head))

    def training(self, *, run: float = 1, passing: float = 1, trained: float = 1) -> float:
        """One token of a training step, without the head and the update.

        The arguments are shares of the layers: those that run, that pass the gradient down, and that learn.
        """
        return run * self.forward + (passing + trained) * self.backward / 2

    def sampling(self, tokens: float, steps: float) -> float:
        return tokens * (self.forward + self.head) + steps * self.decoding


def _timed(weights: Weights, hardware: Hardware) -> StepTimes:
    architecture = weights.architecture
    device = hardware.world.device
    count = max(1, sum(total <= _TIMED_PARAMETERS for total in itertools.accumulate(architecture.layer_parameters)))
    trainee = _first_layers(weights, count, replace(hardware, world=ProcessGroup(device)))
    optimiser = torch.optim.AdamW(trainee.trained.values(), lr=0, fused=True)

    tokens = min(_TIMED_TOKENS_ON_CPU if device.type == "cpu" else _TIMED_TOKENS, hardware.micro_batch_tokens)
    length = min(tokens, _ROW_TOKENS, architecture.context_length or tokens)
    ids = torch.arange(tokens // length * length, device=device).view(-1, length) % architecture.vocabulary_size

    def states_of(ids: torch.Tensor) -> torch.Tensor:
        return trainee.run(lambda: replay.head_input(trainee.network, ids)).flatten(0, 1).float()

    def train() -> torch.Tensor:
        optimiser.zero_grad()
        (loss := states_of(ids).square().mean()).backward()
        return loss

    def update() -> torch.Tensor:
        norm: torch.Tensor = nn.utils.clip_grad_norm_(trainee.trained.values(), 1.0)
        optimiser.step()
        return norm

    whole = trainee.head
    head = replace(whole, weight=whole.weight[:_TIMED_VOCABULARY], bias=None)

    def predict(states: torch.Tensor) -> torch.Tensor:
        return trainee.run(lambda: head_loss(head, states, ids.new_zeros(len(states))))

    layer_scale = architecture.depth / count / hardware.world.size
    head_scale = len(whole.weight) / len(head.weight) / hardware.world.size
    with torch.no_grad():
        states = states_of(ids)
        forward = layer_scale * _seconds(functools.partial(states_of, ids)) / ids.numel()
        predicting = head_scale * _seconds(functools.partial(predict, states)) / ids.numel()
        decoding = layer_scale * _seconds(functools.partial(states_of, ids[:1, :1]))
        decoding += head_scale * _seconds(functools.partial(predict, states[:1]))
    with torch.enable_grad():
        step = layer_scale * _seconds(train) / ids.numel()
    updating = _seconds(update) / sum(architecture.layer_parameters[:count]) / hardware.world.size
    return StepTimes(forward, max(forward, step - forward), updating, predicting, decoding)


def _first_layers(weights: Weights, count: int, hardware: Hardware) -> Trainee:
    """The model with only these layers, all of them trained. The others hand their input on."""
    architecture = weights.architecture
    shell = weights.shell().requires_grad_(False)

    def hand_on(_index: int, hidden: torch.Tensor, _call: replay.Call) -> object:
        return replay.as_layer_output(architecture, hidden)

    layers = [
        weights.layer(index).requires_grad_() if index < count else replay.LayerProxy(index, empty, hand_on)
        for index, empty in enumerate(architecture.layers(shell))
    ]
    return Trainee(architecture, shell, hardware, layers)


def _seconds(job: Callable[[], torch.Tensor]) -> float:
    """The mean over a while, after one run to warm up. Reading a number back waits for a GPU to finish."""
    job().sum().item()
    began = time.perf_counter()
    runs = 0
    while (seconds := time.perf_counter() - began) < _TIMED_SECONDS or not runs:
        job().sum().item()
        runs += 1
    return seconds / runs
