"""The ellipsoid that the final norm puts the outputs on, which gives the layer up to a rotation."""

import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from holdback.auditing.geometry import costs
from holdback.auditing.geometry.arrays import Samples
from holdback.auditing.geometry.direct import solve_direct
from holdback.auditing.geometry.equations import (
    SAMPLES_PER_DIMENSION,
    Blocks,
    Equations,
    first_guess,
    in_blocks,
    whiten,
)
from holdback.auditing.geometry.held_out import HeldOut, Unseen
from holdback.auditing.geometry.kaczmarz import Fit, converge
from holdback.auditing.result import LEAK_ERROR, EllipsoidStatus, Rotation
from holdback.core.progress import SILENT, Progress
from holdback.core.stats import Floats
from holdback.model.devices import free_bytes

_LEAST_SAMPLES_PER_UNKNOWN = {"direct": 1.1, "iterative": 1.5}
_LEAST_HELD_OUT = 8
_REVISION = 2
"""Of the coordinates that a checkpoint is in."""
_SCRATCH = "holdback-blocks-"
_NO_FIT = 0.5
"""A held-out residual above this is that of points on no surface."""


@dataclass(frozen=True, kw_only=True)
class SolverOptions:
    tolerance: float = 3e-3
    """The iterative solver stops at this estimated error of the layer, or at the noise floor."""
    largest_direct_rank: int = 64
    device: str = "cpu"
    room: int | None = None
    """The bytes that equations may take in memory. The default is half of what is free."""


@dataclass(frozen=True)
class Ellipsoid:
    rotation: Rotation
    axes: Floats | None = None
    """[rank, rank]. The subspace's basis times this is the layer, up to a rotation, for states of length 1."""


def fit_ellipsoid(
    samples: Samples, method: SolverOptions | None = None, *, state: Path | None = None, progress: Progress = SILENT
) -> Ellipsoid:
    """`samples` hold `Subspace.coordinates`. With `state`, a folder for these samples alone, solving resumes."""
    method, rank = method or SolverOptions(), samples.rank
    direct, held_out = rank <= method.largest_direct_rank, min(costs.HELD_OUT, len(samples) // 10)
    failed = Rotation(status="too few samples", samples=len(samples), unknowns=costs.unknowns(rank))
    least = _LEAST_SAMPLES_PER_UNKNOWN["direct" if direct else "iterative"] * failed.unknowns
    if len(samples) - held_out < least or held_out < _LEAST_HELD_OUT:
        return Ellipsoid(failed)
    # float64, which whitening and the direct solver need, is not on every accelerator.
    device = torch.device(method.device if method.device.startswith("cuda") and not direct else "cpu")
    sample = samples.spread(SAMPLES_PER_DIMENSION * rank)
    frame = whiten(sample, device)
    if frame is None:
        return Ellipsoid(failed)
    shards, last = samples.split(held_out)
    unseen = Unseen(frame, last)
    equations = unseen.watching(frame.equations(shard, torch.float64 if direct else torch.float32) for shard in shards)
    if direct:
        fit = _fit_directly(equations, unseen)
    else:
        fit = _fit_iteratively(equations, first_guess(frame, sample), unseen, method, state, progress)
    return _conclude(fit, unseen.judge(), failed) if fit else Ellipsoid(failed)


def _fit_directly(equations: Iterable[Equations], unseen: Unseen) -> Fit | None:
    rows, targets = (torch.cat(parts).numpy() for parts in zip(*equations, strict=True))
    if unseen.mostly_copies:
        return None
    fit = solve_direct(rows, targets, zero_corner=True)
    if fit.form is None or fit.refit is None:
        return None
    return Fit(fit.form, unseen.judge().estimated_error(fit.form, fit.refit))


def _fit_iteratively(
    equations: Iterable[Equations],
    start: torch.Tensor,
    unseen: Unseen,
    method: SolverOptions,
    state: Path | None,
    progress: Progress,
) -> Fit | None:
    device = start.device
    for left_by_a_crash in state.glob(f"{_SCRATCH}*") if state else ():
        shutil.rmtree(left_by_a_crash)
    with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=state) as scratch:
        blocks = Blocks(device, free_bytes(device) // 2 if method.room is None else method.room, Path(scratch))
        for block in in_blocks(equations):
            blocks.append(block)
        if unseen.mostly_copies:
            return None
        checkpoint = state / f"solver-{_REVISION}-{blocks.equations}.safetensors" if state else None
        return converge(
            blocks, start, unseen.judge(), tolerance=method.tolerance, checkpoint=checkpoint, progress=progress
        )


def _conclude(fit: Fit, judge: HeldOut, counts: Rotation) -> Ellipsoid:
    residual, axes = judge.residual(fit.form), judge.axes(fit.form)
    rotation = replace(counts, passes=fit.passes, held_out_residual=residual)
    if axes is None or fit.estimated_error is None or fit.estimated_error > LEAK_ERROR or residual > _NO_FIT:
        status: EllipsoidStatus = "too noisy" if fit.settled else "not converged"
        return Ellipsoid(replace(rotation, status="no ellipsoid" if residual > _NO_FIT else status))
    ratio = float(np.linalg.cond(axes))
    return Ellipsoid(replace(rotation, status="found", estimated_error=fit.estimated_error, axis_ratio=ratio), axes)
