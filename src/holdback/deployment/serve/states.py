"""The private half over HTTP: tokens in, the states at the cut out."""

import asyncio
import contextlib
import dataclasses
import re
from collections.abc import AsyncIterator, Sequence

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from holdback.deployment import wire
from holdback.deployment.halves.caches import PrivateCache
from holdback.deployment.halves.private import PrivateHalf
from holdback.deployment.serve.conversations import Conversations
from holdback.deployment.serve.gate import CUSTOMER, Worker, new_app
from holdback.web.asgi import Refusal
from holdback.web.keys import Customer
from holdback.web.usage import Usage

_NAME = re.compile(r"[0-9A-Za-z_-]{1,64}")
_SWEEP_SECONDS = 5
_RESEND = "Send it again from its first token."


@dataclasses.dataclass(frozen=True)
class StateService:
    half: PrivateHalf
    split_id: str
    limits: wire.Limits
    conversations: Conversations
    usage: Usage

    def answer(self, customer: Customer, request: wire.Request, name: str | None, ended: Sequence[str]) -> bytes:
        for each in ended:
            self.conversations.take(customer.name, each)
        self.usage.require(customer, request.cost)
        past = None if name is None else self._past(customer, name, request)
        self.usage.charge(customer, request.cost)
        states = self.half.run(request.tokens, past)
        if name is not None and past is not None:
            self.conversations.put(customer.name, name, past)
        return wire.encode_states(states)

    def _past(self, customer: Customer, name: str, request: wire.Request) -> PrivateCache:
        past = self.conversations.take(customer.name, name)
        if not request.past_length:
            return self.half.new_cache()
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
        is_held = len(rows) == len(request.past_digests) and request.past_length <= past.transcript.shape[1]
        if not is_held or not past.rewind(rows, request.past_length):
            raise Refusal(409, "past_not_held", f"The conversation does not hold this past. {_RESEND}")
        return past


def states_app(service: StateService, worker: Worker) -> Starlette:
    async def sweep() -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            await worker.submit(service.conversations.drop_expired)

    @contextlib.asynccontextmanager
    async def sweeping(_app: Starlette) -> AsyncIterator[None]:
        task = asyncio.create_task(sweep())
        yield
        task.cancel()

    def customer_of(request: Request) -> Customer:
        if request.headers.get(wire.SPLIT_HEADER) != service.split_id:
            message = "This server holds the private half of another model, or of another cut."
            raise Refusal(409, "other_split", message)
        customer: Customer = request.scope[CUSTOMER]
        return customer

    async def about(request: Request) -> Response:
        left = service.usage.left(customer_of(request))
        reply = wire.About(format_version=wire.FORMAT_VERSION, limits=service.limits, tokens_left=left)
        return JSONResponse(dataclasses.asdict(reply))

    async def states(request: Request) -> Response:
        customer, name = customer_of(request), request.headers.get(wire.CONVERSATION_HEADER)
        asked = wire.decode_request(await request.body(), service.limits)
        if (name is not None or asked.past_length) and not _NAME.fullmatch(name or ""):
            message = f"The header {wire.CONVERSATION_HEADER} must hold 1 to 64 letters, digits, - or _."
            raise Refusal(400, "malformed_header", message)
        ended = request.headers.get(wire.ENDED_HEADER, "").split(",")[: wire.MOST_ENDED]
        body = await worker.submit(service.answer, customer, asked, name, ended)
        return Response(body, media_type=wire.CONTENT_TYPE)

    routes = [Route(wire.STATES_ROUTE, states, methods=["POST"]), Route(wire.ABOUT_ROUTE, about)]
    return new_app(routes, lifespan=sweeping)
