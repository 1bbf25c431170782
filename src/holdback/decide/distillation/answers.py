"""What a customer of an API gets for their tokens: answers, and the top log-probabilities at each of their tokens."""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from holdback.core.cache import Cache
from holdback.core.progress import Progress
from holdback.model.decoding import AnswerRequest, batch_limit, decode
from holdback.model.internals import Network
from holdback.model.opening import Model
from holdback.model.stitching import StitchedModel, assemble

Ids = tuple[int, ...]

_SPARE_ROWS = 4
"""A few answers too many cost less than another batch."""


@dataclass(frozen=True)
class Answer:
    prompt: Ids
    ids: Ids
    """With the end-of-text token, if the model wrote one."""
    logprobs: tuple[float, ...] = ()
    """Of each of `ids`. Only scoring reads them."""
    top_ids: tuple[Ids, ...] = ()
    """For each of `ids`, the likeliest tokens in its place. Empty if the API gives text alone."""
    top_logprobs: tuple[tuple[float, ...], ...] = ()

    @property
    def tokens(self) -> int:
        """What the guard's quota charges for it."""
        return len(self.prompt) + len(self.ids)

    def cut_to(self, length: int) -> "Answer":
        """As a request with this `max_tokens` would have got it."""
        return replace(
            self,
            ids=self.ids[:length],
            logprobs=self.logprobs[:length],
            top_ids=self.top_ids[:length],
            top_logprobs=self.top_logprobs[:length],
        )


def within_quota(answers: Sequence[Answer], tokens: int) -> list[Answer]:
    """The first answers that a key with this quota can pay for, with the last cut short."""
    paid = []
    for answer in answers:
        room = tokens - len(answer.prompt)
        if room < 1:
            break
        paid.append(answer.cut_to(room))
        tokens -= paid[-1].tokens
    return paid


@dataclass(frozen=True)
class Prompts:
    scoring: Sequence[Ids]
    """Each is answered once, with no bias, and no student learns from it."""
    asked: Sequence[Ids]
    usual_tokens: float
    """A first guess at what one prompt and its answer cost."""


class AnswerSource:
    """Answers to the prompts in turn. They are drawn when first needed, and kept in the cache.

    Those for scoring come first, and share a batch with the others, since a small batch takes nearly as long.
    """

    def __init__(
        self, model: Model, prompts: Prompts, request: AnswerRequest, cache: Cache, progress: Progress
    ) -> None:
        self._model = model
        self._prompts = prompts
        self._request = request
        self._cache = cache
        self._progress = progress
        self._answers: list[Answer] = []
        self._network: Network | None = None

    def for_scoring(self) -> list[Answer]:
        self.worth(0)
        return self._answers[: len(self._prompts.scoring)]

    def worth(self, tokens: int) -> list[Answer]:
        """Sampling goes round the prompts again. Greedy answers would repeat, so they end with the prompts."""
        if self._missing_rows(tokens):
            kind = "greedy" if self._request.greedy else "sampled"
            wanted = f"{tokens:,} tokens of {kind} answers" if tokens else f"{kind} answers to score on"
            with self._progress.bar(f"Asking for {wanted}", tokens) as advance:
                shown = 0
                while rows := self._missing_rows(tokens):
                    self._add_batch(rows)
                    spent = min(tokens, sum(answer.tokens for answer in self._paid))
                    advance(spent - shown)
                    shown = spent
            # Training needs the room.
            self._network = None
        return within_quota(self._paid, tokens)

    @property
    def _paid(self) -> list[Answer]:
        return self._answers[len(self._prompts.scoring) :]

    def _missing_rows(self, tokens: int) -> int:
        """A guess, but 0 only when there are enough."""
        prompts = self._prompts
        unspent = tokens - sum(answer.tokens for answer in self._paid)
        usual = prompts.usual_tokens
        if self._answers:
            usual = sum(answer.tokens for answer in self._answers) / len(self._answers)
        rows = _SPARE_ROWS + math.ceil(unspent / usual) if unspent > 0 else 0
        if self._request.greedy:
            rows = min(rows, len(prompts.asked) - len(self._paid))
        return rows + max(0, len(prompts.scoring) - len(self._answers))

    def _add_batch(self, rows: int) -> None:
        first = len(self._answers)
        numbers = range(first, first + min(rows, self._batch_limit()))
        self._answers += self._cache.once(f"from-{first}", list[Answer], lambda: self._draw(numbers))

    def _batch_limit(self) -> int:
        longest = max(map(len, [*self._prompts.scoring, *self._prompts.asked]))
        return batch_limit(self._model.architecture, longest + self._request.max_tokens)

    def _draw(self, numbers: Sequence[int]) -> list[Answer]:
        model = self._model
        if self._network is None:
            model.parts.clear()
            self._network = assemble(StitchedModel.whole(model.weights)).eval().to(model.architecture.device)
        scoring, asked = self._prompts.scoring, self._prompts.asked
        prompts = [scoring[n] if n < len(scoring) else asked[(n - len(scoring)) % len(asked)] for n in numbers]
        unbiased = {row for row, number in enumerate(numbers) if number < len(scoring)}
        # Each answer has its own generator, so it does not depend on the batch that it is in.
        generators = [random.Random(f"{self._request.seed} {number}") for number in numbers]
        steps = decode(model, self._network, prompts, generators, self._request, unbiased)

        answers = []
        steps.sort(key=lambda step: step.row)
        for row, group in itertools.groupby(steps, lambda step: step.row):
            own = list(group)
            answer = Answer(prompts[row], tuple(step.token for step in own), tuple(step.logprob for step in own))
            if self._request.top_logprobs:
                top_ids = tuple(step.top_ids for step in own)
                answer = replace(answer, top_ids=top_ids, top_logprobs=tuple(step.top_logprobs for step in own))
            answers.append(answer)
        return answers
