"""EX-Priv's resilience score RS, the model's loss when some layers are drawn at random, and its rule: the smallest
prefix with RS ≥ (1 − ε) · RS(full).

The data is looked at a fixed number of times, each twice as large as the last. The error rate is divided
in advance among every look and every prefix, so stopping at the first clear answer does not raise it.
A prefix of n layers gets 1 / (n (n + 1)) of it: the shares add up to less than one, and short prefixes matter most.
On very few rows Student's interval is too narrow for skewed losses, so those looks get a tiny share, and settle only
what is far from the threshold.

Reading also stops once the rows that are left are unlikely to make the choice clear, as when the seeds disagree. It is
then too close to call, which is never an error, so giving up cannot raise the error rate.
"""

import itertools
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
import torch

from holdback.core.cache import Cache
from holdback.core.progress import Advance, Progress
from holdback.core.stats import Estimate, Floats, ratio_of_sums, ratio_over_seeds
from holdback.core.words import layer_ranges, name_layers
from holdback.decide.plan.result import Choice
from holdback.model.batches import Row
from holdback.model.check import not_finite
from holdback.model.devices import has_native_bfloat16
from holdback.model.opening import Model
from holdback.model.scoring import KeptStates, score_models, scored_tokens
from holdback.model.stitching import StitchedModel
from holdback.model.weights import RandomInit

Variant = tuple[int, ...] | Literal["full"]
"""The random layers. The empty tuple is the victim; "full" is a wholly fresh model, shell included."""

VICTIM: Variant = ()
FULL: Variant = "full"

_EXACT_ROWS = 32
_HARMLESS_CHANGE = 0.002
"""In the loss per token. It is far below the error of a score on any number of rows that a plan reads by default."""


class Resilience:
    """Losses per seed and row, measured once and kept in the run folder until the plan is done."""

    def __init__(
        self,
        model: Model,
        rows: Sequence[Row],
        looks: Sequence[int],
        seeds: Sequence[int],
        cache: Cache,
        progress: Progress,
    ) -> None:
        self._model, self._rows, self._seeds = model, rows, seeds
        self._progress = progress
        architecture = model.architecture
        in_float32_by_default = model.options.dtype == "auto" and architecture.dtype == torch.float32
        self._may_lower = in_float32_by_default and has_native_bfloat16(architecture.device)
        self._unmoved: dict[Variant, bool] = {}
        self.tokens = scored_tokens(rows)
        self.blocks = _blocks(looks)
        self.kept = KeptStates(self._stitched_models(VICTIM)[0], self._stitched_models(FULL)[0])
        """The attacks need these two again."""
        self._blocks: dict[int, dict[str, list[list[float]]]] = {}
        self._measured: dict[Variant, Floats] = {}
        self._cache = cache.keyed(model.summary, architecture.config.to_json_string(), seeds, rows, looks)

    @property
    def measured(self) -> list[tuple[int, ...]]:
        """The sets of layers with a score: prefixes first, then single layers."""
        sets = [variant for variant in self._measured if isinstance(variant, tuple) and variant]
        return sorted(sets, key=lambda layers: (layers[0], len(layers)))

    def losses(self, variant: Variant) -> Floats:
        """Sums over tokens, as [seeds, rows measured so far]."""
        return self._measured.get(variant, np.zeros((0, 0)))

    def measure(self, variants: Sequence[Variant], rows: int) -> None:
        """Make sure that these variants have losses on at least the first `rows` rows."""
        variants = [variant for variant in variants if self.losses(variant).shape[1] < rows]
        blocks = [block for block in self.blocks if block.start < rows]
        todo = {block: [v for v in variants if _key(v) not in self._stored(block)] for block in blocks}
        work = sum(len(block) * len(self._stitched_models(v)) for block, missing in todo.items() for v in missing)
        if work:
            with self._progress.bar(f"Scoring {_describe(variants)} on {rows:,} rows", work) as advance:
                for block, missing in todo.items():
                    if missing:
                        self._store(block, self._score_block(missing, block, advance))
        for variant in variants:
            self._measured[variant] = np.hstack([self._stored(block)[_key(variant)] for block in blocks])

    def _score_block(self, variants: Sequence[Variant], block: range, advance: Advance) -> dict[Variant, Floats]:
        """The first rows, which settle most choices, are always scored in the model's own precision."""
        lower = self._unmoved_by_bfloat16(variants) if self._may_lower and block.start >= _EXACT_ROWS else []
        exact = [variant for variant in variants if variant not in lower]
        return self._score(exact, block, advance, lower=False) | self._score(lower, block, advance, lower=True)

    def _unmoved_by_bfloat16(self, variants: Sequence[Variant]) -> list[Variant]:
        """Those whose loss on the first block is the same in bfloat16, for every seed."""
        first = self.blocks[0]
        untried = [variant for variant in variants if variant not in self._unmoved]
        for variant, losses in self._score(untried, first, lambda _: None, lower=True).items():
            changes = (losses - self._stored(first)[_key(variant)]).sum(1) / self.tokens[: first.stop].sum()
            self._unmoved[variant] = bool((np.abs(changes) <= _HARMLESS_CHANGE).all())
        return [variant for variant in variants if self._unmoved[variant]]

    def _score(
        self, variants: Sequence[Variant], block: range, advance: Advance, *, lower: bool
    ) -> dict[Variant, Floats]:
        if not variants:
            return {}
        models = {variant: self._stitched_models(variant) for variant in variants}
        # Seed by seed, so that variants that share layers meet in one pass.
        by_seed = [model for group in itertools.zip_longest(*models.values()) for model in group if model]
        rows, kept = self._rows[block.start : block.stop], None if lower else self.kept
        with torch.autocast(self._model.architecture.device.type, torch.bfloat16) if lower else nullcontext():
            scores = score_models(by_seed, rows, self._model.parts, kept=kept, advance=advance)
        return {variant: np.array([scores[model].loss for model in models[variant]]) for variant in variants}

    def _stitched_models(self, variant: Variant) -> list[StitchedModel]:
        victim = StitchedModel.whole(self._model.weights)
        draws = [RandomInit(self._model.architecture, seed) for seed in self._seeds]
        if isinstance(variant, str):
            return [StitchedModel.whole(fresh) for fresh in draws]
        return [victim.replacing(variant, fresh) for fresh in draws] if variant else [victim]

    def _stored(self, block: range) -> dict[str, list[list[float]]]:
        if block.start not in self._blocks:
            saved = self._cache.read(str(block.start), dict[str, list[list[float]]])
            self._blocks[block.start] = saved or {}
        return self._blocks[block.start]

    def _store(self, block: range, losses: dict[Variant, Floats]) -> None:
        for variant, values in losses.items():
            if not np.isfinite(values).all():
                raise not_finite(_describe([variant]), self._model.architecture.dtype)
            self._stored(block)[_key(variant)] = values.tolist()
        self._cache.write(str(block.start), self._stored(block))


def _blocks(looks: Sequence[int]) -> list[range]:
    """Rows are always batched within the same blocks, so a loss does not depend on when it was measured."""
    edges = {*looks, *(edge for edge in (0, 32, 64, *range(128, looks[-1], 128)) if edge < looks[-1])}
    return [range(start, stop) for start, stop in itertools.pairwise(sorted(edges))]


def _key(variant: Variant) -> str:
    return variant if isinstance(variant, str) else layer_ranges(variant)


def _describe(variants: Sequence[Variant]) -> str:
    sets = [variant for variant in variants if isinstance(variant, tuple) and variant]
    if len(sets) > 1:
        return f"{len(sets)} sets of random layers"
    if sets:
        return f"the model with {name_layers(sets[0])} random"
    return "a fresh model" if FULL in variants else "the model"


ERROR_RATE = 0.05
FIRST_LOOK = 8
FEW_ROWS = 32
_SHARE_OF_FEW = 0.01
_FAR = 1 / 8
"""Of RS(full)."""
MAX_ROWS = 1500
"""The size of the paper's evaluation set."""
DEFAULT_WORK = 2 * 10**11
"""Parameters times tokens, for one scored model. It is about 2,400 tokens of distilgpt2."""
_SURPRISE = 0.05
"""More rows are expected to keep an estimate within its interval at this error rate."""


class Losses(Protocol):
    tokens: Floats

    def losses(self, variant: Variant) -> Floats: ...

    def measure(self, variants: Sequence[Variant], rows: int) -> None: ...


def prefix(length: int) -> tuple[int, ...]:
    return tuple(range(length))


def doubling_looks(rows: int) -> list[int]:
    looks = [min(FIRST_LOOK, rows)]
    while looks[-1] < rows:
        looks.append(min(2 * looks[-1], rows))
    return looks


def default_rows(tokens: Floats, parameters: int) -> int:
    """The last look within the default work, but at least the first that can settle a narrow margin."""
    looks = doubling_looks(len(tokens))
    return max(look for look in looks if look <= FEW_ROWS or tokens[:look].sum() * parameters <= DEFAULT_WORK)


def _reach(estimate: Estimate) -> float:
    """How far more rows are likely to move it."""
    return estimate.interval(_SURPRISE)[1] - estimate.mean


@dataclass(frozen=True)
class Selector:
    source: Losses
    depth: int
    looks: Sequence[int]

    def settle(self, epsilon: float) -> None:
        """Read more rows until those of every prefix up to the chosen one are enough, or more would not help."""
        for rows in self.looks:
            prefixes = [prefix(length) for length in range(1, (self._scan(epsilon, rows) or self.depth) + 1)]
            if all(self._settled(each, epsilon) for each in prefixes) or self._stays_too_close(prefixes, epsilon):
                return

    def choose(self, epsilon: float) -> Choice:
        """The choice on the rows read so far. Prefixes that have no score yet get the first look."""
        length = self._scan(epsilon, self.looks[0])
        clear = all(self._is_clear(prefix(shorter), epsilon) for shorter in range(1, (length or self.depth) + 1))
        return Choice(epsilon=epsilon, private_layers=prefix(length) if length else None, clear=clear)

    def first_clear_pass(self, epsilon: float) -> tuple[int, ...] | None:
        for length in range(1, self.depth + 1):
            self.source.measure([VICTIM, FULL, prefix(length)], self.looks[0])
            if self.passes(prefix(length), epsilon) and self._is_clear(prefix(length), epsilon):
                return prefix(length)
        return None

    def passes(self, variant: Variant, epsilon: float) -> bool:
        return self._over_rows(variant, epsilon).mean >= 0

    def _scan(self, epsilon: float, rows: int) -> int | None:
        """The length of the first prefix that passes. RS rises and falls with the length, so none is jumped."""
        for length in range(1, self.depth + 1):
            self._measure_from(length, epsilon, rows)
            if self.passes(prefix(length), epsilon):
                return length
        return None

    def _measure_from(self, length: int, epsilon: float, rows: int) -> None:
        if not self.source.losses(prefix(length)).size:
            # New prefixes come in growing groups, which share their random layers and one pass over the files.
            group = [prefix(longer) for longer in range(length, min(length + length // 3, self.depth) + 1)]
            self.source.measure([VICTIM, FULL, *group], self.looks[0])
        if not self._settled(prefix(length), epsilon):
            self.source.measure([VICTIM, FULL, prefix(length)], rows)

    def _margins(self, variant: Variant, epsilon: float) -> tuple[Floats, Floats]:
        """RS − (1 − ε) · RS(full) per seed and row. Pairing on rows cancels how hard each row is."""
        losses = self.source.losses(variant)
        rows = losses.shape[1]
        return losses - (1 - epsilon) * self.source.losses(FULL)[:, :rows], self.source.tokens[:rows]

    def _over_rows(self, variant: Variant, epsilon: float) -> Estimate:
        margins, tokens = self._margins(variant, epsilon)
        return ratio_of_sums(margins.mean(0), tokens)

    def _settled(self, variant: Variant, epsilon: float) -> bool:
        """Whether more rows would leave this side of the threshold unchanged."""
        estimate = self._over_rows(variant, epsilon)
        low, high = estimate.interval(self._error_rate(variant, estimate.rows))
        if low <= 0 <= high:
            return False
        if estimate.rows not in self._early_looks:
            return True
        far = abs(estimate.mean) > _FAR * self._over_rows(FULL, 1).mean
        return far and self._seeds_agree(variant, epsilon)

    @property
    def _early_looks(self) -> list[int]:
        return [look for look in self.looks[:-1] if look < FEW_ROWS]

    def _error_rate(self, variant: Variant, rows: int) -> float:
        """The share of one prefix at one look."""
        early = self._early_looks
        of_later_look = (1 - _SHARE_OF_FEW * len(early)) / (len(self.looks) - len(early))
        of_look = _SHARE_OF_FEW if rows in early else of_later_look
        return ERROR_RATE * of_look / (len(variant) * (len(variant) + 1))

    def _stays_too_close(self, prefixes: Sequence[Variant], epsilon: float) -> bool:
        """Whether one of them cannot become clear, and no shorter one may yet pass and be chosen before it."""
        for each in prefixes:
            if self._hopeless(each, epsilon):
                return True
            _, highest = self._over_rows(each, epsilon).interval(_SURPRISE)
            if highest >= 0:
                return False
        return False

    def _hopeless(self, variant: Variant, epsilon: float) -> bool:
        """Whether even a lucky run of the remaining rows would leave this prefix too close to call.

        It is judged by the widest margin that those rows are likely to give, and the least that the last look needs.
        """
        now, last = self._over_rows(variant, epsilon), self.looks[-1]
        if now.stderr is None:
            return False
        share_read = now.rows / last
        widest = abs(now.mean) + _reach(now) * math.sqrt(1 - share_read)
        at_last = Estimate(0, now.stderr * math.sqrt(share_read), last)
        _, needed_by_rows = at_last.interval(self._error_rate(variant, last))
        needed_by_seeds = 2 * self._lasting_seed_error(variant, epsilon)
        return widest < max(needed_by_rows, needed_by_seeds)

    def _lasting_seed_error(self, variant: Variant, epsilon: float) -> float:
        """The least standard error over seeds that more rows are likely to leave."""
        margins, tokens = self._margins(variant, epsilon)
        seeds = len(margins)
        if seeds < 2:
            return 0
        offsets = [ratio_of_sums(own - margins.mean(0), tokens) for own in margins]
        lasting = [max(0, abs(each.mean) - _reach(each)) for each in offsets]
        return math.sqrt(sum(each**2 for each in lasting) / (seeds - 1) / seeds)

    def _is_clear(self, variant: Variant, epsilon: float) -> bool:
        """Whether other seeds would as well. More rows soon stop helping, so only early looks wait for it."""
        return self._settled(variant, epsilon) and self._seeds_agree(variant, epsilon)

    def _seeds_agree(self, variant: Variant, epsilon: float) -> bool:
        margin = ratio_over_seeds(*self._margins(variant, epsilon))
        return abs(margin.mean) > 2 * (margin.stderr or 0)
