"""Muon (Jordan et al., 2024): a step that moves a matrix about equally in each direction that its gradient has.

From random weights it learns far more than AdamW from the same tokens. PyTorch's own works in bfloat16, which most
CPUs emulate slowly.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch

from holdback.training.trainee import add_to, unsharded

_MOMENTUM = 0.8
"""Low, since an attack has few steps."""
_STEP_SIZE = 2.0
"""A step's root mean square, over the learning rate. With it one rate suits Muon and, for the vectors, AdamW."""
_ITERATIONS = 3
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: Iterable[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 0.0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for matrix in group["params"]:
                if matrix.grad is None:
                    continue
                if not self.state[matrix]:
                    self.state[matrix]["momentum"] = torch.zeros_like(matrix)
                momentum = self.state[matrix]["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM)
                direction = orthogonalised(unsharded(matrix.grad.lerp(momentum, _MOMENTUM)))
                add_to(matrix, direction, -group["lr"] * _STEP_SIZE * max(matrix.shape) ** 0.5)


def rate_for_run(probe_rate: float, probe_share: float) -> float:
    """From the best rate for a probe that has this share of a run's steps.

    Muon's steps do not shrink with the gradient, so the rate that a short probe needs would overshoot in a long run.
    """
    return probe_rate * math.sqrt(min(1, probe_share))


def orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """The same singular vectors, with all but the smallest singular values brought near to 1.

    This is Newton and Schulz's iteration. It runs on the Gram matrix of the shorter side, which halves its cost.
    """
    is_tall = matrix.shape[0] > matrix.shape[1]
    matrix = matrix / matrix.norm().clamp(min=1e-20)
    gram = matrix.T @ matrix if is_tall else matrix @ matrix.T
    total = factor = _factor(gram)
    for _ in range(_ITERATIONS - 1):
        gram = factor @ gram @ factor
        factor = _factor(gram)
        total = factor @ total
    return matrix @ total if is_tall else total @ matrix


def _factor(gram: torch.Tensor) -> torch.Tensor:
    constant, linear, quadratic = _COEFFICIENTS
    factor = torch.addmm(gram, gram, gram, beta=linear, alpha=quadratic)
    factor.diagonal().add_(constant)
    return factor
