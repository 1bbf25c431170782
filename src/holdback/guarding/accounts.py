"""What each key may take of the server behind the guard: its quota of tokens, and its share of the slots."""

import asyncio
import collections
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from holdback.guarding import counting
from holdback.guarding.asgi import Refusal, Scope
from holdback.guarding.keys import Customer
from holdback.guarding.requests import OUTPUT_TOKENS, USUAL_TOKENS, Admitted
from holdback.guarding.upstream import Upstream
from holdback.guarding.usage import Usage

_ACTIVE_SECONDS = 10
"""A key keeps its share this long, so that one who asks and waits finds a slot free."""
_TEMPLATE_TOKENS = 4096
"""Room for the text that the server adds to a prompt. A key with less to spare runs one request at a time."""
_LONGEST_PROMPT_TOKEN = 8
"""In bytes, on average. A prompt that would not fit even so is refused without being counted."""
_VAIN_COUNTS_A_MINUTE = 8
_AMPLE_TOKENS = 4 * OUTPUT_TOKENS


@dataclass
class _Account:
    queue: asyncio.Lock = field(default_factory=asyncio.Lock)
    slot_freed: asyncio.Event = field(default_factory=asyncio.Event)
    settled: asyncio.Condition = field(default_factory=asyncio.Condition)
    running: int = 0
    reservations: int = 0
    last_seen: float = 0.0
    template_tokens: int = 0
    """The most by which a prompt of this key has passed its bound, as under a long system prompt of the owner's."""
    vain_counts: list[float] = field(default_factory=list)
    """When the server counted a prompt for a request that was then refused."""


class Reservation:
    """What was charged in advance for one request. Until it is settled, all of it counts as spent."""

    def __init__(self, usage: Usage, customer: Customer, prompt: int, answer: int) -> None:
        self._usage, self._customer = usage, customer
        self.prompt = prompt
        self._answer = answer
        self.charged = prompt + answer
        self.unforeseen = 0
        """By how much the server's count of a prompt passed the guard's bound."""
        self._withheld = False

    def cover(self, written: int) -> None:
        """Charges for an answer that is longer than was reserved, or refuses it."""
        if (more := written - self._answer) <= 0:
            return
        try:
            self._usage.charge(self._customer, more)
        except Refusal:
            self._withheld = True
            raise
        self._answer += more
        self.charged += more

    def settle(self, used: int) -> None:
        """Corrects the charge, which may be done again. What the key could not pay for was not sent, and is free."""
        if self._withheld:
            used = min(used, self.charged)
        self._usage.settle(self._customer, self.charged, used)
        self.charged = used


class Accounts:
    def __init__(self, usage: Usage, slots: int) -> None:
        self._usage, self._slots = usage, slots
        self._accounts: dict[str, _Account] = collections.defaultdict(_Account)
        self.waiting = 0

    @contextlib.asynccontextmanager
    async def reserving(
        self, customer: Customer, request: Admitted, scope: Scope, upstream: Upstream
    ) -> AsyncIterator[Reservation]:
        """Charges the most that a request can cost first, so that no crash or burst of requests passes the quota."""
        account = self._accounts[customer.name]
        prompt = counting.most_read(request.body, request.route) + len(request.prompts) * account.template_tokens
        is_open = bool(request.route.length_fields) and not request.max_tokens
        context = await self._context(customer, request, scope, upstream) if is_open else None
        longest = (context or OUTPUT_TOKENS // request.choices) if is_open else request.max_tokens or 0
        answer = request.choices * longest

        def has_room() -> bool:
            spare = (account.reservations + 1) * _TEMPLATE_TOKENS
            return not account.reservations or self._left(customer) >= prompt + answer + spare

        async with account.settled:
            # What this key's other requests leave unused comes back.
            await account.settled.wait_for(has_room)
            counted = None
            if _needs_count(request, prompt, self._left(customer)):
                counted = await self._counted(account, request, scope, upstream)
            prompt = counted or prompt
            if is_open:
                answer = request.choices * _limit_to_quota(request, self._left(customer), prompt, context)
            request.spell_out_limit()
            self._usage.charge(customer, prompt + answer)
            if counted:
                account.vain_counts.pop()
            account.reservations += 1
        reservation = Reservation(self._usage, customer, prompt, answer)
        try:
            yield reservation
        finally:
            account.template_tokens = max(account.template_tokens, min(reservation.unforeseen, _TEMPLATE_TOKENS))
            account.reservations -= 1
            async with account.settled:
                account.settled.notify_all()

    def require_quota(self, customer: Customer) -> None:
        """Refuses a key that has nothing left, and nothing that could come back."""
        if not self._accounts[customer.name].reservations:
            self._usage.require(customer, 1)

    def _left(self, customer: Customer) -> int:
        return self._usage.left(customer) or 0

    async def _context(self, customer: Customer, request: Admitted, scope: Scope, upstream: Upstream) -> int | None:
        """The server's context, where a limit that is made up could pass it."""
        if request.states_limit or not USUAL_TOKENS <= self._left(customer) < _AMPLE_TOKENS:
            return None
        return (await upstream.listing(scope)).context

    @staticmethod
    async def _counted(account: _Account, request: Admitted, scope: Scope, upstream: Upstream) -> int | None:
        """The server's count of the prompt. It is free if the request is then refused, so few of those are made."""
        now = time.monotonic()
        account.vain_counts = [then for then in account.vain_counts if then > now - 60]
        if len(account.vain_counts) >= _VAIN_COUNTS_A_MINUTE:
            return None
        account.vain_counts.append(now)
        return await upstream.prompt_tokens(scope, request.route, request.body)

    @contextlib.asynccontextmanager
    async def turn(self, customer: Customer) -> AsyncIterator[None]:
        """Requests wait here, each behind its own key's, and not in the server's queue, which serves in order."""
        account = self._accounts[customer.name]
        account.last_seen = time.monotonic()
        self.waiting += 1
        try:
            async with account.queue:
                while account.running and account.running >= self._share():
                    account.slot_freed.clear()
                    await account.slot_freed.wait()
        finally:
            self.waiting -= 1
        account.running += 1
        try:
            yield
        finally:
            account.running -= 1
            account.last_seen = time.monotonic()
            account.slot_freed.set()

    def _share(self) -> int:
        since = time.monotonic() - _ACTIVE_SECONDS
        active = sum(bool(each.running or each.last_seen > since) for each in self._accounts.values())
        # Keys that compete leave a slot for the next to come.
        return self._slots if active == 1 else (self._slots - 1) // active


def _needs_count(request: Admitted, bound: int, left: int) -> bool:
    """Whether the bound on a prompt would refuse a request that may well fit, or cut its answer short."""
    if not request.route.length_fields or len(request.prompts) > 1:
        return False
    least_answer = request.choices * (request.max_tokens or 1)
    if left < bound // _LONGEST_PROMPT_TOKEN + least_answer:
        return False
    return left < bound + (least_answer if request.max_tokens else bound)


def _limit_to_quota(request: Admitted, left: int, prompt: int, context: int | None) -> int:
    """Gives a request with no limit one, unless its key can pay for the longest answer. Returns a choice's charge."""
    share = max(1, (left - prompt) // request.choices)
    longest = OUTPUT_TOKENS // request.choices
    # A context holds the prompt too.
    can_pay = left >= request.choices * context if context else share >= longest
    if can_pay and not request.states_limit:
        # The server's own default stands, and a longer answer is paid for as it comes.
        return min(share, USUAL_TOKENS)
    if context and context > prompt:
        longest = context - prompt
    if context or share < USUAL_TOKENS:
        request.keep_default_limit()
    request.limit_to(min(share, longest))
    return request.max_tokens or share
