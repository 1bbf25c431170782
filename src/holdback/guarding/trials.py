"""What the guard finds out about a server by a few short requests of its own, and what it does about that."""

import asyncio
import dataclasses
import hashlib
import math
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from holdback.guarding import asgi, counting, sampling
from holdback.guarding.asgi import Json, Refusal, Scope
from holdback.guarding.options import GuardPolicy
from holdback.guarding.replies import UpstreamError, unreadable
from holdback.guarding.requests import LOGPROBS_INCLUDED, Admitted
from holdback.guarding.routes import GuardedRoute
from holdback.guarding.schemas import Shown, loosen_tools
from holdback.guarding.upstream import Upstream

_PROMPTS = ("Invent ten odd words.", "Write a line of a poem.", "Name some things at random.", "Begin a story.")
_LONG_NAME = "a1_b2_c3_d4_e5"
_HOT = 2.0
_TOKENS = 16
_KEPT_SECONDS = 300
"""A server may be started again with other flags."""
_KEPT_FINDINGS = 256

Finding = TypeVar("Finding")
Trial = Callable[[Scope, Admitted], Awaitable[Finding]]


class Findings:
    """What trials found, for a few minutes. Requests that come together share one trial, and an error is not kept."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._kept: dict[bytes, tuple[float, asyncio.Task[Any]]] = {}

    async def get(self, subject: object, trial: Callable[[], Awaitable[Finding]]) -> Finding:
        """`subject` is JSON that says what is tried. It may hold a caller's text of any length."""
        name = hashlib.sha256(asgi.encode(subject)).digest()
        expires, task = self._kept.pop(name, (0.0, None))
        failed = task is not None and task.done() and (task.cancelled() or task.exception() is not None)
        if task is None or failed or time.monotonic() >= expires:
            expires = time.monotonic() + _KEPT_SECONDS
            task = asyncio.create_task(self._in_time(trial))
        self._kept[name] = expires, task
        if len(self._kept) > _KEPT_FINDINGS:
            del self._kept[next(iter(self._kept))]
        finding: Finding = await asyncio.shield(task)
        return finding

    async def _in_time(self, trial: Callable[[], Awaitable[Finding]]) -> Finding:
        async with asyncio.timeout(self._timeout):
            return await trial()


def trial_body(route: GuardedRoute, model: str | None, prompt: str) -> Json:
    body: Json = {"stream": False}
    if model is not None:
        body["model"] = model
    if "messages" in route.request:
        body["messages"] = [{"role": "user", "content": prompt}]
    else:
        body["input" if route.api == "responses" else "prompt"] = prompt
    return body


class Trials:
    def __init__(self, upstream: Upstream, policy: GuardPolicy) -> None:
        self._upstream, self._policy = upstream, policy
        self._findings = Findings(policy.timeout)

    async def adapt(self, scope: Scope, request: Admitted) -> None:
        """Fits a request that samples to this server, or refuses it."""
        await self._keep_draws_fresh(scope, request)
        if sampling.cuts_while_hot(request.settings):
            await self._keep_cuts_shallow(scope, request)
        if request.body.get("tools") and not request.forces_call and not self._policy.allow_schemas:
            await self._keep_choices_in_prompt(scope, request)
        if request.grant.ranks and (self._policy.noise or self._policy.decimals is not None):
            await self._keep_noise_whole(scope, request)

    async def _keep_draws_fresh(self, scope: Scope, request: Admitted) -> None:
        # These two APIs define no seed, so a server may ignore the guard's and use its own.
        may_ignore_seed = request.route.api in ("messages", "responses")
        if request.route.api == "ollama" and (await self._upstream.listing(scope)).is_from("sglang"):
            # SGLang fails on this option.
            del request.settings["seed"]
            if request.seeded:
                request.dropped.append("options.seed")
            may_ignore_seed = True
        has_prompt = any(request.body.get(name) for name in ("messages", "input", "prompt", "system", "instructions"))
        draws = has_prompt and request.settings.get("temperature") != 0
        if may_ignore_seed and draws and await self._finding(self._holds_draw, scope, request):
            message = (
                "The server has a fixed seed, which this route cannot change, so only temperature 0 is allowed here. "
                "Use /v1/chat/completions, or ask the owner to start the server without a seed."
            )
            raise Refusal(403, "fixed_seed", message, "temperature")

    async def _keep_cuts_shallow(self, scope: Scope, request: Admitted) -> None:
        if "top_k" in request.settings:
            is_deep = not 0 < request.settings["top_k"] <= sampling.HOT_TOP_K
        else:
            # The others have a lower top_k of their own, and `transformers serve` refuses the field.
            is_deep = (await self._upstream.listing(scope)).is_from("vllm", "sglang", "holdback")
        if is_deep:
            request.set("top_k", sampling.HOT_TOP_K)

    async def _keep_choices_in_prompt(self, scope: Scope, request: Admitted) -> None:
        """llama.cpp enforces the tools of a call that is not forced, whatever its template shows of them."""
        if not (await self._upstream.listing(scope)).is_from("llamacpp"):
            return
        shown = await self._finding(self._shown_of_tools, scope, request)
        if shown == Shown.NOTHING:
            del request.body["tools"]
            request.body.pop("tool_choice", None)
            request.dropped.append("tools")
        elif loosen_tools(request.body["tools"], shown) and "tools" not in request.changed:
            request.changed.append("tools")

    async def _keep_noise_whole(self, scope: Scope, request: Admitted) -> None:
        if not await self._finding(self._tempers_logprobs, scope, request):
            return
        if "temperature" not in request.settings:
            # The server's own default is not known.
            request.set("temperature", 1)
        # At 0, servers decode greedily and give the values of a temperature of 1.
        request.grant = dataclasses.replace(request.grant, temperature=request.settings["temperature"] or 1)

    async def _finding(self, trial: Trial[Finding], scope: Scope, request: Admitted) -> Finding:
        subject = trial.__name__, asgi.route_of(scope), request.body.get("model")
        return await self._findings.get(subject, lambda: trial(scope, request))

    async def _holds_draw(self, scope: Scope, request: Admitted) -> bool:
        """True if the server samples, and yet gives one answer to two seeds."""
        failure: Refusal | None = None
        answered = False
        for prompt in _PROMPTS:
            try:
                first = await self._text(scope, request, prompt, _HOT)
                if await self._text(scope, request, prompt, _HOT) != first:
                    return False
                # Two samples may agree by chance, so a third must agree too.
                is_sampled = await self._text(scope, request, prompt, 0) != first
                if is_sampled:
                    return await self._text(scope, request, prompt, _HOT) == first
                answered = True
            except UpstreamError as error:
                # llama.cpp fails on an answer that is not UTF-8, which a hot sample may be.
                if error.status != 500:
                    raise
                failure = error
        if failure and not answered:
            raise failure
        return False

    async def _tempers_logprobs(self, scope: Scope, request: Admitted) -> bool:
        """Whether they are taken after the temperature, as SGLang's are. Where that cannot be told, they may be."""
        for prompt in _PROMPTS:
            try:
                plain = _spread(await self._sample(scope, request, prompt, 1, logprobs=True))
                cold = _spread(await self._sample(scope, request, prompt, 0.25, logprobs=True))
            except UpstreamError as error:
                if error.status != 500:
                    raise
                continue
            if plain:
                # It is 4 times as wide or the same, give or take a server's jitter.
                return cold is None or cold > 2 * plain
        return True

    async def _shown_of_tools(self, scope: Scope, request: Admitted) -> Shown:
        """A part is shown if the prompt grows with it."""
        short = await self._prompt_with_tool(scope, request)
        if await self._prompt_with_tool(scope, request, name=_LONG_NAME) == short:
            return Shown.NOTHING
        if await self._prompt_with_tool(scope, request, argument=_LONG_NAME) == short:
            return Shown.NAME
        if await self._prompt_with_tool(scope, request, option=_LONG_NAME) == short:
            return Shown.ARGUMENTS
        return Shown.ENUMS

    async def _prompt_with_tool(
        self, scope: Scope, request: Admitted, *, name: str = "f", argument: str = "x", option: str = "a"
    ) -> int:
        """The tokens of such a prompt, by llama.cpp's route for counting, which samples nothing."""
        schema = {"type": "object", "properties": {argument: {"type": "string", "enum": [option, "b"]}}}
        body = {
            "messages": [{"role": "user", "content": _PROMPTS[0]}],
            "tools": [{"name": name, "description": "A tool.", "input_schema": schema}],
        }
        if "model" in request.body:
            body["model"] = request.body["model"]
        status, reply = await self._upstream.ask(scope, "/v1/messages/count_tokens", body)
        if status >= 400:
            raise UpstreamError(status, reply)
        if not isinstance(reply, dict) or type(reply.get("input_tokens")) is not int:
            raise unreadable()
        return int(reply["input_tokens"])

    async def _text(self, scope: Scope, request: Admitted, prompt: str, temperature: float) -> str:
        return counting.text_of(await self._sample(scope, request, prompt, temperature), request.route.api)

    async def _sample(
        self, scope: Scope, request: Admitted, prompt: str, temperature: float, *, logprobs: bool = False
    ) -> Json:
        route = request.route
        body = trial_body(route, request.body.get("model"), prompt)
        settings = body.setdefault("options", {}) if route.api == "ollama" else body
        settings |= {"temperature": temperature, "top_p": 1, route.length_fields[0]: 1 if logprobs else _TOKENS}
        if route.api == "messages":
            # The owner's default may be 1, which a caller can override as well.
            settings["top_k"] = 100
        if "seed" in request.settings:
            settings["seed"] = secrets.randbits(31)
        if logprobs:
            count = self._policy.top_logprobs + 1
            if route.api == "completions":
                body["logprobs"] = count
            elif route.api == "responses":
                body |= {"include": [LOGPROBS_INCLUDED], "top_logprobs": count}
            else:
                body |= {"logprobs": True, "top_logprobs": count}
        status, reply = await self._upstream.ask(scope, asgi.route_of(scope), body)
        if status >= 400:
            raise UpstreamError(status, reply)
        if status != 200 or not isinstance(reply, dict):
            raise unreadable()
        return reply


def _spread(reply: Any) -> float | None:
    """How far the likeliest token is above the third, or the second of two, at a reply's first position."""
    if isinstance(reply, dict) and isinstance(listed := reply.get("top_logprobs"), list) and listed:
        if isinstance(listed[0], dict) and "token" not in listed[0]:
            values = list(listed[0].values())
        else:
            values = [entry.get("logprob") for entry in listed if isinstance(entry, dict)]
        ranked = sorted((each for each in values if type(each) in (int, float) and math.isfinite(each)), reverse=True)
        return float(ranked[0] - ranked[:3][-1]) if len(ranked) > 1 else None
    parts = reply.values() if isinstance(reply, dict) else reply if isinstance(reply, list) else ()
    return next((spread for spread in map(_spread, parts) if spread is not None), None)
