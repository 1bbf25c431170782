"""The private half over HTTP: tokens in, the states at the cut out, with each conversation's cache under a cap on
memory and age.
"""

import asyncio
import collections
import contextlib
import dataclasses
import re
import threading
import time
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import NamedTuple

import torch
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from holdback.guarding.asgi import Refusal
from holdback.guarding.auth import CUSTOMER
from holdback.guarding.keys import Customer
from holdback.guarding.monitoring import count_tokens
from holdback.guarding.usage import Usage
from holdback.ship.halves.caches import ID, PrivateCache
from holdback.ship.halves.private import PrivateHalf, Step, can_batch
from holdback.ship.serve import wire
from holdback.ship.serve.routing import PacedResponse, new_app
from holdback.ship.serve.scheduler import Job, Scheduler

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


Mark = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""From states and their token ids to the states that one customer gets."""

_NAME = re.compile(r"[0-9A-Za-z_-]{1,64}")
_SWEEP_SECONDS = 5
_RESEND = "Send it again from its first token."
_MAX_SMALL_TOKENS, _MAX_SMALL_WEIGHT, _MAX_BATCH_WEIGHT = 16, 32, 256
_PAST_TOKENS_PER_WEIGHT = 128
"""A request weighs one for each new token, and one for this many cached ones, which a batch has to copy."""


class _StatesJob(Job[bytes]):
    def __init__(self, customer: Customer, request: wire.StatesRequest, conversation: str | None) -> None:
        cached = len(request.tokens) * request.past_length
        super().__init__(customer, request.cost + cached / _PAST_TOKENS_PER_WEIGHT)
        self.request, self.conversation = request, conversation


class StateService:
    """Small requests are batched on one thread. Large ones run on two others, so no small one waits for a large one."""

    def __init__(
        self,
        half: PrivateHalf,
        conversations: Conversations,
        usage: Usage,
        mark_of: Callable[[str], Mark] | None = None,
    ) -> None:
        self.conversations, self.usage = conversations, usage
        self._half, self._mark_of = half, mark_of
        self._small = Scheduler(self._run_turn, batch_weight=_MAX_BATCH_WEIGHT if half.batches else 0)
        self._large = Scheduler(self._run_turn, threads=2)

    def close(self) -> None:
        self._small.close()
        self._large.close()

    def scheduler_of(self, job: _StatesJob) -> Scheduler[_StatesJob]:
        is_small = job.request.cost <= _MAX_SMALL_TOKENS and job.weight <= _MAX_SMALL_WEIGHT
        return self._small if is_small else self._large

    def _run_turn(self, jobs: list[_StatesJob]) -> None:
        groups: dict[object, list[tuple[_StatesJob, Step]]] = collections.defaultdict(list)
        for job in (job for job in jobs if not job.ended):
            with job.ending_on_failure():
                self.usage.require(job.customer, job.request.cost)
                step = Step(job.request.tokens, self._past(job))
                # Steps of about one size go together, so that little of a batch is padding.
                size = (step.tokens.shape[1] - 1).bit_length(), (step.past_length // 256).bit_length()
                groups[size if len(jobs) > 1 and can_batch(step) else job].append((job, step))
        for group in groups.values():
            self._run_group(group)

    def _run_group(self, group: list[tuple[_StatesJob, Step]]) -> None:
        if len(group) == 1:
            ((job, step),) = group
            with job.ending_on_failure():
                self._answer(job, step, self._half.run(*step))
            return
        try:
            found = self._half.run_together([step for _, step in group])
        except Exception:  # Each starts over alone, without a cache that may be half changed.
            for job, _ in group:
                self._run_turn([job])
            return
        for (job, step), states in zip(group, found, strict=True):
            with job.ending_on_failure():
                self._answer(job, step, states)

    def _answer(self, job: _StatesJob, step: Step, states: torch.Tensor) -> None:
        if self._mark_of is not None:
            states = self._mark_of(job.customer.name)(states, step.tokens[..., ID])
        body = wire.encode_states(states)
        if job.ended:
            return
        if job.conversation is not None and step.past is not None:
            self.conversations.put(job.customer.name, job.conversation, step.past)
        self.usage.charge(job.customer, job.request.cost)
        self.scheduler_of(job).deliver(job, body, len(body))
        job.end()

    def _past(self, job: _StatesJob) -> PrivateCache | None:
        if job.conversation is None:
            return None
        request, past = job.request, self.conversations.take(job.customer.name, job.conversation)
        if not request.past_length:
            return self._half.new_cache()
        if past is None or past.transcript is None:
            # Another customer's gets the same answer as one that never was.
            raise Refusal(404, "unknown_conversation", f"This key has no such conversation. {_RESEND}")
        held = wire.digests(past.transcript, request.past_length)
        # Equal rows stay where they are, which saves a copy of the cache.
        rows = [
            row if held[row : row + 1] == (digest,) else held.index(digest)
            for row, digest in enumerate(request.past_digests)
            if digest in held
        ]
        is_held = len(rows) == len(request.past_digests) and request.past_length <= past.length
        if not is_held or not past.rewind(rows, request.past_length):
            raise Refusal(409, "past_not_held", f"The conversation does not hold this past. {_RESEND}")
        return past


def states_app(service: StateService, split_id: str, limits: wire.Limits) -> Starlette:
    in_use: weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock] = weakref.WeakValueDictionary()

    async def sweep() -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            service.conversations.drop_expired()

    @contextlib.asynccontextmanager
    async def sweeping(_app: Starlette) -> AsyncIterator[None]:
        task = asyncio.create_task(sweep())
        yield
        task.cancel()

    def customer_of(request: Request) -> Customer:
        if request.headers.get(wire.SPLIT_HEADER) != split_id:
            message = "This server holds the private half of another model, or of another cut."
            raise Refusal(409, "other_split", message)
        customer: Customer = request.scope[CUSTOMER]
        return customer

    async def about(request: Request) -> Response:
        left = service.usage.left(customer_of(request))
        reply = wire.About(format_version=wire.FORMAT_VERSION, limits=limits, tokens_left=left)
        return JSONResponse(dataclasses.asdict(reply))

    async def states(request: Request) -> Response:
        customer, name = customer_of(request), request.headers.get(wire.CONVERSATION_HEADER)
        asked = wire.decode_request(await request.body(), limits)
        if (name is not None or asked.past_length) and not _NAME.fullmatch(name or ""):
            message = f"The header {wire.CONVERSATION_HEADER} must hold 1 to 64 letters, digits, - or _."
            raise Refusal(400, "malformed_header", message)
        for ended in request.headers.get(wire.ENDED_HEADER, "").split(",")[: wire.MOST_ENDED]:
            service.conversations.take(customer.name, ended)
        return PacedResponse(answer(request, _StatesJob(customer, asked, name)), wire.CONTENT_TYPE)

    async def answer(request: Request, job: _StatesJob) -> AsyncGenerator[bytes, None]:
        # Copies of a cache share a conversation, and each step must find what the last one left.
        name = job.conversation
        turn = in_use.setdefault((job.customer.name, name), asyncio.Lock()) if name else contextlib.nullcontext()
        async with turn, contextlib.aclosing(service.scheduler_of(job).outputs(job, request.receive)) as outputs:
            body = await anext(outputs)
            count_tokens(request.scope, job.request.cost)
            yield body

    routes = [Route(wire.STATES_ROUTE, states, methods=["POST"]), Route(wire.ABOUT_ROUTE, about)]
    return new_app(routes, lifespan=sweeping)
