"""Block Kaczmarz with momentum. A pass costs O(h⁴) time, and the design matrix is never formed.

A form S is kept as its half H, with S = H + Hᵀ. On a CPU, H is triangular, which halves the arithmetic of both.

Where bfloat16 is fast, this is iterative refinement: the residuals of an anchor form are worked out in float32 now
and then, and each step needs only the change since then, for which bfloat16 is exact enough.
"""

import itertools
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.linalg import blas

from holdback.auditing.geometry.equations import Blocks, emphases
from holdback.auditing.geometry.held_out import HeldOut
from holdback.core.progress import Progress
from holdback.core.stats import Floats
from holdback.core.tensor_files import read_arrays, write_tensors
from holdback.model.devices import has_native_bfloat16

_PANEL = 128


def evaluate(half: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """diag(Y S Yᵀ): the design matrix times the form, without the design matrix."""
    if not rows.is_cpu:
        return 2 * (rows @ half).mul_(rows).sum(1)
    # BLAS reads by columns, so it takes the transposes without a copy.
    mapped = blas.strmm(2.0, half.numpy().T, rows.numpy().T)
    return torch.from_numpy(mapped.T).mul_(rows).sum(1)


def weighted_outer(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The half of Yᵀ diag(w) Y: the design matrix's transpose times the weights."""
    if not rows.is_cpu:
        return rows.T @ (rows * (weights[:, None] / 2))
    # The symmetric product cannot take weights, but it can take their roots, one sign at a time.
    order, negative = weights.argsort(), int((weights < 0).sum())
    scaled = rows.index_select(0, order).mul_(weights[order].abs_().sqrt_()[:, None]).numpy()
    half = torch.zeros(rows.shape[1], rows.shape[1])
    for sign, part in ((-1.0, scaled[:negative]), (1.0, scaled[negative:])):
        if len(part):
            blas.ssyrk(sign, part.T, beta=1.0, c=half.numpy().T, overwrite_c=True)
    half.diagonal().mul_(0.5)
    return half


def has_fast_bfloat16(rows: torch.Tensor) -> bool:
    return rows.is_cpu and rows.shape[1] >= 2 * _PANEL and has_native_bfloat16(rows.device)


def evaluate_roughly(half: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """`evaluate` on bfloat16. Its error is in proportion to the form, so it suits a small change to one."""
    total = torch.zeros(len(rows))
    for panel in _panels(len(half)):
        mapped = rows[:, panel.start :] @ half[panel.start :, panel]
        total += mapped.float().mul_(rows[:, panel]).sum(1)
    return total.mul_(2)


def weighted_outer_roughly(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """`weighted_outer` of bfloat16 rows, in float32."""
    half, weighted = torch.zeros(rows.shape[1], rows.shape[1]), rows * weights.bfloat16()[:, None]
    for panel in _panels(len(half)):
        half[panel, : panel.stop] = weighted[:, panel].T @ rows[:, : panel.stop]
    half.tril_().diagonal().mul_(0.5)
    return half


def _panels(width: int) -> list[slice]:
    """There is no triangular product in bfloat16, but one panel at a time leaves most of the zeros out."""
    edges = [*range(0, width - _PANEL // 2, _PANEL), width]
    return [slice(*ends) for ends in itertools.pairwise(edges)]


@contextmanager
def threads_left_to_blas() -> Iterator[None]:
    """torch's idle threads spin, and would take the cores from those of SciPy's BLAS."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


_KEPT_MEANS = 4
_MOST_BACK_OFFS = 10
_CALM_GAIN = 0.5
_FORMS_IN_A_MEAN = 16
_PUSHES_IN_A_PASS = 64
_PASSES_PER_ANCHOR = 8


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
        self._mixed = has_fast_bfloat16(first.rows)
        self._anchor_at(start)
        (side, weight), (self._strongest, more) = emphases(len(start))
        self._emphasis = start.new_full((side, side), 1 + weight)
        self._emphasis[-self._strongest :, -self._strongest :] += more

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
        if self.passes % _PASSES_PER_ANCHOR == 1:
            self._anchor_at(self._half)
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
        tensors = {
            "half": self._half,
            "momentum": self._momentum,
            "means": torch.stack(self._means),
            "anchor": self._anchor,
        }
        arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
        write_tensors(path, {**arrays, "tuning": np.array(astuple(self._tuning)), "misses": np.array(self._misses)})

    def restore(self, path: Path) -> None:
        arrays = read_arrays(path)
        self._half, self._momentum, means = (
            torch.tensor(arrays[name], device=self._half.device) for name in ("half", "momentum", "means")
        )
        self._means, self._tuning = list(means), Tuning(*arrays["tuning"].tolist())
        self._misses = arrays["misses"].tolist()
        self._anchor_at(torch.tensor(arrays["anchor"], device=self._half.device))

    def _anchor_at(self, half: torch.Tensor) -> None:
        self._anchor = half.clone()
        self._anchor_residuals: dict[int, torch.Tensor] = {}

    def _sweep(self, order: list[int]) -> tuple[torch.Tensor, float]:
        """The mean of the form's half on the way, and the summed squares of the steps."""
        stride = max(1, len(order) // _FORMS_IN_A_MEAN)
        total, miss = torch.zeros_like(self._half), torch.zeros((), device=self._half.device)
        before, between = self._half.clone(), max(1, len(order) // _PUSHES_IN_A_PASS)
        for position, index in enumerate(order):
            miss += self._step(index)
            if position % between == between - 1 or position == len(order) - 1:
                self._push(self._half - before, (position % between + 1) / len(order))
                before.copy_(self._half)
            if position % stride == 0:
                total += self._half
        return total / len(order[::stride]), float(miss)

    def _step(self, index: int) -> torch.Tensor:
        """Projects onto one block's equations, and returns the squared length of the projection."""
        block = self._blocks[index]
        if self._mixed:
            if index not in self._anchor_residuals:
                self._anchor_residuals[index] = block.targets - evaluate(self._anchor, block.rows)
            rows, change = block.rows.bfloat16(), (self._half - self._anchor).bfloat16()
            residuals = self._anchor_residuals[index] - evaluate_roughly(change, rows)
        else:
            rows, residuals = block.rows, block.targets - evaluate(self._half, block.rows)
        weights = block.weights(residuals)
        step = (weighted_outer_roughly if self._mixed else weighted_outer)(rows, weights)
        if self._mixed:
            # The emphasis would magnify their rounding.
            strongest = slice(-self._strongest, None)
            step[strongest, strongest] = weighted_outer(block.rows[:, strongest], weights)
        step[-len(self._emphasis) :, -len(self._emphasis) :] *= self._emphasis
        step[-1, -1] = 0
        self._half += step
        return residuals @ weights

    def _push(self, steps: torch.Tensor, passes: float) -> None:
        """The momentum takes up the steps of this share of a pass, and moves the form."""
        self._momentum.add_(steps).mul_(math.exp(-self._tuning.damping * passes))
        self._half.add_(self._momentum, alpha=self._tuning.gain * passes)

    def _back_off(self) -> None:
        """Too much momentum diverges."""
        self._half, self._momentum = self._means[-1].clone(), torch.zeros_like(self._momentum)
        self._tuning.lower_gain(2)
        self._tuning.least_miss *= 2


MOST_PASSES = 1000
_SECONDS_BETWEEN_SAVES = 20.0


@dataclass(frozen=True)
class Fit:
    form: Floats
    estimated_error: float | None
    passes: int = 0
    settled: bool = True


def converge(
    blocks: Blocks,
    start: torch.Tensor,
    judge: HeldOut,
    *,
    tolerance: float,
    checkpoint: Path | None,
    progress: Progress,
) -> Fit:
    solver, saved = Kaczmarz(blocks, start), time.monotonic()
    if checkpoint and checkpoint.exists():
        solver.restore(checkpoint)
    with threads_left_to_blas():
        while True:
            # Judging is done on the CPU, and takes as long as several passes on a GPU.
            for _ in range(1 if start.is_cpu else 4):
                solver.run_pass()
            forms = solver.forms()
            # At the noise floor the passes wander about the answer, and their mean is the better.
            form = min(forms[-1], np.mean(forms, axis=0), key=judge.residual)
            error = judge.estimated_error(form, forms[0]) if solver.passes > len(forms) else None
            settled = (error is not None and error <= tolerance) or (solver.stalled and not solver.calm())
            if settled or solver.passes >= MOST_PASSES:
                return Fit(form, error, solver.passes, settled)
            if time.monotonic() - saved >= _SECONDS_BETWEEN_SAVES:
                if checkpoint:
                    solver.save(checkpoint)
                saved = time.monotonic()
                estimate = "there is no ellipsoid yet" if error is None else f"the layer's error is about {error:.1e}"
                progress.note(f"Pass {solver.passes}: {estimate}")
