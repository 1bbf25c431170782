"""A local model as an outsider meets it: asking for output vectors until their rank stops growing, then fitting
their ellipsoid.

They come a few token columns at a time, so that no table of the whole vocabulary is formed.
"""

import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from holdback.auditing.geometry import costs
from holdback.auditing.geometry.arrays import AnyFloats, Indices, Samples
from holdback.auditing.geometry.costs import linear_size
from holdback.auditing.geometry.ellipsoid import Ellipsoid, SolverOptions, fit_ellipsoid
from holdback.auditing.geometry.linear import LinearRecovery, Subspace, extend_layer, recover_linear, undo_soft_cap
from holdback.auditing.geometry.spectrum import CLEAR_RATIO
from holdback.auditing.result import RotationCost
from holdback.core.errors import RunError
from holdback.core.progress import Progress
from holdback.core.results import ModelSummary
from holdback.core.run import Run
from holdback.core.stats import Floats
from holdback.core.tensor_files import read_arrays, write_tensors
from holdback.model.head import Head
from holdback.model.opening import Model
from holdback.model.states import capture_states


@dataclass(frozen=True)
class Vectors:
    """One for each state that the head got. They are logits until `normalised`."""

    head: Head
    states: torch.Tensor
    normalisers: torch.Tensor | None = None

    def __len__(self) -> int:
        return len(self.states)

    @torch.no_grad()
    def normalised(self) -> "Vectors":
        sums = [
            self.head.logits(some).logsumexp(-1, keepdim=True) for some in self.states.split(self.head.chunk_tokens)
        ]
        return replace(self, normalisers=torch.cat(sums))

    @torch.no_grad()
    def at(self, tokens: NDArray[np.intp]) -> NDArray[np.float32]:
        head, chosen = self.head, torch.from_numpy(tokens).to(self.states.device)
        narrow = replace(head, weight=head.weight[chosen], bias=None if head.bias is None else head.bias[chosen])
        values = narrow.logits(self.states)
        return (values if self.normalisers is None else values - self.normalisers).cpu().numpy()

    def followed_by(self, more: "Vectors") -> "Vectors":
        states = torch.cat([self.states, more.states])
        if self.normalisers is None or more.normalisers is None:
            return Vectors(self.head, states)
        return Vectors(self.head, states, torch.cat([self.normalisers, more.normalisers]))


def vectors_after(model: Model, head: Head, prompts: list[list[int]]) -> Vectors:
    """The logits at each position but the first, whose states crowd together."""
    states = capture_states(model.weights, model.parts, prompts, ["head"])["head"]
    return Vectors(head, torch.cat([row[1:] for row in states]))


_PROMPT_TOKENS = 17


class BlackBox:
    """The prompts are random tokens, which spread the states far better than text does."""

    def __init__(self, model: Model, head: Head, *, seed: int, logits: bool) -> None:
        self._model, self._head, self._seed, self.logits = model, head, seed, logits
        self.device = str(model.architecture.device)
        self.tokens: Indices = np.random.default_rng(seed).permutation(len(head.weight))
        """The vocabulary in random order. A table of n columns has the first n."""
        known = min(len(model.tokenizer), model.architecture.vocabulary_size)
        self._ordinary = np.setdiff1d(np.arange(known), model.tokenizer.all_special_ids)

    @property
    def identity(self) -> str:
        """Black boxes with the same identity give the same vectors."""
        summary = self._model.summary
        return f"{summary.fingerprint} {summary.dtype} {self._seed} {self.logits} {len(self._ordinary)}"

    def continuing(self, prompts: list[list[int]]) -> Vectors:
        vectors = vectors_after(self._model, self._head, prompts)
        return vectors if self.logits else vectors.normalised()

    def ask(self, purpose: str, batch: int, count: int) -> Vectors:
        """At least `count` vectors. The same purpose and batch give the same prompts."""
        return self.continuing(self._prompts(purpose, batch, count))

    def ask_up_to_offset(self, purpose: str, batch: int, count: int) -> Vectors:
        """For a caller who subtracts each row's mean. It saves the softmax, which would cancel."""
        return vectors_after(self._model, self._head, self._prompts(purpose, batch, count))

    def _prompts(self, purpose: str, batch: int, count: int) -> list[list[int]]:
        random = np.random.default_rng([self._seed, batch, *purpose.encode()])
        length = self._model.row_limit(_PROMPT_TOKENS)
        prompts: list[list[int]] = random.choice(self._ordinary, (math.ceil(count / (length - 1)), length)).tolist()
        return prompts


_FIRST_SIZE = 64
_CHUNK_TOKENS = 4096


@dataclass(frozen=True)
class ProbedOutputs:
    vectors: Vectors
    tokens: Indices
    """The columns of `table`."""
    table: AnyFloats
    linear: LinearRecovery

    def layer(self, subspace: Subspace, tokens: Indices) -> Iterator[Floats]:
        """The layer's rows for any tokens, in the subspace's coordinates, a chunk at a time."""
        rows = self.linear.rows
        level = subspace.levelled(self.table[rows])
        chunks = np.array_split(tokens, len(tokens) // _CHUNK_TOKENS + 1)
        outputs = (level(self.vectors.at(chunk)[rows]) for chunk in chunks)
        return extend_layer(subspace.coordinates(self.table[rows]), outputs)


def probe_rank(box: BlackBox, *, width: int, capped: bool, progress: Progress) -> ProbedOutputs:
    """Doubles the table until two sizes in a row give one rank, or a larger one could show no more.

    The true `width` and `capped` only save time: the one says when to give up, and the other whether to try
    undoing a soft cap, which an outsider would try on every model.
    """
    most = linear_size(width) + _FIRST_SIZE
    vectors, size, before = box.ask("rank", 0, _FIRST_SIZE), _FIRST_SIZE, None
    while True:
        progress.note(f"Looking for a gap in {size:,} output vectors")
        if len(vectors) < size:
            vectors = vectors.followed_by(box.ask("rank", size, size - len(vectors)))
        table = vectors.at(box.tokens[:size])
        linear = recover_linear(table, logits=box.logits, device=box.device)
        if capped and (linear.rank or size >= most):
            linear = undo_soft_cap(table, linear, logits=box.logits, device=box.device)
        if size >= most or (_clear(linear) and linear.rank == before):
            return ProbedOutputs(vectors, box.tokens[:size], table, linear)
        before = linear.rank
        size = min(most, max(size + _FIRST_SIZE, linear_size(before)) if before and _clear(linear) else 2 * size)


def _clear(linear: LinearRecovery) -> bool:
    """A few strong directions can pass for the whole span in a small table, but not with so wide a gap."""
    return linear.gap is not None and linear.gap.ratio >= CLEAR_RATIO


_SHARD = 8192


def rotation_cost(rank: int, model: ModelSummary) -> RotationCost:
    samples = costs.rotation_samples(rank)
    collecting = 2 * samples * sum(model.layer_parameters)
    return RotationCost(
        samples=samples, storage_bytes=4 * samples * rank, operations=collecting + costs.solver_operations(rank)
    )


def fit_rotation(box: BlackBox, probe: ProbedOutputs, subspace: Subspace, run: Run) -> Ellipsoid:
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
