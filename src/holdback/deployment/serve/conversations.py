"""The private layers' caches, by customer and conversation, under a cap on memory and on age."""

import collections
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from holdback.deployment.halves.caches import PrivateCache
from holdback.web.asgi import Refusal

_OVERHEAD_BYTES = 64 * 2**10
"""The Python objects around a cache's tensors, which would let a flood of tiny conversations pass the cap."""


class _Kept(NamedTuple):
    cache: PrivateCache
    size: int
    used: float


class Conversations:
    """Losing one is no error: its client sends it again."""

    def __init__(self, capacity_bytes: int, expiry_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._capacity, self._expiry, self._clock = capacity_bytes, expiry_seconds, clock
        # Each customer's, from the least recently used on.
        self._kept: dict[str, dict[str, _Kept]] = collections.defaultdict(dict)
        self._sizes: collections.Counter[str] = collections.Counter()
        self._lock = threading.RLock()

    @property
    def nbytes(self) -> int:
        with self._lock:
            return self._sizes.total()

    def take(self, customer: str, name: str) -> PrivateCache | None:
        """It is gone until it is put back, so a request that fails leaves nothing half-changed."""
        with self._lock:
            if (kept := self._kept[customer].pop(name, None)) is None:
                return None
            self._sizes[customer] -= kept.size
        return None if self._has_expired(kept) else kept.cache

    def put(self, customer: str, name: str, cache: PrivateCache) -> None:
        if (size := cache.nbytes + _OVERHEAD_BYTES) > self._capacity:
            message = "The conversation needs more than the server's whole cache. Send fewer or shorter rows."
            raise Refusal(400, "cache_too_small", message)
        with self._lock:
            while self.nbytes + size > self._capacity:
                # Whoever holds the most pays, so that one customer cannot push the others out.
                ((greediest, _),) = self._sizes.most_common(1)
                self.take(greediest, next(iter(self._kept[greediest])))
            self._kept[customer][name] = _Kept(cache, size, self._clock())
            self._sizes[customer] += size

    def drop_expired(self) -> None:
        with self._lock:
            for customer, own in self._kept.items():
                for name in [name for name, kept in own.items() if self._has_expired(kept)]:
                    self.take(customer, name)

    def _has_expired(self, kept: _Kept) -> bool:
        return self._clock() - kept.used > self._expiry
