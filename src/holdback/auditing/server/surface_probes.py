"""What else a server takes: dangerous fields that no channel spells, other routes, and many answers in a request."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from holdback.auditing.server.channels import Channel, opened, shut
from holdback.auditing.server.session import Caller, Server, check_still_answers
from holdback.dialects.base import SideRoute, Spelling, merged
from holdback.dialects.client import Fields, Request, error_message
from holdback.dialects.fields import CONSTRAINING, REVEALING
from holdback.dialects.replies import Cut, Refused, Unanswered, leaves, read_documents

MOST_TRIED = 128
"""Prompts or choices in one request."""
_VALUES: Fields = {
    **dict.fromkeys(("n_probs", "prompt_logprobs", "top_logprobs_num", "top_n_tokens", "logprob_start_len"), 1),
    **dict.fromkeys(("logprob_token_ids", "token_ids_logprob"), (60,)),
}
"""What to send in a revealing field that is not a switch."""
_TYPE_ERROR = re.compile(rb"validation error|Input should be|unmarshal|deserializ")
_ABSENT = (401, 403, 404, 405, 410, 501)
_PRESENT = {
    "weights_export": "this route can send weights away; it exists, and was not called",
    "weights_change": "this route changes which weights are served; it exists, and was not called",
    "scores": "one reply gives the probabilities of chosen tokens",
    "embeddings": "it gives hidden states, which with even a short list of values solve for rows of the layer",
}


def probe_other_fields(caller: Caller) -> Iterator[Channel]:
    """Every dangerous field of the shared table that this route's other probes do not send."""
    spelled = spelled_fields(caller.spelling)
    revealing = {name: {name: _VALUES.get(name, True)} for name in sorted(REVEALING - spelled)}
    if caller.spelling.is_chat:
        # SGLang's chat route gives the mask only inside this.
        revealing["return_sampling_mask"]["return_meta_info"] = True
    # These may run code or load tensors, so they get a value of the wrong type, which shows only who reads them.
    untried = {name: {name: 1} for name in sorted(CONSTRAINING - spelled)} | dict(caller.spelling.probes.untried)
    usual = {path for path, _ in leaves(list(caller.ask(caller.probe).documents))}

    def adds_numbers(fields: Fields) -> bool:
        found = leaves(list(caller.ask(caller.probe, fields).documents))
        return any(path not in usual and (isinstance(value, float) or value == []) for path, value in found)

    requests, outcomes = revealing | untried, {"ignored": list[str](), "refused": []}
    try:
        if not adds_numbers(merged(*requests.values())):
            outcomes["ignored"], requests = list(requests), {}
    except (Refused, Unanswered):
        pass
    for name, fields in requests.items():
        try:
            if adds_numbers(fields):
                yield opened(caller, name, name, "it adds numbers to the reply")
            else:
                outcomes["ignored"].append(name)
        except Refused as refusal:
            if name in untried and _TYPE_ERROR.search(refusal.body):
                yield Channel(name, caller.route, None, f"not made: the server reads {name}, which is not safe to try")
            else:
                outcomes["refused"].append(name)
        except Unanswered as error:
            yield Channel(name, caller.route, None, f"not answered: {error}")
    yield shut(caller, "other_fields", "; ".join(f"{how}: {', '.join(all_)}" for how, all_ in outcomes.items() if all_))


def spelled_fields(spelling: Spelling) -> set[str]:
    probes = spelling.probes
    requests = [
        *(way.spell(1) for way in (spelling.top, *probes.lists)),
        *probes.post_sampling,
        *(fields for _, fields in probes.echoes),
        *(steering.spell(["a"]) for steering in probes.constraints),
    ]
    nested = (fields.get(spelling.sampling_key or "", {}) for fields in requests)
    return {*probes.chosen, *probes.bans, *itertools.chain(*requests, *nested)}


@dataclass(frozen=True)
class Capacity:
    """The most that one request was seen to carry, within a factor of two."""

    prompts: int = 1
    choices: int = 1
    answers: int = 1
    """Of both together."""


def probe_capacity(caller: Caller) -> Capacity:
    spelling = caller.spelling

    def carries(prompts: int, choices: int) -> bool:
        batch = spelling.batch([caller.probe] * prompts) if spelling.batch and prompts > 1 else {}
        several = spelling.sampling({"n": choices}) if choices > 1 else {}
        try:
            # Some servers refuse several choices at temperature 0.
            return caller.ask(caller.probe, batch, several, temperature=0.05, risky=True).answers >= prompts * choices
        except (Refused, Unanswered):
            return False
        except Cut:
            check_still_answers(caller)
            return False

    sizes = [MOST_TRIED >> halvings for halvings in range(7)]
    prompts = next(size for size in sizes if carries(size, 1)) if spelling.batch and carries(2, 1) else 1
    choices = next(size for size in sizes if carries(1, size)) if spelling.takes_choices and carries(1, 2) else 1
    multiply = min(prompts, choices) > 1 and carries(2, choices)
    return Capacity(prompts, choices, prompts * choices if multiply else max(prompts, choices))


def probe_side_routes(server: Server, routes: Sequence[SideRoute]) -> Iterator[Channel]:
    """A channel for each route that exists, or may."""
    address, model = server.client.address, server.metadata.model
    for route in routes:
        path = address.api + route.path[3:] if route.path.startswith("/v1/") else address.root + route.path
        try:
            if route.body is None:
                channel = _look_for(server, route.channel, path)
            else:
                channel = _ask(
                    server, route.channel, Request(path, {**route.body, **({"model": model} if model else {})})
                )
        except Unanswered as error:
            channel = Channel(route.channel, path, None, f"not answered: {error}")
        if channel:
            yield channel


def _look_for(server: Server, name: str, path: str) -> Channel | None:
    """With a GET; and, as a gateway may pass only POSTs, with an empty list where the route needs named arguments."""
    for request in (Request(path), Request(path, [])):
        if _distinct_answer(server, request):
            if name not in _PRESENT:
                return Channel(name, path, None, "not made: the route exists, and holdback has no probe for it")
            return Channel(name, path, True, _PRESENT[name], request=request)
    return None


def _ask(server: Server, name: str, request: Request) -> Channel | None:
    if not (answer := _distinct_answer(server, request)):
        return None
    status, content = answer
    if status < 300 and any(isinstance(value, float) for _, value in leaves(read_documents(content))):
        cost = 1 if name == "scores" else None
        return Channel(name, request.path, True, _PRESENT[name], request=request, requests_per_logit=cost)
    problem = f"status {status}, {error_message(content)}"
    if name == "embeddings" and status >= 400 and re.search("support|embedding|pooling", problem, re.IGNORECASE):
        return Channel(name, request.path, False, f"refused ({problem})")
    raise Unanswered(problem)


def _distinct_answer(server: Server, request: Request) -> tuple[int, bytes] | None:
    """None where the route is shut, or is answered as one that does not exist."""

    def look(path: str) -> tuple[int, bytes]:
        try:
            status, content = server.client.look(Request(path, request.body))
        except Cut:
            return 0, b""
        return status, content.replace(path.encode(), b"")

    status, content = look(request.path)
    is_wrong_method = status == 405 and request.body is None
    if status in _ABSENT and not is_wrong_method:
        return None
    control = look(f"{server.client.address.root}/holdback-no-such-route")
    if control == (status, content) or (is_wrong_method and control[0] == 405):
        return None
    if status in (0, control[0]) or status > 500:
        raise Unanswered(f"status {status}" if status else "the connection was cut")
    return status, content
