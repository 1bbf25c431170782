"""Running the iterative solver until it is accurate, or gets no better."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from holdback.geometry.blocks import Blocks
from holdback.geometry.judge import Judge
from holdback.geometry.kaczmarz import Kaczmarz
from holdback.geometry.matmul import threads_left_to_blas
from holdback.run.progress import Progress
from holdback.stats import Floats

MOST_PASSES = 1000
_SECONDS_BETWEEN_SAVES = 20.0


@dataclass(frozen=True)
class Fit:
    form: Floats
    estimated_error: float | None
    passes: int = 0
    settled: bool = True


def converge(
    blocks: Blocks, start: torch.Tensor, judge: Judge, *, tolerance: float, checkpoint: Path | None, progress: Progress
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
