"""A real model's states for the solver's benchmarks, collected once and kept."""

import time

from benchmarks.common import WORK, timed
from holdback.auditing.geometry.alignment import align_orthogonal
from holdback.auditing.geometry.ellipsoid import SolverOptions, fit_ellipsoid
from holdback.auditing.local.black_box import BlackBox, collect, lasting_basis, probe_rank
from holdback.auditing.local.truth import true_rows
from holdback.auditing.true_layer import read_last_layer
from holdback.core.option_groups import LoadOptions
from holdback.core.progress import SILENT, Progress
from holdback.model.opening import open_model

GOAL = 1e-2


def folder_of(name):
    return WORK / f"audit-states-{name.split('/')[-1]}"


def states_of(name, device="cpu"):
    """The samples, and the true layer in their coordinates. Collection resumes."""
    model = open_model(name, LoadOptions(device=device, dtype="float32"))
    layer = read_last_layer(model)
    box = BlackBox(model, layer.head, seed=0, logits=False)
    probe = probe_rank(box, width=layer.head.weight.shape[1], capped=False, progress=SILENT)
    folder = folder_of(name)
    subspace = lasting_basis(probe.linear.subspace, folder)
    truth = subspace.basis.T @ true_rows(layer, probe.tokens[subspace.columns], logits=False)
    return collect(box, probe.tokens, subspace, folder, SILENT), truth


def error_of(axes, truth):
    return None if axes is None else align_orthogonal(axes, truth).relative


def solve(samples, truth, device="cpu"):
    """Whitening included, and stopped by the solver's own estimate, at half the goal."""
    method = SolverOptions(tolerance=GOAL / 2, largest_direct_rank=0, device=device)
    start = time.monotonic()
    seconds, fit = timed(lambda: fit_ellipsoid(samples, method, progress=Progress(shown=True)))
    return {
        "samples": len(samples),
        "seconds": seconds,
        "wall_seconds": time.monotonic() - start,
        "passes": fit.rotation.passes,
        "estimated_error": fit.rotation.estimated_error,
        "error": error_of(fit.axes, truth),
    }
