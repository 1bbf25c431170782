"""What people do to a model that they have been given. Each change works in place on a loaded model."""

import torch
from transformers import AutoModelForCausalLM

from holdback.core.option_groups import LoadOptions
from holdback.defences.obfuscation import permute, rotate
from holdback.model.folders import write_model
from holdback.model.opening import open_model


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def matrices(network):
    return [each.data for name, each in network.named_parameters() if each.ndim == 2 and ".layers." in f".{name}"]


def prune(network, share=0.3):
    for matrix in matrices(network):
        matrix[matrix.abs() <= matrix.abs().flatten().kthvalue(int(share * matrix.numel())).values] = 0


def add_noise(network, share):
    generator = torch.Generator().manual_seed(0)
    for matrix in matrices(network):
        matrix += share * matrix.std() * torch.randn(matrix.shape, generator=generator)


def to_bfloat16(network):
    network.bfloat16()


def average_with(folder):
    def change(network):
        for own, other in zip(network.parameters(), load(folder).parameters(), strict=True):
            own.data.lerp_(other.data, 0.5)

    return change


def disguised(source, target):
    """With its neurons and heads permuted and its residual stream rotated. It computes what it did before."""
    if not target.exists():
        model = open_model(str(source), LoadOptions(device="cpu"))
        write_model(model, target, rotate(permute(model.weights, 1), 1), card="")
    return target
