"""The ellipsoid solver beside the release's, on the same stored states of pythia-70m, which is 512 wide."""

import json
import os
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np


def solve(folder, tolerance):
    from holdback.auditing.geometry import ellipsoid
    from holdback.auditing.geometry.arrays import Samples

    options = getattr(ellipsoid, "SolverOptions", None) or ellipsoid.Method
    start = time.process_time()
    fit = ellipsoid.fit_ellipsoid(Samples(Path(folder)), options(tolerance=float(tolerance)))
    seconds = time.process_time() - start
    np.save(Path(folder, "axes.npy"), fit.axes)
    print(json.dumps({"seconds": seconds, "passes": fit.rotation.passes}))


def compare():
    # The measured process may have the release's holdback, which these do not fit.
    from benchmarks.audit_states import GOAL, error_of, folder_of, states_of
    from benchmarks.common import PYTHIA_70M, release_source, run_measured, step

    def measure(tolerance, **environment):
        truth, folder = states_of(PYTHIA_70M)[1], folder_of(PYTHIA_70M)
        with mock.patch.dict(os.environ, environment):
            _, peak, figures = run_measured("benchmarks.audit_solver_speed", folder, tolerance)
        return {**figures, "peak_gib": peak, "error": error_of(np.load(folder / "axes.npy"), truth)}

    before = step("audit-solver-release", lambda: measure(GOAL / 2, PYTHONPATH=str(release_source())))
    now = step("audit-solver-now", lambda: measure(before["error"]))
    print(f"{before['seconds'] / now['seconds']:.2f} times as fast")


if __name__ == "__main__":
    solve(*sys.argv[1:]) if sys.argv[1:] else compare()
