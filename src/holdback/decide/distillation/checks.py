"""Why a student's failure may say nothing of a thief's. Each check withholds "holds", and none hides a copy."""

from collections.abc import Callable, Sequence

from holdback.decide.distillation.answers import Answer
from holdback.decide.distillation.result import HALF, Check, PricePoint
from holdback.decide.distillation.student import Student
from holdback.model.opening import Model

LEAST_RECOVERY = 0.1
"""Below this a student has not shown that it can learn."""
_LEAST_PROGRESS = 0.005
"""In recovery, from one quota to the next, which is at least twice as large."""
_MOST_REPEATS = 2
"""Of each prompt, before the curve says more about the prompts than about the tokens."""
_MOST_PROMPT_SHARE = 0.75


def check_curve(curve: Sequence[PricePoint], answers_within: Callable[[int], Sequence[Answer]]) -> Check | None:
    if not curve:
        return "nothing-to-copy"
    last = curve[-1]
    if last.recovery < LEAST_RECOVERY or last.low is None or last.low <= 0:
        return "did-not-learn"
    # Only a point that is no copy can be taken for "holds".
    failures = [point for point in curve if point.recovery < HALF]
    if not failures:
        return None
    failure = failures[-1]
    answers = answers_within(failure.tokens)
    if len(answers) > _MOST_REPEATS * len({answer.prompt for answer in answers}):
        return "few-prompts"
    if sum(len(answer.prompt) for answer in answers) > _MOST_PROMPT_SHARE * sum(answer.tokens for answer in answers):
        return "long-prompts"
    if len(failures) > 1 and failure.recovery < failures[-2].recovery + _LEAST_PROGRESS:
        return "stalled"
    return None


def check_student(student: Student, victim: Model, top_logprobs: int) -> Check | None:
    """`top_logprobs` is how many the API gives."""
    if not student.is_base and 2 * student.weights.architecture.parameters < victim.architecture.parameters:
        return "small-student"
    if top_logprobs and not student.same_tokenizer:
        return "unused-logprobs"
    return None
