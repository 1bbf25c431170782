"""Batch after batch of a model's answers, until they come to a number of tokens."""

import functools
import math
import random
from collections.abc import Iterator, Sequence

from holdback.core.cache import Cache
from holdback.model.decoding import Answer, AnswerRequest, Ids, batch_limit, decode
from holdback.model.internals import Network
from holdback.model.opening import Model
from holdback.model.packing import pack_for_decoding
from holdback.model.stitching import StitchedModel, assemble

_SPARE_ROWS = 3
"""A few answers too many cost less than another batch."""


class Answerer:
    """Sampling goes round the prompts again. Greedy answers would repeat, so they end with the prompts."""

    def __init__(
        self,
        model: Model,
        request: AnswerRequest,
        prompts: Sequence[Ids],
        usual_tokens: float,
        *,
        counts_prompts: bool = True,
        scoring: Sequence[Ids] = (),
        cache: Cache | None = None,
    ) -> None:
        """`usual_tokens` is a first guess at what one answer counts for.

        Each prompt of `scoring` is answered once, with no bias, and counts for nothing. They come first, and share a
        batch with the others, since a small batch takes nearly as long.
        """
        self._model = model
        self._request = request
        self._prompts = prompts
        self._usual_tokens = usual_tokens
        self._counts_prompts = counts_prompts
        self._scoring = scoring
        self._cache = cache
        self._drawn: list[Answer] = []
        self._network: Network | None = None

    @property
    def for_scoring(self) -> list[Answer]:
        return self._drawn[: len(self._scoring)]

    @property
    def answers(self) -> list[Answer]:
        return self._drawn[len(self._scoring) :]

    def missing_rows(self, tokens: int) -> int:
        """A guess, but 0 only when there are enough."""
        unspent = tokens - self._tokens_in(self.answers)
        usual = self._tokens_in(self._drawn) / len(self._drawn) if self._drawn else self._usual_tokens
        rows = _SPARE_ROWS + math.ceil(unspent / usual) if unspent > 0 else 0
        if self._request.greedy:
            rows = min(rows, len(self._prompts) - len(self.answers))
        return rows + len(self._scoring) - len(self.for_scoring)

    def draw_up_to(self, tokens: int) -> Iterator[int]:
        """After each batch, it yields how many more of these tokens it has than it last said."""
        longest = max(map(len, [*self._scoring, *self._prompts]))
        most_rows = batch_limit(self._model.architecture, longest + self._request.max_tokens)
        said = 0
        while rows := min(self.missing_rows(tokens), most_rows):
            first = len(self._drawn)
            draw = functools.partial(self._batch, range(first, first + rows))
            self._drawn += self._cache.once(f"from-{first}", list[Answer], draw) if self._cache else draw()
            spent = min(tokens, self._tokens_in(self.answers))
            yield spent - said
            said = spent
        # Training needs the room.
        self._network = None

    def _tokens_in(self, answers: Sequence[Answer]) -> int:
        return sum(answer.tokens if self._counts_prompts else len(answer.ids) for answer in answers)

    def _batch(self, numbers: Sequence[int]) -> list[Answer]:
        model = self._model
        if self._network is None:
            model.parts.clear()
            network = assemble(StitchedModel.whole(model.weights)).eval().to(model.architecture.device)
            self._network = pack_for_decoding(network)
        prompts = [self._prompt(number) for number in numbers]
        unbiased = {row for row, number in enumerate(numbers) if number < len(self._scoring)}
        # Each answer has its own generator, so it does not depend on the batch that it is in.
        generators = [random.Random(f"{self._request.seed} {number}") for number in numbers]
        return decode(model, self._network, prompts, generators, self._request, unbiased)

    def _prompt(self, number: int) -> Ids:
        if number < len(self._scoring):
            return self._scoring[number]
        return self._prompts[(number - len(self._scoring)) % len(self._prompts)]
