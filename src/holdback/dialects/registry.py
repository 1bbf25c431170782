"""The list of dialects, with those of servers that have no routes of their own."""

from dataclasses import replace
from types import MappingProxyType

from holdback.dialects.base import HARMLESS_CAP, Dialect, Probes, Route, SideRoute
from holdback.dialects.llama_cpp import LlamaCpp, Ollama
from holdback.dialects.openai import Anthropic, OpenAi
from holdback.dialects.replies import Failed, Reply, Unanswered, holds_values, read_documents
from holdback.dialects.sglang import Sglang
from holdback.dialects.tgi import Tgi
from holdback.dialects.transport import Address
from holdback.dialects.vllm import Vllm


class Guard(Dialect):
    name, refusal = "guard", b'"unknown_route"'
    fixes = MappingProxyType(
        {
            "top_k": f"Start the guard with --top-logprobs {HARMLESS_CAP} or less.",
            "bias_only": "Start the guard without --bias-tokens, or limit each caller to far fewer requests.",
            "sampler": "Upgrade the guard. If the server has a fixed seed, drop it, or give the guard --close-route.",
            "choice": "Start the guard without --allow-schemas.",
            "tool_schema": "Upgrade the guard, and start it without --allow-schemas.",
            "embeddings": "Start the guard without --allow-embeddings.",
        }
    )

    def fix(self, channel: str, root: str) -> str:
        return self.fixes.get(channel, "Start the guard without --allow-field, which passes fields unchecked.")


class LiteLlm(Dialect):
    name = "LiteLLM"
    # It forwards all that lies under these prefixes, past its own checks of fields.
    side_routes = (SideRoute("/vllm/v1/models", "unprobed_route"), SideRoute("/openai/v1/models", "unprobed_route"))


class TransformersServe(Dialect):
    name = "transformers serve"
    extras = Probes(untried=(("generation_config", {"generation_config": 1}),))
    side_routes = (SideRoute("/v1/systemone", "unprobed_route"), SideRoute("/load_model", "weights_change"))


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
