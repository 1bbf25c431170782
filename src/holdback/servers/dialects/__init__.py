"""One module for each kind of server: its routes, how it spells requests, its replies, and its fixes."""

from dataclasses import replace

from holdback.servers.address import Address
from holdback.servers.dialects.anthropic import Anthropic
from holdback.servers.dialects.base import Dialect, Probes, Route, SideRoute
from holdback.servers.dialects.guard import Guard
from holdback.servers.dialects.litellm import LiteLlm
from holdback.servers.dialects.llama_cpp import LlamaCpp
from holdback.servers.dialects.ollama import Ollama
from holdback.servers.dialects.openai import OpenAi
from holdback.servers.dialects.sglang import Sglang
from holdback.servers.dialects.tgi import Tgi
from holdback.servers.dialects.transformers_serve import TransformersServe
from holdback.servers.dialects.vllm import Vllm
from holdback.servers.failures import Failed, Unanswered
from holdback.servers.replies import Reply, holds_values, read_documents

DIALECTS: list[Dialect] = [
    OpenAi(),
    LlamaCpp(),
    Vllm(),
    Sglang(),
    Tgi(),
    Ollama(),
    Anthropic(),
    TransformersServe(),
    LiteLlm(),
    Guard(),
]
"""Routes are probed in this order."""


def known_routes(address: Address, server: Dialect | None = None) -> list[Route]:
    """Dialects that use one path share one route, which takes the first of their spellings that is answered."""
    extras = sum((dialect.extras for dialect in DIALECTS), Probes())
    routes: dict[str, Route] = {}
    for dialect in sorted(DIALECTS, key=lambda dialect: not (dialect.goes_first and dialect is server)):
        for route in dialect.routes(address):
            own = (replace(each, probes=each.probes + extras) if each.is_shared else each for each in route.spellings)
            known = routes.get(route.name, replace(route, spellings=()))
            routes[route.name] = replace(known, spellings=(*known.spellings, *own))
    return list(routes.values())


def known_side_routes() -> list[SideRoute]:
    return list({route.path: route for dialect in DIALECTS for route in dialect.side_routes}.values())


def read_reply(body: bytes) -> Reply:
    """Replies are told apart by their shape, never by the route."""
    documents = read_documents(body)
    reply, readable = Reply(documents, post_sampling=b'"top_probs"' in body), False
    try:
        for document in documents:
            if document.get("error"):
                raise Failed("the reply has status 200 but reports an error")
            if isinstance(document.get("model"), str):
                reply.model = document["model"]
            readable |= any(dialect.read(document, reply) for dialect in DIALECTS)
        if not readable:
            raise Unanswered("the reply is JSON of an unknown shape")
        if not reply.positions and not reply.prompt_positions and holds_values(documents):
            raise Unanswered("the reply seems to hold probabilities, in an unknown shape")
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise Unanswered("the reply is JSON of an unknown shape") from error
    # Speculative decoding gives later tokens a zero and no list.
    later = reply.positions[1:]
    real = [each for each in later if each.listed or each.own.logprob != 0 or not reply.positions[0].listed]
    reply.fillers, reply.positions[1:] = len(later) - len(real), real
    return reply
