"""What the guard lets through."""

import math
from dataclasses import dataclass

from holdback.errors import InputError
from holdback.proxy.routes import ROUTES
from holdback.servers.fields import DANGEROUS, NESTING
from holdback.settings.flags import Flags, option

_LIMITS = "Limits"
_CONTROLLED = frozenset(
    "model prompt messages input tools tool_choice response_format format text output_config output_format include "  # noqa: SIM905
    "logprobs top_logprobs logit_bias echo seed sampling_seed temperature top_p top_k min_p frequency_penalty "
    "presence_penalty repetition_penalty repeat_penalty n max_tokens max_completion_tokens max_output_tokens "
    "num_predict stop stream stream_options user reasoning_effort parallel_tool_calls".split()
)
"""The guard's decisions rest on these, so none may pass unchecked."""
_CUTTING_THE_HEAD = frozenset({"xtc_probability", "xtc_threshold", "samplers"})
"""With these, even a greedy answer shows whether a token's probability is above a value of the caller's."""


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
    allow_schemas: bool = option(
        False, "Also pass schemas with enums, patterns or optional keys. They let a caller compare any two logits."
    )
    allow_field: tuple[str, ...] = option((), "Pass this request field too. Repeat for more.")
    allow_embeddings: bool = option(
        False, "Pass the embedding routes. They give out hidden states: the width, and a cheap way to copy the model."
    )
    close_route: tuple[str, ...] = option((), "Answer 404 on this route, such as /v1/messages. Repeat for more.")
    max_choices: int = option(128, "The most prompts times n in a request.", panel=_LIMITS, between=(1, 2**16))
    max_output_tokens: int | None = option(
        None,
        "The most tokens that a request may have written, over all its choices. Default: 131,072, if it states any.",
        panel=_LIMITS,
        between=(1, 2**40),
    )
    max_body_mib: int = option(16, "The largest request body.", panel=_LIMITS, between=(1, 1024))
    timeout: float = option(3600.0, "The seconds that a reply may take, to its end.", panel=_LIMITS, positive=10**6)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.noise is not None and self.noise < 1e-9:
            raise InputError(f"--noise is {self.noise!r}", "Give a number from 1e-9 to 100.")
        for name in ("allow_field", "close_route"):
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(given))
        for name in self.allow_field:
            # Servers written in Go match field names in any case.
            if str(name).casefold() in DANGEROUS | NESTING | _CONTROLLED | _CUTTING_THE_HEAD:
                raise InputError(f"--allow-field {name} would get round the guard", "Leave it out.")
        if unknown := set(self.close_route) - set(ROUTES):
            raise InputError(f"--close-route is {min(unknown)!r}", f"Give one of: {', '.join(ROUTES)}.")
