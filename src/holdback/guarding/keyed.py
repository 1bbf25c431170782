"""The guard of a server whose callers have keys."""

import asyncio
import contextlib
import functools
from collections.abc import Callable

from holdback.guarding import asgi, counting
from holdback.guarding.accounts import Accounts, Reservation
from holdback.guarding.adapters import AdapterAccess
from holdback.guarding.asgi import App, Json, Receive, Refusal, Scope
from holdback.guarding.auth import CUSTOMER
from holdback.guarding.keys import Keys
from holdback.guarding.marking import Marker
from holdback.guarding.middleware import GuardMiddleware
from holdback.guarding.options import GuardPolicy
from holdback.guarding.replies import GuardedReply, ReplyReader
from holdback.guarding.requests import Admitted
from holdback.guarding.routes import MODELS, ROUTES, GuardedRoute
from holdback.guarding.sealed import sealed_names
from holdback.guarding.secret_files import find_secret
from holdback.guarding.usage import Usage

_WORTH_COUNTING = 1024
"""A prompt with a higher bound is counted by the server if its answer ended without a count."""


class KeyedGuard(GuardMiddleware):
    """Sits inside `AuthMiddleware`, and holds each key to its quota, its adapters and its share of the server."""

    def __init__(
        self, app: App, policy: GuardPolicy, accounts: Accounts, keys: Keys, usage: Usage, marker: Marker | None
    ) -> None:
        super().__init__(app, policy, secret=find_secret("noise", keys.path), marker=marker)
        self._accounts = accounts
        self._keys = keys
        self._earlier_grants = usage.grants()

    async def _access(self, scope: Scope) -> AdapterAccess | None:
        """None if no customer has ever had an adapter. One stays closed after its table is revoked or deleted."""
        grants = self._earlier_grants | self._keys.grants
        sealed = sealed_names(self._keys.path)
        if not (grants or sealed or self._keys.assigns_adapters):
            return None
        customer = scope[CUSTOMER]
        assigned = {*customer.adapters, *sealed, *(adapter for name, adapter in grants if name != customer.name)}
        lost = {adapter for _, adapter in grants} - assigned
        return AdapterAccess(customer.adapters, assigned, lost, await self._upstream.listing(scope))

    async def _model_filter(self, scope: Scope, route: GuardedRoute) -> Callable[[list[Json]], list[Json]]:
        access = await self._access(scope)
        if access is None:
            return list
        loaded = None
        if route is ROUTES[MODELS] and access.may_apply_adapters_unasked:
            loaded = await self._upstream.loaded_adapters(scope, None)
        return functools.partial(access.shown, loaded=loaded)

    async def _serve(self, scope: Scope, listen: Receive, reply: GuardedReply, request: Admitted) -> None:
        route, body = request.route, request.body
        access = await self._access(scope)
        if access:
            access.check(request)
            reply.reword = access.concealed
        if not route.runs_model:
            await super()._serve(scope, listen, reply, request)
            return
        self._accounts.require_quota(scope[CUSTOMER])
        if route.length_fields:
            await self._trials.adapt(scope, request)
        if access and access.may_apply_adapters_unasked:
            access.bind(request, await self._upstream.loaded_adapters(scope, body.get("model")))
        if body.get("stream") and route.api in ("chat", "completions"):
            reply.shows_usage = bool(body.get("stream_options", {}).get("include_usage"))
            body["stream_options"] = {"include_usage": True}
        await self._serve_unless_abandoned(scope, listen, reply, request)

    async def _serve_unless_abandoned(
        self, scope: Scope, listen: Receive, reply: GuardedReply, request: Admitted
    ) -> None:
        """A caller who hangs up before anything was sent to the server leaves the queues, and pays nothing."""
        hang_up = asyncio.create_task(asgi.until_disconnect(listen))
        answer = asyncio.create_task(self._serve_paid(scope, listen, reply, request))

        def leave_the_queue(_: object) -> None:
            if not any(reader.sent for reader in reply.parts):
                answer.cancel()

        hang_up.add_done_callback(leave_the_queue)
        try:
            await answer
        except asyncio.CancelledError:
            serving = asyncio.current_task()
            if serving and serving.cancelling():
                # The guard is stopping, or the reply's time is up.
                raise
        finally:
            hang_up.cancel()

    async def _serve_paid(self, scope: Scope, listen: Receive, reply: GuardedReply, request: Admitted) -> None:
        async with self._accounts.reserving(scope[CUSTOMER], request, scope, self._upstream) as reservation:
            bill = _Bill(reservation, reply, request)
            reply.pay = bill.pay
            reply.settle = bill.settle
            try:
                # Each choice goes alone. It then has a count of its own, and waits for a slot of its own.
                await self._relay(scope, listen, reply, request, request.parts(self._key, one_choice_each=True))
                await self._count_lost_prompts(scope, reply, request.route)
            finally:
                bill.settle()
                asgi.visit_of(scope).tokens = reservation.charged

    def _turn(self, scope: Scope) -> contextlib.AbstractAsyncContextManager[None]:
        return self._accounts.turn(scope[CUSTOMER])

    async def _count_lost_prompts(self, scope: Scope, reply: GuardedReply, route: GuardedRoute) -> None:
        """A stream that was dropped has no count, and the bound is about four times too high for prose.

        The server has read a prompt whose answer had begun, so most have it in their cache.
        """
        for reader in reply.parts:
            is_lost = reader.tally.has_text and reader.tally.read is None and not reader.part.repeats_prompt
            if is_lost and route.length_fields and counting.most_read(reader.part.body, route) > _WORTH_COUNTING:
                with contextlib.suppress(Refusal):
                    async with self._turn(scope):
                        reader.tally.note_read(await self._upstream.prompt_tokens(scope, route, reader.part.body))


class _Bill:
    """What one request costs its key, from the replies to its parts."""

    def __init__(self, reservation: Reservation, reply: GuardedReply, request: Admitted) -> None:
        self._reservation, self._reply, self._request = reservation, reply, request
        self._echoes: dict[ReplyReader, int] = {}

    def pay(self) -> None:
        self._reservation.cover(sum(map(self._written, self._reply.parts)))

    def settle(self) -> None:
        """A prompt is paid for once, however many choices it has. What the server refused is free."""
        sent = [reader for reader in self._reply.parts if reader.sent]
        answered = [reader for reader in sent if reader.status < 400]
        if len(answered) < len(sent) and not self._reply.streams:
            # The caller got the error, and nothing of the other parts.
            answered = []
        by_prompt: dict[int, list[ReplyReader]] = {}
        for reader in answered:
            by_prompt.setdefault(reader.part.first_index // self._request.body.get("n", 1), []).append(reader)
        self._reservation.settle(sum(map(self._read, by_prompt.values())) + sum(map(self._written, answered)))

    def _read(self, readers: list[ReplyReader]) -> int:
        """The tokens of the prompt that these parts share."""
        bound = counting.most_read(readers[0].part.body, self._request.route)
        counts = [reader.tally.read for reader in readers if reader.tally.read is not None]
        if counts:
            self._reservation.unforeseen = max(self._reservation.unforeseen, max(counts) - bound)
            return max(counts)
        if any(reader.complete and reader.tally.counted is not None for reader in readers):
            # A finished count that names no prompt means 0, which Ollama leaves out.
            return 0
        return min(bound, self._reservation.prompt)

    def _written(self, reader: ReplyReader) -> int:
        if reader not in self._echoes:
            self._echoes[reader] = counting.echo_tokens(reader.part.body)
        return reader.tally.written(self._reservation.longest, self._echoes[reader])
