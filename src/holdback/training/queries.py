"""Text drawn from a model: prompts from the user's rows, and the model's own answers."""

import functools
import itertools
import math
import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch

from holdback.core.cache import Cache
from holdback.core.process_group import ProcessGroup
from holdback.core.progress import Advance, Progress
from holdback.data import Example
from holdback.model.batches import Row
from holdback.model.decoding import KV_CACHE_BYTES, end_tokens
from holdback.model.internals import Network
from holdback.model.opening import Model
from holdback.model.packing import pack_for_decoding, packed_bytes
from holdback.model.states import sample_continuations
from holdback.model.stitching import StitchedModel, new_layers

_ANSWER_TOKENS = 128
_SNIPPET_TOKENS = 6
_MAX_PROMPTS = 64


def within(budget: int, examples: Iterator[Example]) -> list[Example]:
    """As many as fit in `budget` tokens, with the last cut short."""
    taken = []
    while budget >= 2 and (example := next(examples, None)):
        taken.append(Example(example.ids[:budget], example.answer_start))
        budget -= len(example.ids)
    return taken


@dataclass(frozen=True)
class TextSampler:
    model: Model
    examples: Sequence[Example]
    """Where the prompts come from."""
    tokens: int
    """How many to draw, prompts included."""
    max_tokens: int
    seed: int
    as_answers: bool = False
    """Ask every row's prompt first, and stop each answer at its end-of-text token."""
    bfloat16: bool = False

    def sample(
        self, cache: Cache, world: ProcessGroup, progress: Progress, avoid: Collection[Row] = ()
    ) -> list[Example]:
        """It resumes from `cache`, and gives the same rows with any number of processes."""
        with progress.bar(f"Sampling {self.tokens:,} tokens from the model", self.tokens) as advance:
            drawn = within(self.tokens, self._rows(cache, world, avoid, advance))
        vars(self).pop("_network", None)
        return drawn

    @property
    def peak_bytes(self) -> int:
        """The whole model, and the keys and values of one batch."""
        architecture = self.model.architecture
        weights = architecture.parameters * self._dtype.itemsize + packed_bytes(architecture, self._dtype)
        return weights + self.batch_rows * self._row_bytes

    @property
    def expected_steps(self) -> int:
        """Of decoding, each for a batch. A batch runs until its longest answer ends, which is usually at the limit."""
        kept = []
        for example in self.examples:
            answer = self._length
            if self.as_answers and example.answer_start:
                answer = min(answer, len(example.ids) - example.answer_start)
            kept.append(min(len(prompt_of(example)) + answer, self._limit))
        rows = self.tokens * len(kept) / sum(kept)
        return math.ceil(rows / self.batch_rows) * self._length

    @property
    def _dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bfloat16 else self.model.architecture.dtype

    @property
    def _limit(self) -> int:
        return self.model.row_limit(self.max_tokens)

    @property
    def _length(self) -> int:
        return min(_ANSWER_TOKENS, self._limit // 2)

    @property
    def _row_bytes(self) -> int:
        architecture = self.model.architecture
        return 2 * architecture.depth * architecture.width * self._limit * self._dtype.itemsize

    @property
    def batch_rows(self) -> int:
        return min(_MAX_PROMPTS, 1 + self.tokens // (4 * self._length), max(1, KV_CACHE_BYTES // self._row_bytes))

    @functools.cached_property
    def _network(self) -> Network:
        """Built a layer at a time, in place of the parts that are kept for scoring."""
        self.model.parts.clear()
        architecture, network = self.model.architecture, self.model.weights.shell()
        for index, layer in enumerate(new_layers(StitchedModel.whole(self.model.weights))):
            architecture.layers(network)[index] = self._lowered(layer).to(architecture.device)
        return pack_for_decoding(self._lowered(network).to(architecture.device))

    def _lowered(self, part: Network) -> Network:
        # Buffers such as rotary tables keep their precision.
        for parameter in part.parameters() if self.bfloat16 else ():
            parameter.data = parameter.data.to(torch.bfloat16)
        return part

    def _rows(self, cache: Cache, world: ProcessGroup, avoid: Collection[Row], advance: Advance) -> Iterator[Example]:
        unspent = self.tokens
        for first in itertools.count(0, world.size):
            if cache.read(name := str(first + world.rank), _Pairs) is None:
                cache.write(name, self._draw(first + world.rank))
            world.barrier()
            drawn = [
                Example((*prompt, *answer), len(prompt))
                for number in range(first, first + world.size)
                for prompt, answer in cache.read(str(number), _Pairs) or ()
            ]
            drawn = [example for example in drawn if example.ids not in avoid]
            spent = min(unspent, sum(len(example.ids) for example in drawn))
            unspent -= spent
            advance(spent)
            yield from drawn

    def _draw(self, number: int) -> list[tuple[Row, Row]]:
        chooser = random.Random(f"{self.seed} {number}")
        first = number * self.batch_rows
        # Whole prompts asked again teach little, so two batches in three begin from a few tokens of any row.
        whole = (self.as_answers and first < len(self.examples)) or number % 3 == 0
        examples = [self.examples[index % len(self.examples)] for index in range(first, first + self.batch_rows)]
        prompts = [(prompt_of(e) if whole else _snippet(e, chooser))[: self._limit - self._length] for e in examples]
        ends = end_tokens(self.model) if self.as_answers else ()
        answers = sample_continuations(self._network, prompts, self._length, chooser.getrandbits(63), ends)
        return list(zip(prompts, answers, strict=True))


_Pairs = list[tuple[list[int], list[int]]]


def prompt_of(example: Example) -> Row:
    return example.ids[: example.answer_start or max(1, min(32, len(example.ids) // 4))]


def _snippet(example: Example, chooser: random.Random) -> Row:
    # The first token stays, as many models need their own opening token.
    start = chooser.randrange(1, max(2, len(example.ids) - _SNIPPET_TOKENS))
    return (example.ids[0], *example.ids[start : start + _SNIPPET_TOKENS])
