"""The text that copiers query with, and the text that their replicas are scored on. No row is in both."""

import functools
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from holdback.data import Corpus, Example
from holdback.errors import InputError
from holdback.evaluation.presets import Preset
from holdback.inputs import read_corpus
from holdback.model.assembly import assemble
from holdback.model.batches import Row
from holdback.model.internals import Network
from holdback.model.opening import Model
from holdback.model.sampling import sample_continuations
from holdback.model.stitching import StitchedModel
from holdback.run.cache import Cache
from holdback.run.process_group import ProcessGroup
from holdback.run.progress import Advance, Progress
from holdback.settings.verify import AttackSettings

_LEAST_ROWS = 8
_ANSWER_TOKENS = 128
_SNIPPET_TOKENS = 6
_MOST_PROMPTS_AT_ONCE = 64


@dataclass(frozen=True)
class Texts:
    corpus: Corpus
    scoring: Sequence[Row]
    for_queries: Sequence[Example]
    budget: int


@dataclass(frozen=True)
class Queries:
    rows: Sequence[Row]
    answer_starts: Sequence[int]
    sampled_tokens: int

    @property
    def tokens(self) -> int:
        return sum(map(len, self.rows))


def read_texts(victim: Model, settings: AttackSettings, preset: Preset) -> Texts:
    """The scoring rows are the first that are drawn, so they do not depend on the budget."""
    enough_to_score = 4 * preset.scoring_rows
    if preset.budget is None:
        corpus = read_corpus(settings, victim, rows=(preset.query_rows or 0) + preset.scoring_rows)
    else:
        limit = preset.budget + enough_to_score * settings.max_tokens
        corpus = read_corpus(settings, victim, rows=preset.budget // 4 + enough_to_score, token_limit=limit)
    distinct = list({example.ids: example for example in corpus.examples}.values())
    if len(distinct) < _LEAST_ROWS:
        raise InputError(
            f"The data has only {len(distinct)} different rows, too few to keep some for scoring",
            f"Give --data at least {_LEAST_ROWS}, and better 200.",
        )
    count = min(preset.scoring_rows, len(distinct) // 4)
    budget = preset.budget or sum(len(example.ids) for example in distinct[count:])
    return Texts(corpus, [example.ids for example in distinct[:count]], distinct[count:], budget)


def make_queries(
    victim: Model, settings: AttackSettings, texts: Texts, store: Cache, world: ProcessGroup, progress: Progress
) -> Queries:
    """Logits are asked for on the data's own rows first. All other rows are a prompt and the victim's answer."""
    own = _within(texts.budget, iter(texts.for_queries if settings.outputs == "logits" else ()))
    room = texts.budget - sum(len(example.ids) for example in own)
    sampled: list[Example] = []
    if room >= 2:
        held_out = set(texts.scoring)
        answers = _Sampler(victim, settings, texts.for_queries, room).answers(store, world)
        with progress.bar(f"Sampling {room:,} tokens from the victim", room) as advance:
            sampled = _within(room, (answer for answer in answers if answer.ids not in held_out), advance)
    examples = random.Random(settings.seed).sample(own + sampled, len(own) + len(sampled))
    return Queries([e.ids for e in examples], [e.answer_start for e in examples], sum(len(e.ids) for e in sampled))


def _within(budget: int, examples: Iterator[Example], advance: Advance = lambda _: None) -> list[Example]:
    taken = []
    while budget >= 2 and (example := next(examples, None)):
        taken.append(Example(example.ids[:budget], example.answer_start))
        budget -= len(example.ids)
        advance(len(example.ids))
    return taken


class _Sampler:
    def __init__(self, victim: Model, settings: AttackSettings, examples: Sequence[Example], tokens: int) -> None:
        self._victim, self._settings, self._examples = victim, settings, examples
        limit = victim.row_limit(settings.max_tokens)
        self._length = min(_ANSWER_TOKENS, limit // 2)
        self._longest_prompt = limit - self._length
        self._batch_rows = min(_MOST_PROMPTS_AT_ONCE, 1 + tokens // (4 * self._length))

    def answers(self, store: Cache, world: ProcessGroup) -> Iterator[Example]:
        """Batch n is the same whichever process draws it."""
        for first in itertools.count(0, world.size):
            if store.read(name := f"samples/{first + world.rank}", list[list[list[int]]]) is None:
                store.write(name, self._draw(first + world.rank))
            world.barrier()
            for number in range(first, first + world.size):
                yield from (
                    Example((*asked, *answer), len(asked))
                    for asked, answer in store.read(f"samples/{number}", list[list[list[int]]]) or ()
                )

    @functools.cached_property
    def _network(self) -> Network:
        return assemble(StitchedModel.whole(self._victim.weights)).to(self._victim.architecture.device)

    def _draw(self, number: int) -> list[tuple[Row, Row]]:
        chooser = random.Random(f"{self._settings.seed} {number}")
        first, end = number * self._batch_rows, self._victim.tokenizer.eos_token_id
        unasked = self._settings.outputs == "text" and first < len(self._examples)
        # Whole prompts asked again teach little, so two batches in three begin from a few tokens of any row.
        whole = unasked or number % 3 == 0
        examples = [self._examples[index % len(self._examples)] for index in range(first, first + self._batch_rows)]
        prompts = [(_prompt(e) if whole else _snippet(e, chooser))[: self._longest_prompt] for e in examples]
        answers = sample_continuations(self._network, prompts, self._length, chooser.getrandbits(63))
        if self._settings.outputs == "text":
            answers = [answer[: answer.index(end) + 1] if end in answer else answer for answer in answers]
        return list(zip(prompts, answers, strict=True))


def _prompt(example: Example) -> Row:
    return example.ids[: example.answer_start or max(1, min(32, len(example.ids) // 4))]


def _snippet(example: Example, chooser: random.Random) -> Row:
    # The first token stays, as many models need their own opening token.
    start = chooser.randrange(1, max(2, len(example.ids) - _SNIPPET_TOKENS))
    return (example.ids[0], *example.ids[start : start + _SNIPPET_TOKENS])
