"""LoRA: inside a run on any layers, and through PEFT where a split's adapter is saved."""

import importlib.util
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from holdback.core.errors import InputError, first_line, missing_extra
from holdback.model.architecture import Architecture
from holdback.model.internals import Network

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_READ_DIRECTLY = ("router", "gate", "out_proj", "dt_proj", "x_proj")
"""Mixture and state-space layers may use these modules' weights without calling them, which would skip an adapter."""


class LowRank(nn.Module):
    """What is added to one linear module's output, at PEFT's initial values."""

    SCALE = 2

    def __init__(self, linear: Any, rank: int, generator: torch.Generator) -> None:
        super().__init__()
        self._transposed = isinstance(linear, Conv1D)
        outputs, inputs = linear.weight.T.shape if self._transposed else linear.weight.shape
        self.down = nn.Parameter(torch.empty(rank, inputs).uniform_(-1, 1, generator=generator) / inputs**0.5)
        self.up = nn.Parameter(torch.zeros(outputs, rank))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(self.SCALE * nn.functional.linear(inputs, self.down), self.up)

    def merged(self, weight: torch.Tensor, down: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return weight + self.SCALE * (down.T @ up.T if self._transposed else up @ down)


@dataclass(frozen=True)
class Lora:
    """It goes on one layer at a time, so a sharded model is never whole, and it needs no extra."""

    layers: Collection[int]
    rank: int
    seed: int = 0

    def attach(self, layer: nn.Module, index: int) -> nn.Module:
        if index in self.layers:
            generator = torch.Generator().manual_seed(self.seed * 1009 + index)
            for linear in linear_modules(layer.requires_grad_(False)).values():
                linear.lora = LowRank(linear, self.rank, generator)
                linear.register_forward_hook(lambda module, inputs, output: output + module.lora(inputs[0]))
        return layer


def linear_modules(layer: nn.Module) -> dict[str, nn.Module]:
    return {
        name: module
        for name, module in layer.named_modules()
        if type(module) in (nn.Linear, Conv1D) or type(module).__name__.endswith("Linear")
        if name.rpartition(".")[2] not in _READ_DIRECTLY or "attn" in name
    }


def require_peft(needed_for: str) -> None:
    if importlib.util.find_spec("peft") is None:
        raise missing_extra("lora", needed_for)


def add_lora(architecture: Architecture, network: Network, cut: int, rank: int, seed: int) -> Any:
    """Changes `network` in place, and returns PEFT's wrapper, which can save the adapter."""
    import peft

    layers = architecture.layers(network)[cut:]
    linear = {name: module for layer in layers for name, module in linear_modules(layer).items()}
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules=sorted(linear),
        # So that the adapter also fits the whole model, where the private layers have modules of the same names.
        layers_to_transform=list(range(cut, architecture.depth)),
        layers_pattern=architecture.layers_path.rpartition(".")[2],
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear.values()),
    )
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return peft.get_peft_model(network, config)
    except ValueError as error:
        raise InputError(
            f"LoRA does not fit the layers of {architecture.name} ({first_line(error, 120)})", "Leave out --lora."
        ) from error


def save_lora(wrapper: Any, folder: Path) -> None:
    wrapper.save_pretrained(folder, save_embedding_layers=False)
    # PEFT's card is an empty form.
    (folder / "README.md").unlink(missing_ok=True)
