"""What the guard lets through."""

import math
from dataclasses import dataclass

from holdback.errors import InputError
from holdback.proxy.fields import CONSTRAINING, CONTROLLED, REVEALING
from holdback.settings.flags import Flags, option


@dataclass(frozen=True, kw_only=True)
class GuardPolicy(Flags):
    """Each field is the flag of the same name in `holdback guard --help`."""

    top_logprobs: int = option(5, "The most log-probabilities at one position; 0 gives none.", between=(0, 100_000))
    bias_tokens: int = option(
        0, "How many tokens logit_bias may name, in a request without logprobs.", between=(0, 100_000)
    )
    bias_limit: float = option(100.0, "The largest bias, up or down.", positive=math.inf)
    decimals: int | None = option(None, "Round log-probabilities to this many decimals.", between=(0, 15))
    noise: float | None = option(
        None, "Add repeatable noise of this standard deviation to log-probabilities.", positive=100
    )
    allow_schemas: bool = option(False, "Pass JSON schemas and forced tool calls, without logprobs.")
    allow_field: tuple[str, ...] = option((), "Pass this request field too. Repeat for more.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.noise is not None and self.noise < 1e-9:
            raise InputError(f"--noise is {self.noise!r}", "Give a number from 1e-9 to 100.")
        names = (self.allow_field,) if isinstance(self.allow_field, str) else tuple(self.allow_field)
        object.__setattr__(self, "allow_field", names)
        for name in names:
            # Servers written in Go match field names in any case.
            if str(name).casefold() in REVEALING | CONSTRAINING | CONTROLLED:
                raise InputError(f"--allow-field {name} would get round the guard", "Leave it out.")
