"""What the policy concluded of one deployment."""

from dataclasses import dataclass
from typing import Literal

from holdback.results.common import Verdict

Deployment = Literal["whole", "split", "hosted", "api"]
BaseStatus = Literal["named", "none", "unknown", "unasked"]
"""Whether a base exists. It is "named" if `--base` or the model's files name one, even if it went unused, and "unasked"
if the hub could not be asked for the card that may name one.
"""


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
