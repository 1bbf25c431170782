"""What a preset fills in, the text that attacks query with, the order in which they meet it, and the other text that
scores them.
"""

import bisect
import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from holdback.core.cache import Cache
from holdback.core.progress import Progress
from holdback.data import Corpus, Example
from holdback.data.tokenising import count_tokens
from holdback.decide.verify.options import AttackOptions
from holdback.decide.verify.result import Method
from holdback.model.batches import Row
from holdback.model.inputs import read_corpus
from holdback.model.opening import Model
from holdback.training.queries import TextSampler, within
from holdback.training.schedule import Step, steps_by_rows, steps_by_tokens
from holdback.training.trainee import Hardware

DEFAULT_BUDGET = 100_000
_MOST_DEFAULT_STEPS = 2000


@dataclass(frozen=True, kw_only=True)
class Preset:
    attacks: tuple[str, ...] = ()
    """Empty for every attack that applies."""
    budget: int | None = None
    query_rows: int | None = None
    """With data and no budget, the tokens of this many rows are the budget."""
    seeds: int = 1
    epochs: int = 1
    learning_rate: float | None = None
    weight_decay: float = 0.0
    schedule: Literal["linear", "cosine"] = "linear"
    batch_tokens: int | None = None
    batch_rows: int | None = None
    scoring_rows: int = 48
    precision: str = "auto"

    def tokens_per_step(self, budget: int) -> int | None:
        """Small batches learn most from a small budget, and large ones keep a large budget quick."""
        return None if self.batch_rows else self.batch_tokens or max(512, budget // _MOST_DEFAULT_STEPS)


_PRESETS = {
    "default": Preset(),
    # Appendix C of the EX-Priv paper.
    "paper": Preset(
        attacks=("finetune",),
        query_rows=51_000,
        seeds=3,
        epochs=5,
        learning_rate=2e-5,
        weight_decay=0.1,
        schedule="cosine",
        batch_rows=128,
        scoring_rows=1500,
        precision="bfloat16",
    ),
}


def resolve(options: AttackOptions) -> Preset:
    names = ("attacks", "budget", "seeds", "epochs", "learning_rate", "batch_tokens", "scoring_rows")
    given = {name: value for name, value in options.flags().items() if name in names and value}
    preset = replace(_PRESETS[options.preset], **given)
    if options.training.precision != "auto":
        preset = replace(preset, precision=options.training.precision)
    if preset.budget is None and not (preset.query_rows and options.data.sources):
        preset = replace(preset, budget=DEFAULT_BUDGET)
    return replace(preset, batch_rows=None) if options.training.batch_tokens else preset


_SHARES_OF_BUDGET = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)
_COARSE_SHARES = (1 / 2, 1)
PROBE_SHARE = 1 / 12
LEAST_PROBE_STEPS = 8
_CHECK_STEPS = 2


@dataclass(frozen=True)
class Texts:
    corpus: Corpus
    scoring: Sequence[Row]
    for_queries: Sequence[Example]
    budget: int


def read_texts(victim: Model, options: AttackOptions, preset: Preset) -> Texts:
    """The scoring rows are the first that are drawn, so they do not depend on the budget."""
    enough_to_score = 4 * preset.scoring_rows
    if preset.budget is None:
        corpus = read_corpus(
            options.data, victim, seed=options.seed, rows=(preset.query_rows or 0) + preset.scoring_rows
        )
    else:
        limit = preset.budget + enough_to_score * options.data.max_tokens
        corpus = read_corpus(
            options.data, victim, seed=options.seed, rows=preset.budget // 4 + enough_to_score, token_limit=limit
        )
    scoring, for_queries = corpus.hold_out(preset.scoring_rows)
    budget = preset.budget or count_tokens(for_queries)
    return Texts(corpus, [example.ids for example in scoring], for_queries, budget)


class QuerySource:
    """Logits are asked for on the data's own rows first. All other rows are a prompt and the victim's answer."""

    def __init__(self, victim: Model, options: AttackOptions, texts: Texts, budget: int, hardware: Hardware) -> None:
        self._texts = texts
        self._seed = options.seed
        self._world = hardware.world
        self._own = within(budget, iter(texts.for_queries if options.outputs == "logits" else ()))
        room = budget - count_tokens(self._own)
        as_answers = options.outputs == "text"
        self.sampler = TextSampler(
            victim, texts.for_queries, room, options.data.max_tokens, options.seed, as_answers, hardware.bfloat16
        )

    def draw(self, cache: Cache, progress: Progress) -> tuple[list[Example], int]:
        """The queries, and how many of their tokens are in rows that the victim continued."""
        wanted = self.sampler.tokens >= 2
        sampled = self.sampler.sample(cache, self._world, progress, set(self._texts.scoring)) if wanted else []
        queries = self._own + sampled
        return random.Random(self._seed).sample(queries, len(queries)), count_tokens(sampled)


@dataclass(frozen=True)
class Milestone:
    """A point at which surrogates are scored."""

    query_tokens: int
    trained_tokens: int


class QuerySchedule:
    """The first pass takes the queries as they come, so a point on a curve has seen no more than it says."""

    def __init__(self, rows: Sequence[Row], method: Method, *, coarse: bool = False) -> None:
        """With `coarse` there are only the milestones that a verdict needs."""
        self._rows = rows
        self._method = method
        self._offsets = [0, *itertools.accumulate(map(len, rows))]
        self._total = self._offsets[-1]
        shares = _COARSE_SHARES if coarse else _SHARES_OF_BUDGET
        edges = sorted({0, *map(self.rows_within, shares)})
        self._legs = [range(start, stop) for start, stop in itertools.pairwise(edges)]
        self.milestones = [Milestone(self._offsets[edge], self._offsets[edge]) for edge in edges]
        for epoch in range(2, method.epochs + 1):
            self._legs.append(range(len(rows)))
            self.milestones.append(Milestone(self._total, epoch * self._total))

    @property
    def halfway(self) -> int:
        """The last milestone in the first half of training."""
        end = self.milestones[-1].trained_tokens
        return max(index for index, each in enumerate(self.milestones) if 2 * each.trained_tokens <= end)

    def rows_within(self, share: float) -> int:
        return self._rows_before(share * self._total)

    def legs(self, seed: int, passes: int, share: float = 1) -> list[list[Step]]:
        """The steps from each milestone to the next, as far as this share of the queries reaches."""
        legs = (leg for leg in self._legs if leg.stop <= self.rows_within(share))
        return [self.steps(leg, f"{seed} {number}", passes) for number, leg in enumerate(legs)]

    def probe(self, passes: int) -> tuple[list[Step], range]:
        """A short run for trying a learning rate, and other queries to check it on."""
        total = self._total
        batch = self._method.batch_tokens or 512
        check = self._rows_before(total - min(total / 4, max(_CHECK_STEPS * batch, total / 100)))
        stop = min(check, self._rows_before(max(PROBE_SHARE * total, LEAST_PROBE_STEPS * batch)))
        return self.steps(range(stop), "probe", passes), range(check, len(self._rows))

    def steps(self, chosen: Sequence[int], seed: str, passes: int) -> list[Step]:
        return [step for repeat in range(passes) for step in self._pass(chosen, seed + "+" * repeat)]

    def _rows_before(self, tokens: float) -> int:
        return bisect.bisect_right(self._offsets, tokens) - 1

    def _pass(self, chosen: Sequence[int], seed: str) -> list[Step]:
        if self._method.batch_tokens:
            return steps_by_tokens(self._rows, chosen, self._method.batch_tokens, seed)
        return steps_by_rows(chosen, self._method.batch_rows or 1, seed)
