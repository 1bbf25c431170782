"""The whole model behind OpenAI's routes. It is meant to sit inside `GuardMiddleware`, and has no route for weights."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from holdback.deployment.serve.answers import Piece, Writer
from holdback.deployment.serve.gate import CUSTOMER, Worker, new_app
from holdback.deployment.serve.orders import Order, read_order
from holdback.deployment.serve.shapes import Reply
from holdback.deployment.wire import Limits
from holdback.model.adapters import Adapters
from holdback.proxy.middleware import CHAT_ROUTE, COMPLETION_ROUTE, MODELS_ROUTE
from holdback.web import asgi
from holdback.web.asgi import Json, Refusal
from holdback.web.keys import Customer
from holdback.web.usage import Usage


@dataclass(frozen=True)
class WholeService:
    name: str
    writer: Writer
    adapters: Adapters
    limits: Limits
    usage: Usage

    def models_for(self, customer: Customer) -> list[str]:
        allowed = customer.adapters
        return [self.name, *(name for name in self.adapters.names if allowed is None or name in allowed)]

    def read(self, customer: Customer, body: Json, chat: bool) -> Order:
        order = read_order(body, self.writer.tokenizer, self.limits, chat=chat)
        self.usage.require(customer, _prompt_cost(order) + 1)
        return order

    def answer(
        self, customer: Customer, model: str, order: Order, deliver: Callable[[Piece], None], wanted: threading.Event
    ) -> None:
        def may_go_on() -> bool:
            if not wanted.is_set() or self.usage.left(customer) == 0:
                return False
            self.usage.charge(customer, 1)
            return True

        if wanted.is_set():
            self.usage.charge(customer, _prompt_cost(order))
            self.adapters.use(None if model == self.name else model)
            for piece in self.writer.write(order, may_go_on):
                deliver(piece)


def whole_app(service: WholeService, worker: Worker) -> Starlette:
    async def models(request: Request) -> Response:
        names = service.models_for(request.scope[CUSTOMER])
        listed = [{"id": name, "object": "model", "created": 0, "owned_by": "holdback"} for name in names]
        return JSONResponse({"object": "list", "data": listed})

    async def complete(request: Request) -> Response:
        customer, body, chat = request.scope[CUSTOMER], await request.json(), request.scope["path"] == CHAT_ROUTE
        # Another customer's adapter gets the same answer as one that does not exist.
        if (model := body.get("model", service.name)) not in service.models_for(customer):
            raise Refusal(404, "model_not_found", f"This key has no such model. See {MODELS_ROUTE}.", "model")
        order = await worker.submit(service.read, customer, body, chat)
        reply, pieces = Reply(model, order, chat=chat), _pieces(service, worker, request, model, order)
        if not body.get("stream"):
            return Response(asgi.encode(reply.whole([piece async for piece in pieces])), media_type="application/json")
        with_usage = body.get("stream_options", {}).get("include_usage", False)
        return StreamingResponse(_events(reply, pieces, with_usage), media_type="text/event-stream")

    completing = [Route(route, complete, methods=["POST"]) for route in (CHAT_ROUTE, COMPLETION_ROUTE)]
    return new_app([*completing, Route(MODELS_ROUTE, models)])


async def _pieces(
    service: WholeService, worker: Worker, request: Request, model: str, order: Order
) -> AsyncIterator[Piece]:
    """Requests take turns, so one cache is in memory. A caller who hangs up stops the work and its cost."""
    loop, wanted = asyncio.get_running_loop(), threading.Event()
    queue: asyncio.Queue[Piece | None] = asyncio.Queue()

    def deliver(piece: Piece) -> None:
        loop.call_soon_threadsafe(queue.put_nowait, piece)

    wanted.set()
    job = worker.submit(service.answer, request.scope[CUSTOMER], model, order, deliver, wanted)
    job.add_done_callback(lambda _: queue.put_nowait(None))
    hang_up = asyncio.create_task(asgi.until_disconnect(request.receive))
    hang_up.add_done_callback(lambda _: wanted.clear())
    try:
        while piece := await queue.get():
            yield piece
        await job
    finally:
        wanted.clear()
        hang_up.cancel()


async def _events(reply: Reply, pieces: AsyncIterator[Piece], with_usage: bool) -> AsyncIterator[bytes]:
    try:
        async for piece in pieces:
            yield asgi.event(reply.chunk(piece))
    except Refusal as refusal:
        yield asgi.event(refusal.content)
        return
    if with_usage:
        yield asgi.event(reply.usage_chunk())
    yield asgi.STREAM_END


def _prompt_cost(order: Order) -> int:
    return sum(map(len, order.prompts))
