"""What each key may take of the server behind the guard: its quota of tokens, and its share of the slots.

A request is charged the most that it can cost before it runs, so one that is in flight at a crash keeps its charge.
A key that is alone may fill the slots, and keys that were busy of late share all but one of them equally.
"""

import asyncio
import collections
import contextlib
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field

from holdback.guarding import counting
from holdback.guarding.asgi import Refusal, Scope
from holdback.guarding.keys import LARGEST_QUOTA, Customer
from holdback.guarding.requests import COMPLETION_TOKENS, OUTPUT_TOKENS, USUAL_TOKENS, Admitted
from holdback.guarding.upstream import Listing, Upstream
from holdback.guarding.usage import Usage, today

_ACTIVE_SECONDS = 10
"""A key keeps its share this long, so that one who asks and waits finds a slot free."""
_TEMPLATE_TOKENS = 4096
"""Room for the text that the server adds to a prompt. A key with less to spare runs one request at a time."""
_LONGEST_PROMPT_TOKEN = 8
"""In bytes, on average. A prompt that would not fit even so is refused without being counted."""
_VAIN_COUNTS_A_MINUTE = 8
_STEP_TOKENS = 1024
"""A long answer is paid for this much at a time, so that few of its tokens wait for the usage file."""


@dataclass
class _Account:
    slot_queue: asyncio.Lock = field(default_factory=asyncio.Lock)
    slot_freed: asyncio.Event = field(default_factory=asyncio.Event)
    quota_queue: asyncio.Lock = field(default_factory=asyncio.Lock)
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    running: int = 0
    reservations: list["Reservation"] = field(default_factory=list)
    last_seen: float = 0.0
    template_tokens: int = 0
    """The most by which a prompt of this key has passed its bound, as under a long system prompt of the owner's."""
    vain_counts: list[float] = field(default_factory=list)
    """When the server counted a prompt for a request that was then refused."""


@dataclass(frozen=True)
class Allowance:
    """What one choice of a request may write, in tokens."""

    longest: int
    """The most that the server will write."""
    held: int
    """What is set aside for it."""
    new_limit: int | None = None
    """The limit that the request must be given."""


class Reservation:
    """What is set aside for one request.

    The prompt and the start of the answer are charged at once, and the rest before it is sent. Until then the rest is
    held in memory only, so a crash takes little more from a key than it was sent.
    """

    def __init__(self, usage: Usage, customer: Customer, prompt: int, choices: int, allowance: Allowance) -> None:
        self._usage, self._customer = usage, customer
        self.prompt = prompt
        self.longest = allowance.longest
        answer = choices * allowance.held
        usage.require(customer, prompt + answer)
        self.charged = prompt + min(answer, USUAL_TOKENS)
        self._day = today()
        usage.charge(customer, self.charged, self._day)
        self.held = prompt + answer - self.charged
        self.unforeseen = 0
        """By how much the server's count of a prompt passed the guard's bound."""
        self._withheld = False

    def cover(self, written: int) -> None:
        """Charges for an answer that has grown past what was paid for, or refuses it."""
        self._usage.require_key(self._customer)
        unpaid = self.prompt + written - self.charged
        if unpaid <= 0:
            return
        tokens = max(unpaid, min(self.held, _STEP_TOKENS))
        try:
            self._usage.charge(self._customer, tokens, self._day)
        except Refusal:
            self._withheld = True
            raise
        self.charged += tokens
        self.held = max(0, self.held - tokens)

    def settle(self, used: int) -> None:
        """Corrects the charge, which may be done again. What the key could not pay for was not sent, and is free."""
        if self._withheld:
            used = min(used, self.charged)
        self._usage.settle(self._customer, self.charged, used, self._day)
        self.charged = used
        self.held = 0


class Accounts:
    def __init__(self, usage: Usage, slots: int) -> None:
        self._usage, self._slots = usage, slots
        self._accounts: dict[str, _Account] = collections.defaultdict(_Account)
        self.waiting = 0

    @contextlib.asynccontextmanager
    async def reserving(
        self, customer: Customer, request: Admitted, scope: Scope, upstream: Upstream
    ) -> AsyncIterator[Reservation]:
        """Sets aside the most that a request can cost, so that no burst of requests passes the quota."""
        account = self._accounts[customer.name]
        prompt = counting.most_read(request.body, request.route) + len(request.prompts) * account.template_tokens
        listing = await upstream.listing(scope) if _is_open(request) else Listing([])
        most = prompt + request.choices * _longest_answer(request, listing)

        async with self._room_for(customer, most):
            counted = None
            if _needs_count(request, prompt, self._free(customer)):
                counted = await self._counted(account, request, scope, upstream)
            prompt = counted or prompt
            allowance = allowance_for(request, listing, self._free(customer), prompt)
            if allowance.new_limit:
                request.limit_to(allowance.new_limit)
            request.spell_out_limit()
            reservation = Reservation(self._usage, customer, prompt, request.choices, allowance)
            account.reservations.append(reservation)
            if counted:
                account.vain_counts.pop()
        try:
            yield reservation
        finally:
            account.template_tokens = max(account.template_tokens, min(reservation.unforeseen, _TEMPLATE_TOKENS))
            account.reservations.remove(reservation)
            account.settled.set()

    @contextlib.asynccontextmanager
    async def _room_for(self, customer: Customer, tokens: int) -> AsyncIterator[None]:
        """Waits until the key has these tokens free, or no other request that could give some back."""
        account = self._accounts[customer.name]

        def has_room() -> bool:
            spare = (len(account.reservations) + 1) * _TEMPLATE_TOKENS
            return not account.reservations or self._free(customer) >= tokens + spare

        async with contextlib.AsyncExitStack() as stack:
            with self._counted_as_waiting():
                await stack.enter_async_context(account.quota_queue)
                while not has_room():
                    account.settled.clear()
                    await account.settled.wait()
            yield

    def require_quota(self, customer: Customer) -> None:
        """Refuses a key that has nothing left, and nothing that could come back."""
        if not self._accounts[customer.name].reservations:
            self._usage.require(customer, 1)

    def _free(self, customer: Customer) -> int:
        """What is left of the quota, and not held for another request."""
        held = sum(each.held for each in self._accounts[customer.name].reservations)
        left = self._usage.left(customer)
        return (LARGEST_QUOTA if left is None else left) - held

    @contextlib.contextmanager
    def _counted_as_waiting(self) -> Iterator[None]:
        self.waiting += 1
        try:
            yield
        finally:
            self.waiting -= 1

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
        with self._counted_as_waiting():
            async with account.slot_queue:
                while account.running and account.running >= self._share():
                    account.slot_freed.clear()
                    await account.slot_freed.wait()
        self._usage.require_key(customer)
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


def allowance_for(request: Admitted, listing: Listing, free: int, prompt: int) -> Allowance:
    """A request with no limit is given one, unless its key can pay for the longest answer."""
    longest = _longest_answer(request, listing)
    if not _is_open(request):
        return Allowance(longest, held=longest)
    affordable = max(1, (free - prompt) // request.choices)
    # This context holds the prompt too, and the server refuses a limit past it.
    context = listing.context
    can_pay = free >= request.choices * context if context else affordable >= longest
    if can_pay and not request.states_limit:
        # The server's own default stands, and a longer answer is paid for as it comes.
        return Allowance(longest, held=min(affordable, longest, USUAL_TOKENS))
    limit = min(affordable, longest)
    if context and context > prompt:
        limit = min(limit, context - prompt)
    has_short_default = request.route.api == "completions" and not request.states_limit
    if has_short_default and (context or affordable < USUAL_TOKENS):
        limit = min(limit, COMPLETION_TOKENS)
    return Allowance(limit, held=limit, new_limit=limit)


def _is_open(request: Admitted) -> bool:
    """Whether it writes text, and sets no end to it."""
    return bool(request.route.length_fields) and not request.max_tokens


def _longest_answer(request: Admitted, listing: Listing) -> int:
    """Of one choice."""
    if not _is_open(request):
        return request.max_tokens or 0
    if listing.context:
        return listing.context
    allowed = OUTPUT_TOKENS // request.choices
    return min(allowed, _slot_context(listing) or allowed)


def _slot_context(listing: Listing) -> int | None:
    """That of llama.cpp, which ends an answer there but takes any limit."""
    sizes = [model["meta"].get("n_ctx") if isinstance(model.get("meta"), dict) else None for model in listing.models]
    if sizes and all(type(size) is int for size in sizes):
        return max(size or 0 for size in sizes)
    return None
