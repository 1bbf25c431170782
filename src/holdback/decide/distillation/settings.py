"""What a `distil` run is asked for, and what follows from that: its quotas, and how each is trained."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from holdback.core.process_group import ProcessGroup
from holdback.decide.distillation.student import Student
from holdback.model.opening import Model
from holdback.training.trainee import Hardware

QUICK_TOKENS = 2000
"""A good size for the short form."""
FIRST_PASSES = 2

_FIRST_QUOTA = 500
_GROWTH = 4
_SEARCHED_UP_TO = 2000
_LARGE_STUDENT = 30_000_000


@dataclass(frozen=True, kw_only=True)
class DistilSettings:
    tokens: int
    """The largest quota to try. The curve's last point is exactly there, unless it ends early."""
    free_prompts: bool = False
    """Add one more point, at which the answers alone come to `tokens`."""
    top_logprobs: int = 5
    """How many the API gives at each token. The guard's default is 5."""
    enough: float = 0.75
    """Stop once the whole interval of the recovery is above this."""
    quick: bool = False
    """The short form: one LoRA for each quota on shorter, sampled answers, with a search only if it does not learn."""
    scoring_rows: int | None = None
    seed: int = 0
    logit_bias: Mapping[int, float] | None = None
    """Added to the answers that the student learns from, as a text mark is. It is scored against the plain model."""

    @property
    def answer_tokens(self) -> int:
        return 64 if self.quick else 128

    @property
    def rows_to_score(self) -> int:
        return self.scoring_rows or (12 if self.quick else 48)


def takes_one_pass(student: Student, settings: DistilSettings, quota: int) -> bool:
    """A second pass adds a few points of recovery, which the short form takes only where they cost little."""
    return settings.quick and quota > _FIRST_QUOTA and student.weights.architecture.parameters > _LARGE_STUDENT


def quotas_up_to(tokens: int) -> list[int]:
    """500, 2,000, 8,000 and so on, and `tokens` itself."""
    quotas = []
    quota = _FIRST_QUOTA
    while 2 * quota <= tokens:
        quotas.append(quota)
        quota *= _GROWTH
    return [*quotas, tokens]


def is_searched(quota: int, last_quota: int, *, free_prompts: bool) -> bool:
    """Large quotas take over the last recipe, apart from the one on which a verdict rests.

    That is the last of `quotas_up_to`, or with free prompts the point that follows it.
    """
    if quota <= _SEARCHED_UP_TO:
        return True
    return quota > last_quota if free_prompts else quota == last_quota


def hardware_for(victim: Model) -> Hardware:
    architecture = victim.architecture
    return Hardware(ProcessGroup(architecture.device), bfloat16=architecture.dtype == torch.bfloat16)
