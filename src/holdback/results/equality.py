"""Whether what would be published is the public base, value for value."""

from dataclasses import dataclass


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
    """What else the release tells that the base does not, such as a chat template. It does not decide."""
    unconfirmed_parent: str | None = None
    """What the base was itself tuned from, if it is a local folder that nobody said is public."""

    @property
    def equal(self) -> bool:
        return self.tensors > 0 and self.differing == 0
