"""Which routes a server answers on, and the settings that each of them takes."""

from dataclasses import dataclass, replace

from holdback.errors import InputError
from holdback.results.endpoint import ServerKind
from holdback.servers import dialects
from holdback.servers.address import Address, parse_address
from holdback.servers.caller import Caller, is_plain_text
from holdback.servers.client import Fields
from holdback.servers.dialects import Dialect
from holdback.servers.failures import Changed, Failed, Refused, Unanswered
from holdback.servers.server import Server
from holdback.settings.common import ConnectionSettings

_PROMPTS_TRIED, _FAILURES_IN_A_ROW = 16, 4


@dataclass(frozen=True)
class Route:
    path: str
    dialects: tuple[Dialect, ...]
    streamed: bool = False
    spare: bool = False
    """Another way to the same handler. It matters only once the usual ways are shut."""

    @property
    def name(self) -> str:
        return f"{self.path} (streamed)" if self.streamed else self.path


def known_routes(address: Address, kind: ServerKind | None) -> list[Route]:
    root = address.root
    openai = [
        Route(f"{address.api}/completions", (dialects.COMPLETIONS,)),
        Route(f"{address.api}/chat/completions", (dialects.CHAT,)),
    ]
    llama = Route(f"{root}/completion", (dialects.LLAMA_CPP,))
    generate = Route(f"{root}/generate", (dialects.SGLANG, dialects.TGI)[:: -1 if kind == "TGI" else 1])
    return [
        # These two servers give token ids only here, and ids keep the later probes within the vocabulary.
        *([generate, *openai] if kind in ("SGLang", "TGI") else [*openai, generate]),
        llama,
        Route(f"{root}/api/generate", (dialects.OLLAMA,)),
        Route(f"{root}/api/chat", (dialects.OLLAMA_CHAT,)),
        *(replace(route, streamed=True, spare=True) for route in openai),
        Route(f"{root}/completions", (dialects.LLAMA_CPP,), spare=True),
        Route(f"{root}/chat/completions", (dialects.CHAT,), spare=True),
        Route(f"{root}/invocations", (dialects.COMPLETIONS, dialects.CHAT), spare=True),
    ]


def checked_address(url: str, settings: ConnectionSettings) -> Address:
    """Raises `InputError`, before anything is sent or written, for an address or a route that may not be asked."""
    address = parse_address(url, authorized=settings.authorized)
    paths = list(dict.fromkeys(route.path for route in known_routes(address, None)))
    for name in settings.route:
        if name not in paths:
            raise InputError(f"--route {name} is not a route that holdback knows", f"Give one of: {', '.join(paths)}.")
    return address


def open_route(server: Server, route: Route) -> Caller | None:
    """None where there is no such route. Raises `Unanswered` for one that is there but cannot be used."""
    refusals = []
    for dialect in route.dialects:
        for length_field in dialect.length_fields:
            caller = Caller(server, route.path, dialect, length_field, route.streamed)
            try:
                _choose_probe(caller)
            except Refused as refusal:
                if refusal.is_of_route:
                    return None
                refusals.append(refusal)
            else:
                _choose_settings(caller)
                return caller
    if route.streamed:
        return None
    raise Unanswered(f"it refuses an ordinary request ({refusals[0]})")


def check_still_answers(caller: Caller) -> None:
    """A refusal shows a field to be shut only if an ordinary request still passes. A spent quota refuses all."""
    try:
        with caller.server.client.live():
            caller.ask(caller.probe)
    except (Refused, Unanswered) as error:
        raise Changed(f"{caller.route} no longer answers an ordinary request ({error})") from error


def _choose_probe(caller: Caller) -> None:
    """A letter or digit is best: it cannot be the start of JSON, nor a token that a probe will force."""
    answers: list[tuple[str, str]] = []
    failures = 0
    for index in range(_PROMPTS_TRIED):
        prompt = caller.server.prompt(-1 - index)
        try:
            answers.append((prompt, text := caller.ask(prompt).text))
        except Failed:
            failures += 1
            if failures >= _FAILURES_IN_A_ROW and not answers:
                raise
        else:
            if is_plain_text(text) and (text.strip()[:1].isalnum() or len(answers) >= 4):
                break
    caller.probe, caller.usual = max(reversed(answers), key=lambda answer: is_plain_text(answer[1]))


def _choose_settings(caller: Caller) -> None:
    dialect = caller.dialect
    groups = [*map(dialect.sampling, dialect.neutral), *dialect.helpful]
    seed = dialect.sampling({dialect.seed_field: 1})
    if _takes(caller, *groups, seed):
        caller.accepted, caller.takes_seed = groups, True
    else:
        caller.accepted = [group for group in groups if _takes(caller, group)]
        caller.takes_seed = _takes(caller, seed)


def _takes(caller: Caller, *fields: Fields) -> bool:
    try:
        caller.ask(caller.probe, *fields)
    except (Refused, Failed):
        return False
    return True
