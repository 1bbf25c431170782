"""The true last layer and the norm before it, found by what they do and not by their names."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from holdback.auditing.result import Norm
from holdback.model import replay
from holdback.model.head import Head, read_head
from holdback.model.opening import Model


@dataclass(frozen=True, kw_only=True)
class LastLayer:
    """The head gets normalise(x) · gain + shift. With no norm directly before it, all three are None."""

    head: Head
    tied: bool
    norm: Norm | None = None
    gain: torch.Tensor | None = None
    shift: torch.Tensor | None = None


@torch.no_grad()
def read_last_layer(model: Model) -> LastLayer:
    shell = model.parts.shell(model.weights)
    head = read_head(model.architecture, shell)
    embedding = shell.get_input_embeddings().weight
    layer = LastLayer(head=head, tied=embedding.shape == head.weight.shape and torch.equal(embedding, head.weight))
    for module, factor in _feeding_the_head(model):
        if measured := _measure_norm(module, head.weight):
            norm, gain, shift = measured
            return replace(layer, norm=norm, gain=gain * factor, shift=shift * factor)
    return layer


def _feeding_the_head(model: Model) -> list[tuple[nn.Module, float]]:
    """The modules whose output the head gets, each with the factor between. It may be inside the last layer."""
    architecture, shell = model.architecture, model.parts.shell(model.weights)
    last = model.parts.layer(model.weights, architecture.depth - 1)
    ids = torch.arange(2, 6, device=architecture.device)[None] % architecture.vocabulary_size
    stream = replay.enter(architecture, shell, ids).fork()
    for index in range(architecture.depth - 1):
        stream.step(index, model.parts.layer(model.weights, index))
    outputs: list[tuple[nn.Module, torch.Tensor]] = []

    def note(module: nn.Module, _inputs: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor):
            outputs.append((module, output.double().flatten()))

    with ExitStack() as hooks:
        for module in (*last.modules(), *shell.modules()):
            if not any(module.children()):
                hooks.enter_context(module.register_forward_hook(note))
        stream.step(architecture.depth - 1, last)
        wanted = replay.leave(architecture, shell, ids, stream.hidden).double().flatten()
    return [
        (module, float(wanted @ output / (output @ output)))
        for module, output in outputs
        if output.shape == wanted.shape and abs(torch.cosine_similarity(output, wanted, dim=0)) > 0.9999
    ]


def _measure_norm(module: nn.Module, like: torch.Tensor) -> tuple[Norm, torch.Tensor, torch.Tensor] | None:
    # Large enough to drown the norm's epsilon, and off centre so that the two kinds differ.
    inputs = 30 * (torch.randn(1, 64, like.shape[1], generator=torch.Generator().manual_seed(0)) + 1)
    inputs = inputs.to(like.device, like.dtype)
    try:
        outputs = module(inputs)[0].cpu().double()
    except (RuntimeError, TypeError, IndexError):
        return None
    states = inputs[0].cpu().double()
    kinds: dict[Norm, torch.Tensor] = {"rms": states, "layer": states - states.mean(1, keepdim=True)}
    for norm, unscaled in kinds.items():
        unit = unscaled / unscaled.square().mean(1, keepdim=True).sqrt()
        spread = unit - unit.mean(0)
        if outputs.shape != unit.shape:
            break
        gain = (spread * outputs).sum(0) / spread.square().sum(0)
        shift = (outputs - unit * gain).mean(0)
        if (unit * gain + shift - outputs).norm() <= max(1e-4, 2 * torch.finfo(like.dtype).eps) * outputs.norm():
            return norm, gain, shift
    return None
