"""What a customer of an API gets for their tokens: answers, and the top log-probabilities at each of their tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from holdback.core.cache import Cache
from holdback.core.progress import Progress
from holdback.model.answerer import Answerer
from holdback.model.decoding import Answer, AnswerRequest, Ids
from holdback.model.opening import Model

__all__ = ["Answer", "AnswerSource", "Ids", "Prompts", "within_quota"]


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
    """Answers to the prompts in turn. They are drawn when first needed, and kept in the cache."""

    def __init__(
        self, model: Model, prompts: Prompts, request: AnswerRequest, cache: Cache, progress: Progress
    ) -> None:
        self._answerer = Answerer(
            model, request, prompts.asked, prompts.usual_tokens, scoring=prompts.scoring, cache=cache
        )
        self._kind = "greedy" if request.greedy else "sampled"
        self._progress = progress

    def for_scoring(self) -> list[Answer]:
        self.worth(0)
        return self._answerer.for_scoring

    def worth(self, tokens: int) -> list[Answer]:
        """Those that a quota of this many tokens pays for."""
        if self._answerer.missing_rows(tokens):
            wanted = f"{tokens:,} tokens of {self._kind} answers" if tokens else f"{self._kind} answers to score on"
            with self._progress.bar(f"Asking for {wanted}", tokens) as advance:
                for gained in self._answerer.draw_up_to(tokens):
                    advance(gained)
        return within_quota(self._answerer.answers, tokens)
