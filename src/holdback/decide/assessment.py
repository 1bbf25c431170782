"""What the policy concluded of one deployment."""

from dataclasses import dataclass
from typing import Literal

from holdback.core.ancestry import BaseStatus
from holdback.core.results import Verdict

Deployment = Literal["whole", "split", "hosted", "api"]


@dataclass(frozen=True, kw_only=True)
class Requirement:
    """An attack, or another thing that the threat model needs evidence of."""

    name: str
    verdict: Verdict
    reason: str
    check: str | None = None
    """The name of the rule that withheld "holds", as `docs/verdicts.md` lists them."""
    query_tokens: int | None = None
    recovery: float | None = None
    advantage: float | None = None


@dataclass(frozen=True, kw_only=True)
class Assessment:
    deployment: Deployment
    private_layers: tuple[int, ...]
    base: BaseStatus
    verdict: Verdict
    reason: str
    """One sentence, which names any assumption."""
    requirements: tuple[Requirement, ...]
