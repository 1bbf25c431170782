"""What the policy concluded of one deployment."""

from dataclasses import dataclass
from typing import Literal, get_args

from holdback.core.ancestry import BaseStatus
from holdback.core.results import Verdict
from holdback.decide.attack_results import AttackOutcome

Deployment = Literal["whole", "split", "hosted", "api"]


def deployment_named(name: str) -> Deployment:
    deployment: Deployment = next(each for each in get_args(Deployment) if each == name)
    return deployment


@dataclass(frozen=True, kw_only=True)
class AllowedTokens:
    """The tokens of answers that all customers can get together."""

    tokens: int | None
    """None is any number."""
    ground: Literal["quotas", "unconfirmed", "no-keys", "no-quota", "open-server"]
    """With "unconfirmed", the server was not seen to keep to the quotas."""
    key: str | None = None
    """With "no-quota", the name of a key that has none."""
    has_adapters: bool = False
    """Whether some of those answers come through a customer's adapter, which no student was trained on."""


@dataclass(frozen=True, kw_only=True)
class Requirement:
    """An attack, or another thing that the threat model needs evidence of."""

    name: str
    kind: Literal["attack", "answers", "audit", "base", "weights"] = "attack"
    """An "attack" is on published layers, and "answers" is the distillation attack."""
    verdict: Verdict
    reason: str
    check: str | None = None
    """The name of the rule that withheld "holds", as `docs/check.md` lists them."""
    query_tokens: int | None = None
    recovery: float | None = None
    advantage: float | None = None
    needs_boundary: bool = False
    """Whether the attack relied on hidden states, which only a customer of a split has."""

    @classmethod
    def of(cls, attack: AttackOutcome, reason: str) -> "Requirement":
        return cls(
            name=attack.name,
            verdict=attack.verdict,
            reason=reason,
            check=attack.check,
            query_tokens=attack.query_tokens,
            recovery=attack.recovery,
            needs_boundary=attack.needs_boundary,
        )


@dataclass(frozen=True, kw_only=True)
class Assessment:
    deployment: Deployment
    private_layers: tuple[int, ...]
    base: BaseStatus
    verdict: Verdict
    reason: str
    """One sentence, which names any assumption."""
    requirements: tuple[Requirement, ...]

    @property
    def publishes_layers(self) -> bool:
        return self.deployment in ("split", "hosted")

    @property
    def cheapest_leak(self) -> Requirement | None:
        """A leak whose cost in tokens was measured comes before one whose cost was not."""
        leaks = [each for each in self.requirements if each.verdict == "leaks"]
        return min(leaks, key=lambda each: (each.query_tokens is None, each.query_tokens or 0), default=None)
