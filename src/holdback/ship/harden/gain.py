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

SAME_MODEL = 1e-5
"""A divergence, in nats per token, that only rounding explains."""
_MOST_CHUNK_TOKENS_ON_CPU = 128
"""Each chunk's logits are read several times, so with a small vocabulary they should stay in the nearest cache."""


@dataclass(frozen=True)
class _Share:
    """Both are None where there is no gain to have a share of."""

    mean: float | None = None
    interval: tuple[float, float] | None = None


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
        self.examples = examples
        self._teacher = teacher
        self._world = world
        self._cache = cache
        self._own = {row: examples[row] for row in world.share_of(range(len(examples)))}

    def score(self, name: str, weights: Weights) -> HeldOutScores:
        return self._cache.once(name, HeldOutScores, lambda: self._score(weights))

    def has_scored(self, name: str) -> bool:
        return self._cache.read(name, HeldOutScores) is not None

    @torch.no_grad()
    def _score(self, weights: Weights) -> HeldOutScores:
        architecture = weights.architecture
        # By row: the loss and the divergence over all of its tokens, and then over those of its answer.
        sums = torch.zeros(4, len(self.examples), dtype=torch.float64)
        if self._own:
            row_of_token, in_answer = self._places()
            with fast_matmul(architecture.device):
                by_token = torch.cat(list(self._by_token(weights)), 1).cpu().double()
            sums.index_add_(1, row_of_token, torch.cat([by_token, by_token * in_answer]))
        sums = torch.from_numpy(self._world.sum_arrays(sums.numpy()))
        if not sums.isfinite().all():
            raise not_finite(architecture.name, architecture.dtype)
        loss, divergence, answer_loss, answer_divergence = map(tuple, sums.tolist())
        return HeldOutScores(rows=Scores(loss, divergence), answers=Scores(answer_loss, answer_divergence))

    def _places(self) -> tuple[torch.Tensor, torch.Tensor]:
        """For each token that is predicted: its row, and whether it is part of the answer."""
        rows = []
        in_answer = []
        for row, example in self._own.items():
            for position in range(1, len(example.ids)):
                rows.append(row)
                in_answer.append(position >= example.answer_start)
        return torch.tensor(rows), torch.tensor(in_answer)

    def _by_token(self, weights: Weights) -> Iterator[torch.Tensor]:
        """The loss and the divergence of each token, a chunk at a time."""
        target = self._target
        if target is not None and self._teacher is not None and weights is self._teacher[0]:
            # The teacher's states are there already, and it does not diverge from itself.
            own = target
            target = None
        else:
            own = Teacher(read_head(weights.architecture, PartCache(0).shell(weights)), self._states(weights))
        ids = torch.tensor([token for each in self._own.values() for token in each.ids[1:]], device=own.states.device)
        step = own.head.chunk_tokens
        if own.states.is_cpu:
            step = min(step, _MOST_CHUNK_TOKENS_ON_CPU)
        for start in range(0, len(ids), step):
            chunk = slice(start, start + step)
            found = own.head.logits(own.states[chunk]).log_softmax(-1)
            loss = -found.gather(1, ids[chunk, None])[:, 0]
            divergence = torch.zeros_like(loss)
            if target is not None:
                wanted = target.head.logits(target.states[chunk]).log_softmax(-1)
                # In place, since each of these is as wide as the vocabulary.
                log_ratio = torch.sub(wanted, found, out=found)
                divergence = log_ratio.mul_(wanted.softmax(-1)).sum(-1)
            yield torch.stack([loss, divergence])

    @functools.cached_property
    def _target(self) -> Teacher | None:
        if self._teacher is None:
            return None
        weights, head = self._teacher
        return Teacher(head, self._states(weights))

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
        if self.tuned is None or self.sampled or not self._has_teacher:
            return "answers"
        on_prompts = self._gains(self.tuned, "rows") - self._gains(self.tuned, "answers")
        return "rows" if _is_clear(on_prompts) else "answers"

    @functools.cached_property
    def measure(self) -> GainMeasure:
        """The loss, unless the rows cannot show the fine-tune's gain in it."""
        if self.tuned is None or not self._has_teacher:
            return "loss"
        if self.sampled or not _is_clear(self._gains(self.tuned, self.tokens)):
            return "divergence"
        return "loss"

    @property
    def _has_teacher(self) -> bool:
        return any(self.base.rows.divergence)

    def loss(self, scores: HeldOutScores) -> float:
        return sum(scores.on(self.tokens).loss) / self._count

    def divergence(self, scores: HeldOutScores) -> float:
        return sum(scores.on(self.tokens).divergence) / self._count

    def of_prefix(self, layers: int, scores: HeldOutScores) -> PrefixGain:
        base_divergence = np.array(self.base.on(self.tokens).divergence)
        closed = _share(base_divergence - scores.on(self.tokens).divergence, base_divergence)
        kept = closed
        if self.tuned and self.measure == "loss":
            kept = _share(self._gains(scores, self.tokens), self._gains(self.tuned, self.tokens))
        on_answers = _Share()
        if self.tuned and self.tokens == "rows":
            tuned_gains = self._gains(self.tuned, "answers")
            if _is_clear(tuned_gains):
                on_answers = _share(self._gains(scores, "answers"), tuned_gains)
        return PrefixGain(
            layers=layers,
            loss=self.loss(scores),
            gain_kept=kept.mean,
            interval=kept.interval,
            divergence_closed=closed.mean,
            answer_gain_kept=on_answers.mean,
            answer_interval=on_answers.interval,
        )

    @property
    def _count(self) -> int:
        """The tokens that are scored. The first of a row is never predicted."""
        if self.tokens == "rows":
            return sum(len(each.ids) - 1 for each in self.examples)
        return sum(len(each.ids) - max(1, each.answer_start) for each in self.examples)

    def _gains(self, scores: HeldOutScores, tokens: ScoredTokens) -> Floats:
        return np.asarray(np.subtract(self.base.on(tokens).loss, scores.on(tokens).loss))


def benchmark_gains(base: RowScores, tuned: RowScores | None, hardened: RowScores) -> Iterator[BenchmarkGain]:
    for name, scored in hardened.items():
        before = np.array(base[name]["values"])
        after = np.array(scored["values"])
        kept = _Share()
        if tuned:
            tuned_gains = np.array(tuned[name]["values"]) - before
            if _is_clear(tuned_gains):
                kept = _share(after - before, tuned_gains)
        yield BenchmarkGain(
            name=name,
            metric=scored["metric"],
            rows=len(after),
            base=float(before.mean()),
            tuned=float(np.mean(tuned[name]["values"])) if tuned else None,
            hardened=float(after.mean()),
            gain_kept=kept.mean,
            interval=kept.interval,
        )


def _is_clear(gains: Floats) -> bool:
    """Whether the 95% interval of their mean is above zero."""
    return ratio_of_sums(gains, np.ones(len(gains))).interval()[0] > 0


def _share(parts: Floats, wholes: Floats) -> _Share:
    if wholes.sum() <= 0:
        return _Share()
    estimate = ratio_of_sums(parts, wholes)
    return _Share(estimate.mean, estimate.interval())
