"""The rotation step on a black box: collecting states in resumable shards, and fitting their ellipsoid."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from holdback.errors import RunError
from holdback.geometry import costs
from holdback.geometry.arrays import Indices
from holdback.geometry.ellipsoid import Ellipsoid, SolverOptions, fit_ellipsoid
from holdback.geometry.samples import Samples
from holdback.geometry.subspace import Subspace
from holdback.last_layer.black_box import BlackBox
from holdback.last_layer.probing import Probe
from holdback.results.common import ModelSummary
from holdback.results.model_audit import RotationCost
from holdback.run.progress import Progress
from holdback.run.run import Run
from holdback.run.tensor_files import read_arrays, write_tensors

_SHARD = 8192


def rotation_cost(rank: int, model: ModelSummary) -> RotationCost:
    samples = costs.rotation_samples(rank)
    collecting = 2 * samples * sum(model.layer_parameters)
    return RotationCost(
        samples=samples, storage_bytes=4 * samples * rank, operations=collecting + costs.solver_operations(rank)
    )


def fit_rotation(box: BlackBox, probe: Probe, subspace: Subspace, run: Run) -> Ellipsoid:
    """The axes are in the coordinates of `subspace`."""
    state, progress = run.cache("rotation").keyed(box.identity, subspace.rank, subspace.columns).path, run.progress
    lasting = lasting_basis(subspace, state)
    samples = collect(box, probe.tokens, lasting, state, progress)
    progress.note(f"Fitting an ellipsoid of {costs.unknowns(subspace.rank):,} unknowns")
    fitted = fit_ellipsoid(samples, SolverOptions(device=box.device), state=state, progress=progress)
    return fitted if fitted.axes is None else replace(fitted, axes=subspace.basis.T @ lasting.basis @ fitted.axes)


def lasting_basis(subspace: Subspace, state: Path) -> Subspace:
    """With the basis that the stored samples are in. Another number of threads can turn a basis."""
    path = state / "basis.safetensors"
    if not path.exists():
        write_tensors(path, {"basis": subspace.basis})
    return replace(subspace, basis=np.asarray(read_arrays(path)["basis"], np.float64))


def collect(box: BlackBox, tokens: Indices, subspace: Subspace, state: Path, progress: Progress) -> Samples:
    """`tokens` are the columns that `subspace` was found on."""
    wanted, samples = costs.rotation_samples(subspace.rank), Samples(state)
    needed, free = 4 * subspace.rank * (wanted - len(samples)), shutil.disk_usage(state).free
    if needed > free:
        raise RunError(
            f"The rotation step needs {needed / 2**30:,.1f} GiB of disk, and {free / 2**30:,.1f} are free",
            "Give --out a folder on a larger disk, or leave out --full.",
        )
    with progress.bar(f"Collecting {wanted:,} output vectors", wanted) as advance:
        advance(len(samples))
        for shard in range(samples.shards, math.ceil(wanted / _SHARD)):
            vectors = box.ask_up_to_offset("rotation", shard, min(_SHARD, wanted - shard * _SHARD))
            samples.append(subspace.coordinates(vectors.at(tokens)).astype(np.float32))
            advance(len(vectors))
    return samples
