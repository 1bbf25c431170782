"""The options of `guard`: what it lets through, to whom, and where it listens."""

import math
import re
from dataclasses import dataclass

from holdback.core.errors import InputError
from holdback.core.option_groups import ListenOptions
from holdback.core.options import Options, argument, group, option, option_of
from holdback.dialects.fields import DANGEROUS, NESTING
from holdback.guarding.routes import ROUTES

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
class GuardPolicy(Options):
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


_KEYS = "Keys"


@dataclass(frozen=True, kw_only=True)
class GuardListening(ListenOptions):
    port: int = option_of(ListenOptions, "port", default=8081)


@dataclass(frozen=True, kw_only=True)
class AlertOptions(Options):
    alert_tokens: int | None = option(
        None, "Raise an alert when a key has spent this many tokens.", panel=_KEYS, between=(1, 10**18)
    )
    plan: str | None = option(
        None, "A `plan` run. Raise an alert when a key has spent what a copy cost there.", panel=_KEYS, takes="PATH"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.plan:
            self.refuse(("alert_tokens",), "and --plan both say when to raise the alert", "Leave one out.")


@dataclass(frozen=True, kw_only=True)
class GuardOptions(Options):
    MAIN = ("keys", "mark", "port", "slots", "top_logprobs")

    upstream: str = argument("Your server's address, such as `http://127.0.0.1:8080`.", takes=None)
    policy: GuardPolicy = group(GuardPolicy)
    listen: GuardListening = group(GuardListening)
    cors_origin: tuple[str, ...] = option(
        (), "Let web pages of this origin call it, or `*`. Default: your server decides.", panel="Network"
    )
    keys: str | None = option(
        None,
        "The file of customers and their keys, as `holdback customer add` writes it.",
        panel=_KEYS,
        takes="PATH",
    )
    usage: str | None = option(
        None, "Where spent tokens are counted. Default: the keys' file + `.usage`.", panel=_KEYS, takes="PATH"
    )
    mark: str | None = option(
        None,
        "The folder that `mark --text` wrote. Each key's answers then carry its mark, which a copy inherits.",
        panel=_KEYS,
        takes="PATH",
    )
    requests_per_minute: int = option(600, "The rate of a key that states none.", panel=_KEYS, between=(1, 10**9))
    slots: int = option(
        4, "How many choices your server writes at once. Busy keys share them equally.", panel=_KEYS, between=(1, 2**16)
    )
    alerts: AlertOptions = group(AlertOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.keys:
            for_keys = ("usage", "requests_per_minute", "slots", *AlertOptions.offered())
            self.refuse(for_keys, "applies to keys, and there are none", "Add --keys FILE.")
        if self.mark is not None:
            self._refuse_ways_round_the_mark()
        for origin in self.cors_origin:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9.:\[\]_-]+", origin):
                fix = "Write it as a browser sends it, such as https://chat.example.com: small letters, and no path."
                raise InputError(f"--cors-origin is {origin[:80]!r}", fix)

    def _refuse_ways_round_the_mark(self) -> None:
        if not self.mark:
            raise InputError("--mark is empty", "Give the --out folder of `holdback mark --text`.")
        if not self.keys:
            raise InputError("--mark gives each key its own mark, and there are no keys", "Add --keys FILE.")
        if self.policy.top_logprobs:
            self.refuse(("top_logprobs",), "would give out log-probabilities, which --mark does not mark")
        self.refuse(("decimals", "noise"), "does nothing with --mark, which gives no log-probabilities")
        self.refuse(("bias_tokens", "bias_limit"), "would let a caller cancel the bias that --mark adds")
        self.refuse(("allow_embeddings",), "would give out hidden states, which --mark does not mark")
        self.refuse(("allow_field",), "may choose a sampler that ignores the bias that --mark adds")
