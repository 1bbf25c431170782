"""The noise that `guard --noise` adds to log-probabilities, which is also the noise that the model audit attacks."""

import hashlib
import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from holdback.stats import Floats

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
