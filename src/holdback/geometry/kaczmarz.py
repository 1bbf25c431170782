"""Block Kaczmarz with momentum. A pass costs O(h⁴) time, and the design matrix is never formed."""

import math
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import torch

from holdback.geometry.blocks import Blocks
from holdback.geometry.matmul import evaluate, weighted_outer
from holdback.run.tensor_files import read_arrays, write_tensors
from holdback.stats import Floats

_KEPT_MEANS = 4
_MOST_BACK_OFFS = 10
_CALM_GAIN = 0.5
_FORMS_IN_A_MEAN = 16


@dataclass
class Tuning:
    """Time is counted in passes, so the momentum obeys v′ = step − damping · v, and moves the form by gain · v."""

    passes: float = 0
    gain: float = 2.0
    passes_at_last_change: float = 0
    least_miss: float = math.inf

    @property
    def damping(self) -> float:
        """Nesterov's schedule. What is left after more passes is slower, and wants a longer memory."""
        return 7 / (self.passes - self.passes_at_last_change + 8)

    def lower_gain(self, factor: float) -> None:
        self.gain, self.passes_at_last_change = self.gain / factor, self.passes


class Kaczmarz:
    def __init__(self, blocks: Blocks, start: torch.Tensor) -> None:
        self._blocks, self._tuning, first = blocks, Tuning(), blocks[0]
        self._tuning.least_miss = len(blocks) * float(first.targets @ first.weights(first.targets))
        self._half = start.clone()
        self._momentum = torch.zeros_like(self._half)
        self._means = [self._half.clone()]
        self._misses: list[float] = []

    @property
    def passes(self) -> int:
        return int(self._tuning.passes)

    @property
    def stalled(self) -> bool:
        """Whether the last quarter of the passes cut the residuals by under a tenth."""
        recent, misses = max(5, self.passes // 4), self._misses
        return len(misses) > recent and min(misses[-recent:]) >= 0.9**2 * min(misses[:-recent])

    def forms(self) -> list[Floats]:
        """The mean form of each of the last few passes, oldest first. A single step's form is much noisier."""
        return [(half + half.T).cpu().double().numpy() for half in self._means]

    def run_pass(self) -> None:
        order, tuning = np.random.default_rng(self.passes).permutation(len(self._blocks)).tolist(), self._tuning
        for _ in range(_MOST_BACK_OFFS):
            mean, miss = self._sweep(order)
            if miss <= 4 * tuning.least_miss:
                tuning.least_miss = min(tuning.least_miss, miss)
                self._means = [*self._means[1 - _KEPT_MEANS :], mean]
                self._misses.append(miss)
                break
            self._back_off()
        tuning.passes += 1

    def calm(self) -> bool:
        """Lowers the momentum, if there is much. It can keep a fit from settling, which then looks like noise."""
        if self._tuning.gain <= _CALM_GAIN:
            return False
        self._tuning.lower_gain(4)
        self._misses = self._misses[-1:]
        return True

    def save(self, path: Path) -> None:
        tensors = {"half": self._half, "momentum": self._momentum, "means": torch.stack(self._means)}
        arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
        write_tensors(path, {**arrays, "tuning": np.array(astuple(self._tuning)), "misses": np.array(self._misses)})

    def restore(self, path: Path) -> None:
        arrays = read_arrays(path)
        self._half, self._momentum, means = (
            torch.tensor(arrays[name], device=self._half.device) for name in ("half", "momentum", "means")
        )
        self._means, self._tuning = list(means), Tuning(*arrays["tuning"].tolist())
        self._misses = arrays["misses"].tolist()

    def _sweep(self, order: list[int]) -> tuple[torch.Tensor, float]:
        """The mean of the form's half on the way, and the summed squares of the steps."""
        stride = max(1, len(order) // _FORMS_IN_A_MEAN)
        total, miss = torch.zeros_like(self._half), torch.zeros((), device=self._half.device)
        for position, index in enumerate(order):
            miss += self._step(index)
            if position % stride == 0:
                total += self._half
        return total / len(order[::stride]), float(miss)

    def _step(self, index: int) -> torch.Tensor:
        """Projects onto one block's equations, and returns the squared length of the projection."""
        block, count = self._blocks[index], len(self._blocks)
        residuals = block.targets - evaluate(self._half, block.rows)
        weights = block.weights(residuals)
        step = weighted_outer(block.rows, weights)
        step[-1, -1] = 0
        self._momentum.add_(step).mul_(math.exp(-self._tuning.damping / count))
        self._half.add_(step).add_(self._momentum, alpha=self._tuning.gain / count)
        return residuals @ weights

    def _back_off(self) -> None:
        """Too much momentum diverges."""
        self._half, self._momentum = self._means[-1].clone(), torch.zeros_like(self._momentum)
        self._tuning.lower_gain(2)
        self._tuning.least_miss *= 2
