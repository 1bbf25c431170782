"""Cutting a reply's log-probabilities down to what was granted, in each API's shape, and the noise of `--noise`."""

import hashlib
import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

from holdback.guarding.asgi import Json
from holdback.guarding.options import GuardPolicy

if TYPE_CHECKING:
    from holdback.core.stats import Floats


_WORD = 2**64 - 1


@dataclass(frozen=True)
class Dither:
    """Rounds to steps of `spread`, then adds Gaussian noise of that standard deviation.

    The draw depends on the token and the rounded value, as one state can be asked for in endless ways. Rounding comes
    first, so that neither a server's jitter nor learning the draws gets below the noise.
    """

    spread: float
    key: bytes
    """Up to 64 secret bytes."""

    def value(self, token: object, logprob: float) -> float:
        step = round(logprob / self.spread)
        return min(0.0, (step + float(_draw(step & _WORD, *self._salts(token), math))) * self.spread)

    def array(self, logprobs: "Floats", tokens: Iterable[object] | None = None) -> "Floats":
        """`value` of every entry. The last axis is over `tokens`, which are 0, 1, ... unless given."""
        import numpy as np

        names = range(logprobs.shape[-1]) if tokens is None else tokens
        inner, outer = np.array([self._salts(token) for token in names], dtype=np.uint64).T
        steps = np.rint(np.asarray(logprobs, dtype=np.float64) / self.spread)
        words = np.where(np.isfinite(steps), steps, 0).astype(np.int64).view(np.uint64)
        noisy: Floats = np.minimum(0.0, (steps + _draw(words, inner, outer, np)) * self.spread)
        return noisy

    def _salts(self, token: object) -> tuple[int, int]:
        return struct.unpack("<2Q", hashlib.blake2b(ascii(str(token)).encode(), key=self.key, digest_size=16).digest())


def _draw(step: Any, inner: Any, outer: Any, maths: ModuleType) -> Any:
    """A standard normal by SplitMix64 and Box-Muller, in arithmetic that Python's integers and uint64 arrays share."""
    bits = step
    for salt in (inner, outer):
        bits = bits ^ salt
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _WORD
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _WORD
        bits = bits ^ bits >> 31
    radius, angle = ((bits >> 40) + 0.5) / 2**24, (bits & 0xFFFFFF) / 2**24
    return maths.sqrt(-2 * maths.log(radius)) * maths.cos(2 * math.pi * angle)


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
