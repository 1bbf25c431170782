"""Generated text and its likeliest tokens, from whichever route a server has, within the budget and the rate."""

from contextlib import suppress
from dataclasses import dataclass

from holdback.servers.dialects import known_routes
from holdback.servers.dialects.base import HARMLESS_CAP
from holdback.servers.failures import Refused, Stopped, Unanswered
from holdback.servers.replies import Reply
from holdback.servers.session import Caller, Server, open_route
from holdback.servers.top_k import TopKProbe
from holdback.settings.common import ConnectionSettings


@dataclass(frozen=True)
class Generator:
    caller: Caller
    top_k: int
    """The longest list that it gives, up to 20. 0 if it gives none."""

    @property
    def route(self) -> str:
        return self.caller.route

    @property
    def chat(self) -> bool:
        """Whether the prompt goes in as a user's message, and not as text to continue."""
        return self.caller.spelling.is_chat

    @property
    def model(self) -> str | None:
        return self.caller.server.metadata.model

    def generate(self, prompt: str, *, tokens: int, temperature: float = 0, top: int = 0, draw: int = 0) -> Reply:
        """Another `draw` is another sample. Raises `Refused` and `Unanswered` for this request, and `Stopped`."""
        caller, count = self.caller, min(top, self.top_k)
        listed = caller.spelling.top.spell(count) if count else {}
        return caller.ask(prompt, listed, temperature=temperature, length=tokens, draw=draw)


def open_generator(server: Server, settings: ConnectionSettings, *, chat: bool = False) -> Generator:
    """The first route that answers, of the kind that `chat` names if there is one."""
    server.identify(settings.served_model)
    known = known_routes(server.client.address, server.metadata.dialect)
    routes = [route for route in known if not route.streamed and (not settings.route or route.path in settings.route)]
    problem = ""
    for route in sorted(routes, key=lambda route: (route.spellings[0].is_chat != chat, route.spare)):
        try:
            caller = open_route(server, route)
        except Unanswered as error:
            caller, problem = None, problem or f" ({route.name}: {error})"
        if caller:
            top_k = TopKProbe(caller, caller.spelling.top)
            with suppress(Refused, Unanswered):
                if top_k.begin():
                    top_k.lengthen((HARMLESS_CAP,))
            return Generator(caller, min(top_k.cap, HARMLESS_CAP))
    raise Stopped(f"No route answered an ordinary request{problem}", "Check the address, --served-model and the key.")
