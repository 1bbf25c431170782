"""The whole model behind OpenAI's routes. It is meant to sit inside `GuardMiddleware`, and has no route for weights."""

import asyncio
import collections
import contextlib
import copy
from collections.abc import AsyncGenerator, Iterator, Mapping

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from holdback.guarding import asgi
from holdback.guarding.asgi import Json, Refusal
from holdback.guarding.auth import CUSTOMER
from holdback.guarding.keys import Customer
from holdback.guarding.monitoring import count_tokens
from holdback.guarding.usage import Usage
from holdback.model.added_lora import AddedLora
from holdback.ship.serve.adapters import AdmittedAdapters
from holdback.ship.serve.completions import CompletionReply, CompletionRequest, Delta, read_request
from holdback.ship.serve.generation import TextGenerator
from holdback.ship.serve.routing import PacedResponse, new_app
from holdback.ship.serve.scheduler import Job, Scheduler
from holdback.ship.serve.wire import Limits

CHAT_ROUTE, COMPLETION_ROUTE, MODELS_ROUTE = ROUTES = "/v1/chat/completions", "/v1/completions", "/v1/models"
_DELTA_BYTES = 4096
"""About what one with log-probabilities takes in memory."""


class _CompletionJob(Job[Delta]):
    def __init__(self, customer: Customer, lora: AddedLora | None, request: CompletionRequest) -> None:
        super().__init__(customer)
        self.lora, self.request = lora, request
        self.deltas: Iterator[Delta | None] | None = None
        self.charged = 0


class WholeService:
    """Keys take turns at every forward pass. A key's own requests run one after another, so it holds one cache."""

    def __init__(
        self,
        name: str,
        generator: TextGenerator,
        named: Mapping[str, AddedLora],
        admitted: AdmittedAdapters | None,
        limits: Limits,
        usage: Usage,
    ) -> None:
        """A request asks for one of `named` as its model. Otherwise it gets its key's admitted adapter, if any."""
        self.name, self._generator, self._limits, self._usage = name, generator, limits, usage
        self._named, self._admitted = named, admitted
        # The model's thread decodes with its own, since a fast tokenizer changes its settings as it encodes.
        self._tokenizer = copy.deepcopy(generator.tokenizer)
        self._tokenizer("")
        self._reading: dict[str, asyncio.Lock] = collections.defaultdict(asyncio.Lock)
        self._scheduler = Scheduler(self._run_turn)

    def close(self) -> None:
        self._scheduler.close()

    def models_for(self, customer: Customer) -> list[str]:
        allowed = customer.adapters
        names = [self.name, *(name for name in self._named if allowed is None or name in allowed)]
        return [*names, customer.adapter.name] if customer.adapter else names

    async def lora_for(self, customer: Customer, model: str) -> AddedLora | None:
        if model in self._named:
            return self._named[model]
        if self._admitted is None or customer.adapter is None:
            return None
        async with self._reading[customer.name]:
            return await asyncio.to_thread(self._admitted.of, customer)

    async def read(self, customer: Customer, body: Json, chat: bool) -> CompletionRequest:
        """Off the model's thread, and for one request of a key at a time."""
        async with self._reading[customer.name]:
            # The least that a request can cost is a token read and a token written.
            self._usage.require(customer, 2)
            request = await asyncio.to_thread(read_request, body, self._tokenizer, self._limits, chat=chat)
        self._usage.require(customer, request.prompt_tokens + 1)
        return request

    async def deltas(self, http: Request, job: _CompletionJob) -> AsyncGenerator[Delta, None]:
        try:
            async with contextlib.aclosing(self._scheduler.outputs(job, http.receive)) as outputs:
                async for delta in outputs:
                    yield delta
        finally:
            job.deltas = None
            count_tokens(http.scope, job.charged)

    def _run_turn(self, jobs: list[_CompletionJob]) -> None:
        (job,) = jobs
        with job.ending_on_failure():
            if (deltas := job.deltas) is None:
                if job.ended:
                    return
                self._charge(job, job.request.prompt_tokens)
                deltas = job.deltas = self._generator.generate(job.request, lambda: self._pay_for_token(job))
            try:
                # One thread runs the model, so no other key's turn sees these hooks.
                with job.lora.applied(self._generator.network) if job.lora else contextlib.nullcontext():
                    delta = next(deltas)
            except StopIteration:
                job.end()
                return
            if delta is not None:
                self._scheduler.deliver(job, delta, _DELTA_BYTES)

    def _pay_for_token(self, job: _CompletionJob) -> bool:
        if job.ended or self._usage.left(job.customer) == 0:
            return False
        self._charge(job, 1)
        return True

    def _charge(self, job: _CompletionJob, tokens: int) -> None:
        self._usage.charge(job.customer, tokens)
        job.charged += tokens


def whole_app(service: WholeService) -> Starlette:
    async def models(http: Request) -> Response:
        names = service.models_for(http.scope[CUSTOMER])
        listed = [{"id": name, "object": "model", "created": 0, "owned_by": "holdback"} for name in names]
        return JSONResponse({"object": "list", "data": listed})

    async def complete(http: Request) -> Response:
        customer, body, chat = http.scope[CUSTOMER], await http.json(), http.scope["path"] == CHAT_ROUTE
        # Another customer's adapter gets the same answer as one that does not exist.
        if (model := body.get("model", service.name)) not in service.models_for(customer):
            raise Refusal(404, "model_not_found", f"This key has no such model. See {MODELS_ROUTE}.", "model")
        request = await service.read(customer, body, chat)
        reply = CompletionReply(model, request, chat=chat)
        lora = await service.lora_for(customer, model)
        deltas = service.deltas(http, _CompletionJob(customer, lora, request))
        if not body.get("stream"):
            return Response(asgi.encode(reply.whole([delta async for delta in deltas])), media_type="application/json")
        with_usage = body.get("stream_options", {}).get("include_usage", False)
        return PacedResponse(_events(reply, deltas, with_usage), "text/event-stream", streams=True)

    completing = [Route(route, complete, methods=["POST"]) for route in (CHAT_ROUTE, COMPLETION_ROUTE)]
    return new_app([*completing, Route(MODELS_ROUTE, models)])


async def _events(
    reply: CompletionReply, deltas: AsyncGenerator[Delta, None], with_usage: bool
) -> AsyncGenerator[bytes, None]:
    # The headers go out at once, as a long prompt may take a while.
    yield b""
    try:
        async with contextlib.aclosing(deltas):
            async for delta in deltas:
                yield asgi.event(reply.chunk(delta))
    except Refusal as refusal:
        yield asgi.event(refusal.content)
        return
    if with_usage:
        yield asgi.event(reply.usage_chunk())
    yield asgi.STREAM_END
