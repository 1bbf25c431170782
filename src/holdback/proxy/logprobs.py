"""Cutting a reply's log-probabilities down to what was granted, in each API's shape."""

import math
from dataclasses import dataclass
from typing import Any

from holdback.proxy.policy import GuardPolicy
from holdback.servers.dither import Dither
from holdback.web.asgi import Json

WITHHELD = -9999.0
"""OpenAI's value for a sampled token outside the top-k."""
_NAMES = ("id", "token", "bytes")


@dataclass(frozen=True)
class Grant:
    """What a reply may say of each position."""

    listed: int = 0
    """How many of the likeliest tokens to list."""
    ranks: int = 0
    """The sampled token's own value is given if it is among this many. With 0, nothing is given."""
    temperature: float | None = None
    """That of the request, if the server's values are taken after it."""


@dataclass(frozen=True)
class LogprobFilter:
    policy: GuardPolicy
    noise_key: bytes
    grant: Grant = Grant()

    def clean(self, logprobs: Any) -> Json | list[Json] | None:
        if isinstance(logprobs, list):
            return [self._position(entry) for entry in logprobs] if self.grant.ranks else []
        if not self.grant.ranks or not isinstance(logprobs, dict):
            return None
        if "tokens" in logprobs:
            return self._legacy(logprobs)
        content = logprobs.get("content")
        return {"content": None if content is None else [self._position(entry) for entry in content]}

    def _legacy(self, logprobs: Json) -> Json:
        tokens = logprobs["tokens"]
        tops = logprobs.get("top_logprobs") or [None] * len(tokens)
        positions = [
            self._position(
                {
                    "token": token,
                    "logprob": own,
                    "top_logprobs": [{"token": text, "logprob": value} for text, value in (top or {}).items()],
                }
            )
            for token, own, top in zip(tokens, logprobs["token_logprobs"], tops, strict=True)
        ]
        return {
            "tokens": tokens,
            "token_logprobs": [position["logprob"] for position in positions],
            "top_logprobs": [{top["token"]: top["logprob"] for top in each["top_logprobs"]} for each in positions],
            "text_offset": logprobs.get("text_offset"),
        }

    def _position(self, sampled: Json) -> Json:
        ranked = self._ranked(sampled)
        own = next((entry for entry in ranked if _names(entry) == _names(sampled)), None)
        listed = [{**_names(entry), "logprob": self._shown(entry, ranked[0])} for entry in ranked[: self.grant.listed]]
        return {
            **_names(sampled),
            "logprob": self._shown(own, ranked[0]) if own else WITHHELD,
            "top_logprobs": sorted(listed, key=lambda entry: -entry["logprob"]),
        }

    def _ranked(self, sampled: Json) -> list[Json]:
        """The entries that are certainly among the likeliest.

        vLLM lists the sampled token however unlikely it is, and entries can merge, so a place in the list
        proves nothing. The sampled token stays only if a listed one is less likely, or if it has half the mass.
        """
        entries = [entry for entry in sampled.get("top_logprobs") or [] if _is_value(entry.get("logprob"))]
        entries.sort(key=lambda entry: -entry["logprob"])
        while entries and _is_same(entries[-1], sampled) and entries[-1]["logprob"] < math.log(0.5):
            entries.pop()
        return entries[: self.grant.ranks]

    def _shown(self, entry: Json, likeliest: Json) -> float:
        temperature = self.grant.temperature
        if temperature is None:
            return self._blurred(entry, entry["logprob"])
        # A low temperature magnifies the logits, so the noise goes on before it. The gap to the likeliest token is
        # the same at every temperature, so its noise is too, and asking at many does not average it away.
        value = self._blurred(likeliest, likeliest["logprob"] * temperature)
        if entry is not likeliest:
            value += self._blurred(entry, (entry["logprob"] - likeliest["logprob"]) * temperature)
        return self._rounded(value / temperature)

    def _blurred(self, entry: Json, value: float) -> float:
        if self.policy.noise:
            value = Dither(self.policy.noise, self.noise_key).value(entry.get("token"), value)
        return self._rounded(value)

    def _rounded(self, value: float) -> float:
        return value if self.policy.decimals is None else round(value, self.policy.decimals)


def _is_value(value: Any) -> bool:
    """Not so for the stand-ins of minus infinity."""
    return type(value) in (int, float) and WITHHELD < value < math.inf


def _is_same(entry: Json, sampled: Json) -> bool:
    return entry["logprob"] == sampled.get("logprob") or _names(entry) == _names(sampled)


def _names(entry: Json) -> Json:
    return {name: entry[name] for name in _NAMES if name in entry}
