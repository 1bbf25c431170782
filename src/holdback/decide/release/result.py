"""The result of `check` on a file with customers."""

from dataclasses import dataclass
from typing import Literal

from holdback.core.results import EXIT_CODES, ModelSummary, Result, Verdict, worst
from holdback.decide.assessment import Assessment
from holdback.decide.check.result import CheckResult
from holdback.decide.release.options import Delivery
from holdback.trace.match.result import MarkFinding

SIGN_OFF_FILE = "sign-off.html"
_FEWEST_PROMPTS, _FEWEST_UNLIKE, _UNLIKE_SHARE = 16, 4, 0.1

Likeness = Literal["same", "quantised", "other", "unreadable"]
"""Of a copy: the model but for a mark and rounding; a quantised file that holds the model's tuning; anything else."""
Access = Literal["keyed", "open", "refused", "another-key", "no-key", "unreachable"]
"""Of a server: it answers the customer's key and nobody without one; it answers without a key; it refuses theirs; it
takes theirs for someone else's; none of theirs is known; or it does not answer."""
Limit = Literal["counted", "none", "uncounted", "above-file", "untested"]
"""Of a key: it has a quota, and the check's own requests were counted against it; it has none; they were not counted;
the server's quota is above that of the keys file; or no request could be made."""

Obstacle = Literal[
    "unreachable",
    "no-key",
    "refused",
    "another-key",
    "open",
    "shortcut",
    "published-layers",
    "no-limit",
    "uncounted",
    "above-file",
    "unreadable-copy",
    "other-model",
    "other-served-model",
    "unjudged-adapter",
    "as-is-adapter",
    "other-weights",
    "other-mark",
    "inconclusive",
    "untraced",
    "unaccepted",
    "expired",
]
"""Why a customer does not pass. `words.py` explains each."""


@dataclass(frozen=True, kw_only=True)
class CopyEvidence:
    likeness: Likeness
    marks: tuple[MarkFinding, ...] = ()
    """Of every customer that the owner's files name."""
    other_weights: tuple[str, ...] = ()
    """Binary files in the copy's folder that are no part of it, and so were not tested."""
    problem: str = ""
    """The error that kept it from being read."""


@dataclass(frozen=True, kw_only=True)
class Resemblance:
    """Of a server's likeliest tokens to the model's."""

    prompts: int
    unlike: int
    """How many got a token that the model would not give, marked or quantised."""

    @property
    def is_tested(self) -> bool:
        return self.prompts >= _FEWEST_PROMPTS

    @property
    def is_other_model(self) -> bool:
        return self.unlike >= max(_FEWEST_UNLIKE, _UNLIKE_SHARE * self.prompts)


@dataclass(frozen=True, kw_only=True)
class AdapterEvidence:
    name: str
    standing: Literal["retrained", "as-is", "unjudged"]
    """Admitted as the owner's own training; admitted as the customer's weights; or not admitted for this model."""
    problem: str = ""


@dataclass(frozen=True, kw_only=True)
class ServerEvidence:
    """What the server did when it was called as this customer."""

    access: Access
    limit: Limit = "untested"
    quota: int | None = None
    monthly_quota: int | None = None
    marks: tuple[MarkFinding, ...] = ()
    mark_tokens: int = 0
    """How many tokens of answers, or of hidden states, were tested for marks."""
    resemblance: Resemblance | None = None
    spent: int | None = None
    """What the check took from this customer's quota."""
    spent_in_all: int | None = None
    """What their key had spent before that."""
    problem: str = ""
    """Why less was tested than was meant to be."""


@dataclass(frozen=True, kw_only=True)
class CustomerEvidence(Delivery):
    assessment: Assessment | None = None
    """Of their deployment. None if their server could not be called."""
    published: Assessment | None = None
    """For a split: of its published layers alone, which anyone may get."""
    copy_evidence: CopyEvidence | None = None
    server_evidence: ServerEvidence | None = None
    adapter: AdapterEvidence | None = None
    check: int | None = None
    """The place in the result's `checks` of the one that gave `assessment`."""

    @property
    def marks(self) -> tuple[MarkFinding, ...]:
        tested = self.copy_evidence if self.deployment == "whole" else self.server_evidence
        return tested.marks if tested else ()

    @property
    def own_mark(self) -> MarkFinding | None:
        return next((mark for mark in self.marks if mark.customer == self.name), None)

    @property
    def other_marks(self) -> list[str]:
        return [mark.customer for mark in self.marks if mark.found and mark.customer != self.name]


@dataclass(frozen=True, kw_only=True)
class CustomerResult(CustomerEvidence):
    verdict: Verdict
    """No acceptance changes it."""
    traceable: bool
    """Their mark, and no other, was found in what they really get."""
    obstacles: tuple[Obstacle, ...]
    passes: bool

    @property
    def is_accepted_leak(self) -> bool:
        return self.passes and self.verdict == "leaks"


@dataclass(frozen=True, kw_only=True)
class EarlierOutcome:
    name: str
    verdict: Verdict
    passes: bool


@dataclass(frozen=True, kw_only=True)
class ReleaseResult(Result):
    kind: Literal["release"] = "release"
    model: ModelSummary
    verdict: Verdict
    """The worst of the customers', accepted or not."""
    passes: bool
    judged_on: str
    """The day with which the acceptances were compared, as YYYY-MM-DD."""
    customers: tuple[CustomerResult, ...]
    checks: tuple[CheckResult, ...]
    """One for each deployment. Customers who get the same share it."""
    short_audits: tuple[int, ...] = ()
    """The places of those whose audit was cut short, to spare a customer's quota."""
    unlisted_keys: tuple[str, ...] = ()
    """Who has a usable key and no table in the file. Nothing here covers them."""
    has_secret: bool = True
    """Without the secret, no mark was looked for."""
    previous: tuple[EarlierOutcome, ...] | None = None

    @property
    def exit_code(self) -> int:
        if self.passes:
            return 0
        verdict = worst(each.verdict for each in self.customers if not each.passes)
        return EXIT_CODES["leaks" if verdict == "leaks" else "inconclusive"]
