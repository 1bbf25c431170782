"""Scoring many variants of a model at once, with each layer's weights in memory once.

Variants that begin with the same parts share that work. The prefixes of one seed, for example, share their
random layers, which saves almost half of a full curve. Rows that begin with the same tokens, as chats do with their
system prompt, share the matrix products for those.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, dataclass

import numpy as np
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from holdback.core.progress import Advance
from holdback.core.stats import Floats
from holdback.model import replay
from holdback.model.batches import Batch, Row, make_batches
from holdback.model.devices import fast_matmul
from holdback.model.head import Head, read_head
from holdback.model.stitching import PartCache, StitchedModel
from holdback.model.weights import Weights

STATE_BYTES = 384 * 2**20
"""The most memory that hidden states take. More rows or variants than fit are done in further passes."""
_SHORT_PASS_TOKENS = 2048


@dataclass(frozen=True)
class RowScores:
    """Sums over each row's tokens. The last two compare with a reference, and are zero without one."""

    loss: Floats
    divergence: Floats
    agreement: Floats

    @classmethod
    def zeros(cls, rows: int) -> "RowScores":
        return cls(np.zeros(rows), np.zeros(rows), np.zeros(rows))

    def followed_by(self, more: "RowScores") -> "RowScores":
        return RowScores(*(np.concatenate(pair) for pair in zip(astuple(self), astuple(more), strict=True)))


@dataclass(frozen=True)
class Prediction:
    """A model's next-token distributions, kept as what its head gets: [scored tokens, width]."""

    head: Head
    states: torch.Tensor


class KeptStates:
    """What the heads of a few models got, so that a later call with the same batches need not run their layers."""

    def __init__(self, *stitched_models: StitchedModel) -> None:
        self._states: dict[StitchedModel, dict[bytes, torch.Tensor]] = {each: {} for each in stitched_models}
        self._room = STATE_BYTES // 3

    def get(self, stitched: StitchedModel, batches: Sequence[Batch]) -> list[torch.Tensor] | None:
        own, keys = self._states.get(stitched, {}), [self._key(batch) for batch in batches]
        return [own[key] for key in keys] if all(key in own for key in keys) else None

    def offer(self, stitched: StitchedModel, batches: Sequence[Batch], states: Sequence[torch.Tensor]) -> None:
        if stitched in self._states and (size := sum(each.nbytes for each in states)) <= self._room:
            self._room -= size
            self._states[stitched].update(zip(map(self._key, batches), states, strict=True))

    @staticmethod
    def _key(batch: Batch) -> bytes:
        return batch.lengths.cpu().numpy().tobytes() + batch.ids.cpu().numpy().tobytes()


def scored_tokens(rows: Sequence[Row]) -> Floats:
    return np.array([len(row) - 1 for row in rows], dtype=np.float64)


@torch.no_grad()
def score_models(
    stitched_models: Sequence[StitchedModel],
    rows: Sequence[Row],
    parts: PartCache,
    *,
    reference: StitchedModel | None = None,
    kept: KeptStates | None = None,
    advance: Advance = lambda _: None,
) -> dict[StitchedModel, RowScores]:
    """Each model's loss and, given a reference, KL(reference ‖ model). Advances by one per model and row."""
    distinct = list(dict.fromkeys([reference, *stitched_models] if reference else stitched_models))
    scores = {stitched: RowScores.zeros(len(rows)) for stitched in distinct}
    architecture = distinct[0].shell.architecture
    batches = make_batches(rows, architecture.device)
    state_tokens = STATE_BYTES // (architecture.width * architecture.dtype.itemsize)
    group_size = len(distinct) if reference else max(1, state_tokens // max(b.ids.numel() for b in batches))
    for start in range(0, len(distinct), group_size):
        group = distinct[start : start + group_size]
        for some in _passes(batches, state_tokens // len(group), parts):
            target = None
            with fast_matmul(architecture.device):
                for predictions in _predict(group, some, parts, kept or KeptStates(), advance):
                    target = predictions.get(reference, target) if reference else None
                    models = [(scores[stitched], own) for stitched, own in predictions.items()]
                    _add_scores(models, some, target, share_contexts=True)
                    del predictions, models
    return scores


def add_scores(scores: RowScores, batches: Sequence[Batch], prediction: Prediction, target: Prediction | None) -> None:
    """Add these batches' rows to `scores`, never holding more than a chunk of logits."""
    _add_scores([(scores, prediction)], batches, target, share_contexts=False)


@torch.no_grad()
def _add_scores(
    models: Sequence[tuple[RowScores, Prediction]],
    batches: Sequence[Batch],
    target: Prediction | None,
    *,
    share_contexts: bool,
) -> None:
    """The target's distributions are formed once for all the models.

    No chunk spans two batches, so that a score does not depend on how many batches a pass holds.
    """
    offset, step = 0, models[0][1].head.chunk_tokens
    for batch in batches:
        rows, next_ids = np.repeat(batch.rows, batch.lengths.cpu().numpy() - 1), batch.next_ids[batch.scored]
        each = torch.arange(len(rows), device=next_ids.device)
        first, context = _contexts(batch, batch.scored) if share_contexts else (each, each)
        for start in range(0, len(first), step):
            chunk, tokens = first[start : start + step] + offset, each[(context >= start) & (context < start + step)]
            own_row, owners = context[tokens] - start, rows[tokens.cpu().numpy()]
            if target is not None:
                wanted = target.head.logits(target.states[chunk]).log_softmax(-1)
                chances, likeliest = wanted.exp(), wanted.max(-1).indices
            for scores, prediction in models:
                is_target = prediction is target
                own = wanted if is_target else prediction.head.logits(prediction.states[chunk]).log_softmax(-1)
                sums = [(scores.loss, -own[own_row, next_ids[tokens]])]
                if target is not None and not is_target:
                    sums.append((scores.agreement, (own.max(-1).indices == likeliest)[own_row]))
                    sums.append((scores.divergence, torch.sub(wanted, own, out=own).mul_(chances).sum(-1)[own_row]))
                for total, values in sums:
                    np.add.at(total, owners, values.cpu().double().numpy())
        offset += len(rows)


def _contexts(batch: Batch, among: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens with the same tokens before them have one state. The first of each such kind, and each token's kind.

    `among` marks a beginning of each row, and the tokens are counted as in `ids[among]`.
    """
    known: dict[tuple[int, int], int] = {}
    first: list[int] = []
    kinds: list[int] = []
    for row, length in zip(batch.ids.tolist(), among.sum(1).tolist(), strict=True):
        kind = -1
        for token in row[:length]:
            if (kind := known.setdefault((kind, token), len(known))) == len(first):
                first.append(len(kinds))
            kinds.append(kind)
    return torch.tensor(first, device=among.device), torch.tensor(kinds, device=among.device)


class _SharedProducts:
    """Lets a layer's linear maps skip a batch's padding and its repeated contexts."""

    def __init__(self, batch: Batch) -> None:
        first, kinds = _contexts(batch, batch.real)
        self._shape, self._first = batch.ids.shape, batch.real.flatten().nonzero()[first, 0]
        self._kinds = torch.zeros_like(batch.ids).index_put_((batch.real,), kinds)
        # In a square batch, rows could not be told from positions.
        self._pays = len(first) < 0.85 * batch.ids.numel() and len(set(self._shape)) == 2

    @contextmanager
    def within(self, layer: nn.Module) -> Iterator[None]:
        shortened: set[nn.Module] = set()

        def before(linear: nn.Module, args: tuple[torch.Tensor, ...]) -> torch.Tensor | None:
            if len(args) != 1 or args[0].shape[:-1] != self._shape:
                return None
            shortened.add(linear)
            return args[0].flatten(0, 1).index_select(0, self._first)

        def after(linear: nn.Module, _args: object, output: torch.Tensor) -> torch.Tensor | None:
            if linear not in shortened:
                return None
            shortened.remove(linear)
            return nn.functional.embedding(self._kinds, output)

        with ExitStack() as hooks:
            for linear in (each for each in layer.modules() if self._pays and type(each) in (nn.Linear, Conv1D)):
                hooks.enter_context(linear.register_forward_pre_hook(before))
                hooks.enter_context(linear.register_forward_hook(after))
            yield


def _passes(batches: Sequence[Batch], most_tokens: int, parts: PartCache) -> Iterator[list[Batch]]:
    """A long pass is worth its memory only where each pass must read or draw some parts again."""
    some: list[Batch] = []
    for batch in batches:
        tokens = min(most_tokens, _SHORT_PASS_TOKENS) if parts.holds_all else most_tokens
        if some and sum(other.ids.numel() for other in [*some, batch]) > tokens:
            yield some
            some = []
        some.append(batch)
    yield some


@dataclass
class _Branch:
    """Models that have had the same parts so far, and each batch's state."""

    stitched_models: list[StitchedModel]
    streams: list[replay.Stream]

    def part_ways(self, index: int) -> Iterator[tuple[Weights | None, "_Branch"]]:
        ways: dict[Weights | None, list[StitchedModel]] = {}
        for stitched in self.stitched_models:
            # A base may have fewer layers than the others.
            ways.setdefault(stitched.layers[index] if index < len(stitched.layers) else None, []).append(stitched)
        for position, (weights, stitched_models) in enumerate(ways.items()):
            yield weights, _Branch(stitched_models, [s.fork() for s in self.streams] if position else self.streams)


def _predict(
    stitched_models: Sequence[StitchedModel],
    batches: Sequence[Batch],
    parts: PartCache,
    kept: KeptStates,
    advance: Advance,
) -> Iterator[dict[StitchedModel, Prediction]]:
    """The models of one shell at a time, beginning with the first model's."""
    work = len(stitched_models) * sum(len(batch.rows) for batch in batches)
    known = {stitched: found for stitched in stitched_models if (found := kept.get(stitched, batches))}
    unknown = [stitched for stitched in stitched_models if stitched not in known]
    branches = [
        _Branch([stitched for stitched in unknown if stitched.shell == weights], _enter(weights, batches, parts))
        for weights in dict.fromkeys(stitched.shell for stitched in unknown)
    ]
    depth = max(len(stitched.layers) for stitched in stitched_models)
    shared = [_SharedProducts(batch) for batch in batches]
    for index in range(depth):
        ways = [way for branch in branches for way in branch.part_ways(index)]
        branches = [branch for _, branch in ways]
        for weights in dict.fromkeys(weights for weights, _ in ways if weights is not None):
            layer = parts.layer(weights, index)
            for position, products in enumerate(shared):
                with products.within(layer):
                    for stream in (branch.streams[position] for chosen, branch in ways if chosen == weights):
                        stream.step(index, layer)
            del layer
        advance(0.7 * work / depth)
    for weights in dict.fromkeys(stitched.shell for stitched in stitched_models):
        shell = parts.shell(weights)
        head = read_head(weights.architecture, shell)
        states = {stitched: own for stitched, own in known.items() if stitched.shell == weights}
        for branch in (branch for branch in branches if branch.stitched_models[0].shell == weights):
            states[branch.stitched_models[0]] = own = [
                replay.leave(weights.architecture, shell, batch.ids, stream.hidden)[batch.scored]
                for batch, stream in zip(batches, branch.streams, strict=True)
            ]
            branch.streams.clear()
            kept.offer(branch.stitched_models[0], batches, own)
        yield {stitched: Prediction(head, torch.cat(own)) for stitched, own in states.items()}
        advance(0.3 * work * len(states) / len(stitched_models))
        del shell, head, states


def _enter(weights: Weights, batches: Sequence[Batch], parts: PartCache) -> list[replay.Stream]:
    shell = parts.shell(weights)
    return [replay.enter(weights.architecture, shell, batch.ids) for batch in batches]
