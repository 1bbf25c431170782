"""What each key may take of the server behind the guard: its quota of tokens, and its share of the slots."""

import asyncio
import collections
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from holdback.proxy.requests import USUAL_TOKENS, Admitted
from holdback.web.keys import Customer
from holdback.web.usage import Usage

_ACTIVE_SECONDS = 10
"""A key keeps its share this long, so that one who asks and waits finds a slot free."""


@dataclass
class _Account:
    queue: asyncio.Lock = field(default_factory=asyncio.Lock)
    slot_freed: asyncio.Event = field(default_factory=asyncio.Event)
    settled: asyncio.Condition = field(default_factory=asyncio.Condition)
    running: int = 0
    reserved: int = 0
    last_seen: float = 0.0


class Accounts:
    def __init__(self, usage: Usage, slots: int) -> None:
        self._usage, self._slots = usage, slots
        self._accounts: dict[str, _Account] = collections.defaultdict(_Account)
        self.waiting = 0

    @contextlib.asynccontextmanager
    async def reserving(self, customer: Customer, request: Admitted, used: Callable[[], int]) -> AsyncIterator[None]:
        """Charges all that may be written first, so that neither a crash nor many requests at once pass the quota."""
        account, samples = self._accounts[customer.name], bool(request.route.length_fields)

        def wanted() -> int:
            return request.choices * (request.max_tokens or USUAL_TOKENS) if samples else 1

        def left() -> int:
            return self._usage.left(customer) or 0

        async with account.settled:
            # What this key's other requests leave unused comes back.
            await account.settled.wait_for(lambda: not account.reserved or left() >= wanted())
        if samples and not request.max_tokens and left() < wanted():
            request.limit_to(max(1, left() // request.choices))
        request.spell_out_limit()
        self._usage.charge(customer, reserved := wanted())
        account.reserved += reserved
        try:
            yield
        finally:
            self._usage.settle(customer, reserved, used())
            account.reserved -= reserved
            async with account.settled:
                account.settled.notify_all()

    @contextlib.asynccontextmanager
    async def turn(self, customer: Customer, choices: int) -> AsyncIterator[None]:
        """Requests wait here, each behind its own key's, and not in the server's queue, which serves in order."""
        account = self._accounts[customer.name]
        account.last_seen = time.monotonic()
        self.waiting += 1
        try:
            async with account.queue:
                while account.running and account.running + choices > self._share():
                    account.slot_freed.clear()
                    await account.slot_freed.wait()
        finally:
            self.waiting -= 1
        account.running += choices
        try:
            yield
        finally:
            account.running -= choices
            account.last_seen = time.monotonic()
            account.slot_freed.set()

    def _share(self) -> int:
        since = time.monotonic() - _ACTIVE_SECONDS
        active = sum(bool(each.running or each.last_seen > since) for each in self._accounts.values())
        # Keys that compete leave a slot for the next to come.
        return self._slots if active == 1 else (self._slots - 1) // active
