"""`audit` of real models: the width and the norm, and the last layer up to a rotation."""

import resource
import time

from benchmarks.common import PYTHIA_14M, PYTHIA_70M, WORK, parser, run_measured, run_part, step, timed
from holdback.auditing.geometry.alignment import align_orthogonal
from holdback.auditing.geometry.ellipsoid import SolverOptions, fit_ellipsoid
from holdback.auditing.local.black_box import BlackBox, collect, lasting_basis, probe_rank
from holdback.auditing.local.truth import true_rows
from holdback.auditing.true_layer import read_last_layer
from holdback.core.option_groups import LoadOptions
from holdback.core.progress import SILENT, Progress
from holdback.model.opening import open_model

MODELS = (PYTHIA_14M, PYTHIA_70M, "HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2", "openai-community/gpt2")


def audit(model, dtype):
    out = WORK / f"audit-{model.split('/')[-1]}-{dtype}"
    seconds, peak, result = run_measured("holdback", "audit", model, "--dtype", dtype, "--json", "--out", out)
    findings = result["model_findings"]
    return {
        **{name: result[name] for name in ("verdict", "hidden_size", "norm", "linear_error")},
        **{name: result["span"][name] for name in ("effective_rank", "gap", "rows")},
        **{name: findings["true_layer"][name] for name in ("tied", "share")},
        "reasons": findings["reasons"],
        "seconds": seconds,
        "peak_gib": peak,
    }


def widths():
    """The width and the norm of real models, from their log-probabilities alone."""
    flags = parser(widths.__doc__, data=False)
    flags.add_argument("models", nargs="*", default=MODELS)
    flags.add_argument("--dtype", default="float32")
    given = flags.parse_args()
    for name in given.models:
        step(f"audit-width-{name}-{given.dtype}", lambda name=name: audit(name, given.dtype))


LARGEST_ERROR = 1e-2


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
    """Whitening included, and stopped by the solver's own estimate, at half of `LARGEST_ERROR`."""
    method = SolverOptions(tolerance=LARGEST_ERROR / 2, largest_direct_rank=0, device=device)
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


def solved_rotation(model, device):
    start = time.monotonic()
    samples, truth = states_of(model, device)
    figures = {"wall_seconds_to_collect": time.monotonic() - start, **solve(samples, truth, device)}
    return {**figures, "peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def rotation():
    """A real model's last layer up to a rotation: the error, the time and the peak memory. It resumes."""
    flags = parser(rotation.__doc__, data=False)
    flags.add_argument("model")
    flags.add_argument("--device", default="cpu")
    given = flags.parse_args()
    step(f"audit-rotation-{given.model}-{given.device}", lambda: solved_rotation(given.model, given.device))


if __name__ == "__main__":
    run_part(__doc__, widths, rotation)
