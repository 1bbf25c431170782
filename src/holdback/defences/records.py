"""What is recorded of a defence: whether what it publishes is the base, and the tests of a copy for its mark."""

from dataclasses import dataclass

from holdback.core.ancestry import Ground, Public


@dataclass(frozen=True, kw_only=True)
class BaseEquality:
    base: str
    base_fingerprint: str
    private_layers: tuple[int, ...]
    tensors: int
    """How many published tensors were compared."""
    differing: int
    examples: tuple[str, ...] = ()
    """The names of the first few that differ."""
    also_published: tuple[str, ...] = ()
    """What else the release tells that the base does not, such as added tokens. It does not decide."""
    unconfirmed_parent: str | None = None
    """What the base was itself tuned from, if it is not known to be public."""
    public: Public = "unknown"
    """Whether the base is public. Only then does being equal to it protect anything."""
    ground: Ground = "unrecorded"
    """What `public` rests on."""

    @property
    def equal(self) -> bool:
        return self.tensors > 0 and self.differing == 0


@dataclass(frozen=True, kw_only=True)
class TraceRecord:
    """One test of a finished surrogate for a customer's mark."""

    test: str
    """What was looked at, such as "states" or "outputs"."""
    customer: str
    z: float
    p_value: float
    found: bool
    seed: int = 0
    """That of the surrogate."""
