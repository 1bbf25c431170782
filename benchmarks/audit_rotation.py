"""A real model's last layer up to a rotation: the error, the time and the peak memory. It resumes."""

import resource
import runpy
import sys
import time

import numpy as np
import torch

from benchmarks.audit_states import GOAL, error_of, solve, states_of
from benchmarks.common import parser, step, timed
from holdback.auditing.geometry.equations import SAMPLES_PER_DIMENSION, whiten
from holdback.auditing.geometry.held_out import HeldOut


def rotation(model, device):
    start = time.monotonic()
    samples, truth = states_of(model, device)
    figures = {"wall_seconds_to_collect": time.monotonic() - start, **solve(samples, truth, device)}
    return {**figures, "peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def rival(model, path, most_seconds):
    """It gets the whitened samples for nothing, and is stopped by the true error, which costs it no time."""
    samples, truth = states_of(model)
    frame = whiten(samples.spread(SAMPLES_PER_DIMENSION * samples.rank), torch.device("cpu"))
    rows = np.concatenate([frame.equations(shard, torch.float32)[0].numpy() for shard in samples])
    rows /= rows[:, -1:].copy()
    np.random.default_rng(0).shuffle(rows)
    judge, forms = HeldOut(rows[:0], rows[:0], frame.backward()), runpy.run_path(path)["fit"](rows, 10**6)
    total, passes, error = 0.0, 0, None
    while total < most_seconds and (error is None or error > GOAL):
        seconds, form = timed(lambda: next(forms))
        total, passes, error = total + seconds, passes + 1, error_of(judge.axes(form), truth)
        print(f"pass {passes}, {total:.0f} s: {error}", file=sys.stderr)
    return {"seconds": total, "passes": passes, "error": error}


if __name__ == "__main__":
    flags = parser(__doc__, data=False)
    flags.add_argument("model")
    flags.add_argument("--device", default="cpu")
    flags.add_argument(
        "--rival", help="time this instead: a Python file whose fit(rows, passes) yields each pass's form"
    )
    flags.add_argument("--most-seconds", type=float, default=3600, help="stop the rival here")
    given = flags.parse_args()
    if given.rival:
        step(f"audit-rival-{given.model}", lambda: rival(given.model, given.rival, given.most_seconds))
    else:
        step(f"audit-rotation-{given.model}-{given.device}", lambda: rotation(given.model, given.device))
