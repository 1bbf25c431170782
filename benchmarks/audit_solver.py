"""The ellipsoid solver beside two dense ones, its growth with the width, and the speed of its products."""

import multiprocessing
import resource

import numpy as np
import torch
from scipy.linalg import cho_factor, cho_solve

from benchmarks.audit_states import error_of, solve, states_of
from benchmarks.common import PYTHIA_14M, parser, step, timed
from holdback.auditing.geometry.arrays import Samples
from holdback.auditing.geometry.costs import rotation_samples
from holdback.auditing.geometry.direct import design_matrix, form_of
from holdback.auditing.geometry.equations import whiten
from holdback.auditing.geometry.held_out import HeldOut
from holdback.auditing.geometry.kaczmarz import evaluate, weighted_outer
from holdback.papers.toys import OneLayer, rms_normalised

WIDTHS = (64, 128, 256, 512)


def by_cholesky(rows, targets):
    """In float32, which is accurate enough here and twice as fast."""
    normal, wanted = 0, 0
    for at in range(0, len(rows), 8192):
        design = design_matrix(rows[at : at + 8192].astype(np.float32))[:, :-1]
        normal, wanted = normal + design.T @ design, wanted + design.T @ targets[at : at + 8192].astype(np.float32)
    return cho_solve(cho_factor(normal, overwrite_a=True, check_finite=False), wanted)


def by_lstsq(rows, targets, most_seconds):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (most_seconds, most_seconds))
    np.linalg.lstsq(design_matrix(rows)[:, :-1], targets, rcond=None)


def dense(patience):
    samples, truth = states_of(PYTHIA_14M)
    ours, points = solve(samples, truth), np.concatenate(list(samples))
    frame = whiten(points, torch.device("cpu"))
    rows, targets = (tensor.numpy() for tensor in frame.equations(points, torch.float64))
    cholesky_seconds, solution = timed(lambda: by_cholesky(rows, targets))
    axes = HeldOut(rows, targets, frame.backward()).axes(form_of(solution, rows.shape[1]))
    child = multiprocessing.get_context("fork").Process(
        target=by_lstsq, args=(rows, targets, round(patience * ours["seconds"]))
    )
    lstsq_seconds, _ = timed(lambda: (child.start(), child.join()))
    return {
        **ours,
        "cholesky_seconds": cholesky_seconds,
        "cholesky_error": error_of(axes, truth),
        "cholesky_ratio": cholesky_seconds / ours["seconds"],
        "lstsq_seconds": lstsq_seconds,
        "lstsq_finished": child.exitcode == 0,
        "lstsq_ratio": lstsq_seconds / ours["seconds"],
    }


def on_toy(width):
    random, samples = np.random.default_rng(0), Samples()
    toy = OneLayer.draw(random, width)
    truth = np.linalg.qr(toy.head, mode="r")
    while (missing := rotation_samples(width) - len(samples)) > 0:
        samples.append((rms_normalised(toy.inputs(random, min(missing, 8192))) @ truth.T).astype(np.float32))
    return solve(samples, truth)


def growth():
    runs = [on_toy(width) for width in WIDTHS]
    seconds = [run["seconds"] for run in runs]
    return {
        "runs": dict(zip(WIDTHS, runs, strict=True)),
        "exponent": np.polyfit(np.log(WIDTHS), np.log(seconds), 1)[0],
        "last_exponent": np.log2(seconds[-1] / seconds[-2]),
    }


def products(width=577, rows=512, repeats=200):
    """GFLOP/s of the arithmetic really done, which is half that of the same products without their symmetry."""
    block, half, weights = torch.randn(rows, width), torch.randn(width, width).tril(), torch.randn(rows)
    square = np.ones((2048, 2048), np.float32)

    def rate(function, operations, count):
        return max(count * operations / timed(lambda: [function() is None for _ in range(count)])[0] for _ in range(3))

    machine = rate(lambda: square @ square, 2 * 2048**3, 4)
    ours = rate(lambda: (evaluate(half, block), weighted_outer(block, weights)), 2 * rows * width**2, repeats)
    return {"machine": machine / 1e9, "ours": ours / 1e9, "share": ours / machine}


if __name__ == "__main__":
    flags = parser(__doc__, data=False)
    flags.add_argument("--patience", type=float, default=100, help="stop lstsq at this many times the solver's time")
    arguments = flags.parse_args()
    step("audit-products", products)
    step("audit-growth", growth)
    step("audit-dense", lambda: dense(arguments.patience))
