"""What a student recovered of a model from its answers alone. Shares are fractions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

NAME = "distil"
"""As `--attacks` and the policy call it."""
REVISION = 1
"""Of the code that trains and scores a student. Raise it with each change to the numbers that it gives."""

HALF = 0.5
"""A student that recovers this much is a copy. The tokens that it takes are the model's price."""

Check = Literal[
    "nothing-to-copy",
    "diverged",
    "did-not-learn",
    "few-prompts",
    "generic-prompts",
    "other-settings",
    "long-prompts",
    "stalled",
    "small-student",
    "unused-logprobs",
]
CHECKS: dict[Check, str] = {
    "nothing-to-copy": "the student matches the model before any training",
    "diverged": "the student's training diverged at every learning rate that was tried",
    "did-not-learn": "the student hardly moved from its start, so its failure is no evidence",
    "few-prompts": "the data has so few prompts that each was asked more than twice, and a thief would have more",
    "long-prompts": "most of the tokens paid for the data's prompts, and a thief could ask shorter ones",
    "stalled": "more answers did not improve the student, so a better student or better prompts might",
    "small-student": "the student has under half of the model's parameters, and a thief could take a larger one",
    "unused-logprobs": "a student with another tokenizer cannot learn from the log-probabilities, and a thief's might",
    "generic-prompts": "no --data was given, and a thief would ask about what the model was tuned for",
    "other-settings": "the plan's student was trained with another base, student or data than this check names",
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How one student was trained."""

    lora_rank: int
    """0 if the whole model was trained."""
    learning_rate: float
    passes: int


@dataclass(frozen=True, kw_only=True)
class PricePoint:
    """The best student that was trained within this many tokens."""

    tokens: int
    """Of prompts and answers together, as the guard's quota counts them."""
    recovery: float
    stderr: float | None
    low: float | None
    """The ends of the 95% interval over the scoring rows. None with only one row."""
    high: float | None
    recipe: Recipe | None
    """None if no training beat the student's start."""
    searched: bool
    """Whether the neighbouring recipes were tried at this very size. Otherwise a better student may be close by."""
    prompt_tokens: int = 0
    """Those of `tokens` that bought no answer. A thief who asks for many answers to one prompt pays few of them."""

    @property
    def answer_tokens(self) -> int:
        return self.tokens - self.prompt_tokens


@dataclass(frozen=True, kw_only=True)
class Distillation:
    student: str
    student_is_public: bool
    student_is_base: bool
    """Whether it is a base of the model, and not just any public model."""
    same_tokenizer: bool
    top_logprobs: int
    """How many log-probabilities the student learnt from at each token. With 0 it had the text alone."""
    curve: tuple[PricePoint, ...]
    """From sampled answers: the share of KL(model ‖ student's start) that is closed, on answers to unseen prompts.
    It never falls, and it ends early once a copy is clearly made.
    """
    greedy_curve: tuple[PricePoint, ...] = ()
    """From greedy answers: the share of the start's wrong guesses of the model's likeliest token that are put right."""
    tokens_to_50: int | None
    """The fewest tokens for 50% recovery on either curve, interpolated between points. None if it was not reached."""
    tokens_to_75: int | None
    check: Check | None
    """Why a low recovery shows nothing. A high one counts all the same."""
    start_divergence: float
    """KL(model ‖ student's start), in nats for each of the model's tokens."""
    prompts: int
    """The different prompts that could be asked."""
    scoring_rows: int
    scoring_tokens: int
    quick: bool
    """The short form can show a copy, and never that there is none."""
    revision: int = REVISION
    not_tried: tuple[str, ...] = ()
    """Each as "name: reason"."""
    saved: str | None = None
    """The folder of the last student of sampled answers, if it was kept."""


def tokens_to(recovery: float, curve: Sequence[PricePoint]) -> int | None:
    """Recovery grows roughly with the logarithm of the tokens, so that is how it is interpolated."""
    before = None
    for point in curve:
        if point.recovery >= recovery:
            if before is None:
                return point.tokens
            share = (recovery - before.recovery) / (point.recovery - before.recovery)
            return math.ceil(before.tokens * math.pow(point.tokens / before.tokens, share))
        before = point
    return None


def fewest_tokens_to(recovery: float, *curves: Sequence[PricePoint]) -> int | None:
    """On the cheapest of these curves."""
    counts = [tokens_to(recovery, curve) for curve in curves]
    return min((count for count in counts if count is not None), default=None)
