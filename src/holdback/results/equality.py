"""Whether what would be published is the base, value for value."""

from dataclasses import dataclass

from holdback.results.bases import Ground, Public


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
