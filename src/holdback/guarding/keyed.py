"""The guard of a server whose callers have keys."""

import contextlib
import functools
from collections.abc import Callable

from holdback.guarding import asgi, counting
from holdback.guarding.accounts import Accounts, Reservation
from holdback.guarding.adapters import AdapterAccess
from holdback.guarding.asgi import App, Json, Receive, Refusal, Scope
from holdback.guarding.auth import CUSTOMER
from holdback.guarding.keys import Keys
from holdback.guarding.middleware import GuardMiddleware
from holdback.guarding.options import GuardPolicy
from holdback.guarding.replies import GuardedReply, ReplyReader
from holdback.guarding.requests import Admitted
from holdback.guarding.routes import MODELS, ROUTES, GuardedRoute

_WORTH_COUNTING = 1024
"""A prompt with a higher bound is counted by the server if its answer ended without a count."""


class KeyedGuard(GuardMiddleware):
    """Sits inside `AuthMiddleware`, and holds each key to its quota, its adapters and its share of the server."""

    def __init__(self, app: App, policy: GuardPolicy, accounts: Accounts, keys: Keys) -> None:
        super().__init__(app, policy)
        self._accounts = accounts
        self._binds_adapters = keys.assigns_adapters
        self._assigned = {name for customer in keys.customers for name in customer.adapters or ()}

    async def _access(self, scope: Scope) -> AdapterAccess:
        return AdapterAccess(scope[CUSTOMER].adapters, self._assigned, await self._upstream.listing(scope))

    async def _model_filter(self, scope: Scope, route: GuardedRoute) -> Callable[[list[Json]], list[Json]]:
        if not self._binds_adapters:
            return list
        access = await self._access(scope)
        loaded = None
        if route is ROUTES[MODELS] and access.may_apply_adapters_unasked:
            loaded = await self._upstream.loaded_adapters(scope, None)
        return functools.partial(access.shown, loaded=loaded)

    async def _serve(self, scope: Scope, listen: Receive, reply: GuardedReply, request: Admitted) -> None:
        route, body = request.route, request.body
        access = await self._access(scope) if self._binds_adapters else None
        if access:
            access.check(request)
            reply.reword = access.concealed
        if not route.runs_model:
            return await super()._serve(scope, listen, reply, request)
        self._accounts.require_quota(scope[CUSTOMER])
        if route.length_fields:
            await self._trials.adapt(scope, request)
        if access and access.may_apply_adapters_unasked:
            access.bind(request, await self._upstream.loaded_adapters(scope, body.get("model")))
        if body.get("stream") and route.api in ("chat", "completions"):
            reply.shows_usage = bool(body.get("stream_options", {}).get("include_usage"))
            body["stream_options"] = {"include_usage": True}
        async with self._accounts.reserving(scope[CUSTOMER], request, scope, self._upstream) as reservation:
            reply.pay = lambda: reservation.cover(sum(reader.tally.due() for reader in reply.parts))
            reply.settle = lambda: _settle(reservation, reply, request)
            try:
                # Each choice goes alone. It then has a count of its own, and waits for a slot of its own.
                await self._relay(scope, listen, reply, request, request.parts(self._key, one_choice_each=True))
                await self._count_lost_prompts(scope, reply, route)
            finally:
                reply.settle()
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


def _settle(reservation: Reservation, reply: GuardedReply, request: Admitted) -> None:
    """A part that the server refused is free. A prompt is paid for once, however many choices it has."""
    by_prompt: dict[int, list[ReplyReader]] = {}
    for reader in reply.parts:
        if reader.sent and reader.status < 400:
            by_prompt.setdefault(reader.part.first_index // request.body.get("n", 1), []).append(reader)
    used = 0
    for readers in by_prompt.values():
        bound = counting.most_read(readers[0].part.body, request.route)
        counts = [reader.tally.read for reader in readers if reader.tally.read is not None]
        if counts:
            used += max(counts)
            reservation.unforeseen = max(reservation.unforeseen, max(counts) - bound)
        elif not any(reader.complete and reader.tally.counted is not None for reader in readers):
            # A finished count that names no prompt means 0, which Ollama leaves out.
            used += min(bound, reservation.prompt)
        used += sum(reader.tally.written() for reader in readers)
    reservation.settle(used)
