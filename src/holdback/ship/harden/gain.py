"""How much of a fine-tune's gain over its base another model keeps, on held-out rows and on benchmarks."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from holdback.core.cache import Cache
from holdback.core.process_group import ProcessGroup
from holdback.core.stats import Floats, ratio_of_sums
from holdback.data import Example
from holdback.decide.lm_eval import RowScores
from holdback.model.check import not_finite
from holdback.model.devices import fast_matmul
from holdback.model.head import Head, read_head
from holdback.model.states import capture_states
from holdback.model.stitching import PartCache
from holdback.model.weights import Weights
from holdback.ship.harden.result import BenchmarkGain, GainMeasure, PrefixGain, ScoredTokens
from holdback.training.head_loss import Teacher

_Share = tuple[float | None, tuple[float, float] | None]
SAME_MODEL = 1e-5
"""A divergence, in nats per token, that only rounding explains."""


@dataclass(frozen=True)
class Scores:
    """Sums over each row's tokens. The divergence is from the teacher, and zero without one."""

    loss: tuple[float, ...]
    divergence: tuple[float, ...]


@dataclass(frozen=True)
class HeldOutScores:
    rows: Scores
    answers: Scores

    def on(self, tokens: ScoredTokens) -> Scores:
        return self.rows if tokens == "rows" else self.answers


class HeldOutScorer:
    """Each process takes its share of the rows, and holds one layer at a time."""

    def __init__(
        self, examples: Sequence[Example], teacher: tuple[Weights, Head] | None, world: ProcessGroup, cache: Cache
    ) -> None:
        self.examples, self._teacher, self._world, self._cache = examples, teacher, world, cache
        self._own = {row: examples[row] for row in world.share_of(range(len(examples)))}

    def score(self, name: str, weights: Weights) -> HeldOutScores:
        return self._cache.once(name, HeldOutScores, lambda: self._score(weights))

    def has_scored(self, name: str) -> bool:
        return self._cache.read(name, HeldOutScores) is not None

    @torch.no_grad()
    def _score(self, weights: Weights) -> HeldOutScores:
        architecture, sums = weights.architecture, torch.zeros(4, len(self.examples), dtype=torch.float64)
        if self._own:
            places = [
                (row, at >= each.answer_start) for row, each in self._own.items() for at in range(1, len(each.ids))
            ]
            owners, in_answer = torch.tensor(places).T
            with fast_matmul(architecture.device):
                by_token = torch.cat(list(self._by_token(weights)), 1).cpu().double()
            sums.index_add_(1, owners, torch.cat([by_token, by_token * in_answer]))
        sums = torch.from_numpy(self._world.sum_arrays(sums.numpy()))
        if not sums.isfinite().all():
            raise not_finite(architecture.name, architecture.dtype)
        return HeldOutScores(*(Scores(*map(tuple, half.tolist())) for half in sums.split(2)))

    def _by_token(self, weights: Weights) -> Iterator[torch.Tensor]:
        target = self._target
        if target is not None and self._teacher is not None and weights is self._teacher[0]:
            own, target = target, None
        else:
            own = Teacher(read_head(weights.architecture, PartCache(0).shell(weights)), self._states(weights))
        ids = torch.tensor([token for each in self._own.values() for token in each.ids[1:]], device=own.states.device)
        for start in range(0, len(ids), own.head.chunk_tokens):
            chunk = slice(start, start + own.head.chunk_tokens)
            found = own.head.logits(own.states[chunk]).log_softmax(-1)
            loss = -found.gather(1, ids[chunk, None])[:, 0]
            divergence = torch.zeros_like(loss)
            if target is not None:
                wanted = target.head.logits(target.states[chunk]).log_softmax(-1)
                divergence = torch.sub(wanted, found, out=found).mul_(wanted.softmax(-1)).sum(-1)
            yield torch.stack([loss, divergence])

    @functools.cached_property
    def _target(self) -> Teacher | None:
        return self._teacher and Teacher(self._teacher[1], self._states(self._teacher[0]))

    def _states(self, weights: Weights) -> torch.Tensor:
        states = capture_states(weights, PartCache(0), [each.ids for each in self._own.values()], ["head"])["head"]
        return torch.cat([row[:-1] for row in states])


@dataclass(frozen=True)
class Gain:
    examples: Sequence[Example]
    base: HeldOutScores
    tuned: HeldOutScores | None
    sampled: bool
    """On the fine-tune's own text the loss is the divergence plus noise."""

    @functools.cached_property
    def tokens(self) -> ScoredTokens:
        """Prompts count if the fine-tune learnt them too. One that was tuned on answers alone often loses on them."""
        if self.tuned is None or self.sampled or not any(self.base.rows.divergence):
            return "answers"
        return "rows" if _is_clear(self._gains(self.tuned, "rows") - self._gains(self.tuned, "answers")) else "answers"

    @functools.cached_property
    def measure(self) -> GainMeasure:
        if self.tuned is None or not any(self.base.rows.divergence):
            return "loss"
        return "loss" if not self.sampled and _is_clear(self._gains(self.tuned, self.tokens)) else "divergence"

    def loss(self, scores: HeldOutScores) -> float:
        return sum(scores.on(self.tokens).loss) / self._count

    def divergence(self, scores: HeldOutScores) -> float:
        return sum(scores.on(self.tokens).divergence) / self._count

    def of_prefix(self, layers: int, scores: HeldOutScores) -> PrefixGain:
        apart = np.array(self.base.on(self.tokens).divergence)
        closed = kept = _share(apart - scores.on(self.tokens).divergence, apart)
        if self.tuned and self.measure == "loss":
            kept = _share(self._gains(scores, self.tokens), self._gains(self.tuned, self.tokens))
        on_answers: _Share = None, None
        if self.tuned and self.tokens == "rows" and _is_clear(whole := self._gains(self.tuned, "answers")):
            on_answers = _share(self._gains(scores, "answers"), whole)
        return PrefixGain(
            layers=layers,
            loss=self.loss(scores),
            gain_kept=kept[0],
            interval=kept[1],
            divergence_closed=closed[0],
            answer_gain_kept=on_answers[0],
            answer_interval=on_answers[1],
        )

    @property
    def _count(self) -> int:
        return sum(len(each.ids) - max(1, each.answer_start * (self.tokens == "answers")) for each in self.examples)

    def _gains(self, scores: HeldOutScores, tokens: ScoredTokens) -> Floats:
        return np.asarray(np.subtract(self.base.on(tokens).loss, scores.on(tokens).loss))


def benchmark_gains(base: RowScores, tuned: RowScores | None, hardened: RowScores) -> Iterator[BenchmarkGain]:
    for name, scored in hardened.items():
        before, after = np.array(base[name]["values"]), np.array(scored["values"])
        gain = np.array(tuned[name]["values"]) - before if tuned else np.zeros(1)
        kept, interval = _share(after - before, gain) if _is_clear(gain) else (None, None)
        yield BenchmarkGain(
            name=name,
            metric=scored["metric"],
            rows=len(after),
            base=float(before.mean()),
            tuned=float(np.mean(tuned[name]["values"])) if tuned else None,
            hardened=float(after.mean()),
            gain_kept=kept,
            interval=interval,
        )


def _is_clear(gains: Floats) -> bool:
    return ratio_of_sums(gains, np.ones(len(gains))).interval()[0] > 0


def _share(parts: Floats, wholes: Floats) -> _Share:
    if wholes.sum() <= 0:
        return None, None
    estimate = ratio_of_sums(parts, wholes)
    return estimate.mean, estimate.interval()
