"""The resilience score RS: the model's loss when some layers are drawn at random."""

import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Literal

import numpy as np
import torch

from holdback.model.batches import Row
from holdback.model.check import not_finite
from holdback.model.opening import Model
from holdback.model.options import has_native_bfloat16
from holdback.model.scoring import KeptStates, score_models, scored_tokens
from holdback.model.stitching import StitchedModel
from holdback.model.weights import RandomInit
from holdback.results.layers import layer_ranges, name_layers
from holdback.run.cache import Cache
from holdback.run.progress import Advance, Progress
from holdback.stats import Floats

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
