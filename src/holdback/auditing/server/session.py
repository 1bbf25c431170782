"""One run's dealings with a server: what it says of itself, what its routes share, and asking one of them."""

import json
import random
import re
import secrets
import string
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from holdback.auditing.result import Traffic
from holdback.auditing.server.vocabulary import Vocabulary
from holdback.core.cache import Cache
from holdback.core.errors import InputError
from holdback.core.option_groups import ServerOptions
from holdback.dialects.base import Dialect, Prompt, Route, Spelling, merged
from holdback.dialects.client import Client, Fields, Request, ResponseCache
from holdback.dialects.registry import DIALECTS, known_routes, read_reply
from holdback.dialects.replies import Changed, Failed, Refused, Reply, Unanswered, is_plain_text, read_json
from holdback.dialects.transport import Address, Transport, parse_address
from holdback.dialects.vllm import IDS_FOR_TEXT

_WIDTHS, _SIZES = ("n_embd", "hidden_size", "embedding_length", "d_model"), ("n_vocab", "vocab_size")
_OTHER_PARTS = ("vision", "audio", "clip", "projector")
_LARGEST = 2**24


@dataclass
class Metadata:
    dialect: Dialect | None = None
    model: str | None = None
    width: int | None = None
    width_request: Request | None = None
    vocabulary: int | None = None


def read_metadata(client: Client, model: str | None) -> Metadata:
    found, address = Metadata(model=model), client.address
    request = Request(f"{address.api}/models")
    listed = _page(client, request, found).get("data")
    models = [entry for entry in listed if isinstance(entry, dict)] if isinstance(listed, list) else []
    if entry := _choose(models, model):
        found.model = model or entry["id"]
        found.dialect = next((each for each in DIALECTS if each.owner and each.owner == entry.get("owned_by")), None)
        _read_sizes(entry, request, found)
    for dialect in DIALECTS:
        if dialect.page:
            path, key = dialect.page
            page = _page(client, request := Request(address.root + path), found)
            if key in page:
                found.dialect = found.dialect or dialect
                if details := found.model and dialect.details(address, found.model):
                    page = _page(client, request := details, found)
            _read_sizes(page, request, found)
    return found


def _choose(models: list[dict[str, Any]], wanted: str | None) -> dict[str, Any] | None:
    named = {entry["id"]: entry for entry in models if isinstance(entry.get("id"), str)}
    if wanted in named:
        return named[wanted]
    if len(named) > 1 and wanted is None:
        names = ", ".join(name[:60] for name in list(named)[:8])
        raise InputError(f"The server has {len(named)} models ({names})", "Name one with --served-model.")
    # A server with one model may answer to any name.
    return next(iter(named.values())) if len(named) == 1 else None


def _page(client: Client, request: Request, found: Metadata) -> dict[str, Any]:
    try:
        page = read_json(client.answer(request))
    except Refused as refusal:
        known = (each for each in DIALECTS if each.refusal and each.refusal in refusal.body)
        found.dialect = next(known, found.dialect)
        return {}
    except Unanswered:
        return {}
    return page if isinstance(page, dict) else {}


def _read_sizes(page: dict[str, Any], request: Request, found: Metadata) -> None:
    numbers: dict[str, int] = {}

    def note(pairs: list[tuple[str, Any]]) -> None:
        for key, value in pairs:
            if type(value) is int and 0 < value < _LARGEST and not any(part in key for part in _OTHER_PARTS):
                numbers.setdefault(key.rpartition(".")[2], value)

    json.loads(json.dumps(page), object_pairs_hook=note)
    if found.width is None and (width := next((numbers[key] for key in _WIDTHS if key in numbers), None)):
        found.width, found.width_request = width, request
    found.vocabulary = found.vocabulary or next((numbers[key] for key in _SIZES if key in numbers), None)


_LETTERS = 3 * string.ascii_lowercase + string.ascii_uppercase + string.digits
_DRAWS_FOR_A_WHOLE_CHARACTER = 6
_PROMPTS_TRIED, _FAILURES_IN_A_ROW = 16, 4
_PAST_THE_MARKERS = 8
_NO_TEMPLATE = re.compile("chat.template", re.IGNORECASE)
_OWN_TEMPLATE = {"chat_template": "{{ messages[0].content }}"}


@dataclass
class Server:
    client: Client
    vocabulary: Vocabulary
    seed: int
    metadata: Metadata = field(default_factory=Metadata)
    borne_list: int = 0
    """The length of the longest list that it gave."""
    failed_list: int | None = None
    """The length of a list that made the server fail, so that no route asks for one as long again."""
    tokens: int = 0
    first_seed: int = 1
    """Of the server's sampler."""

    @property
    def traffic(self) -> Traffic:
        return Traffic(requests=self.client.transport.spent, resumed=self.client.resumed, tokens=self.tokens)

    def identify(self, served_model: str | None) -> None:
        self.metadata = read_metadata(self.client, served_model)
        self.vocabulary.stated_size = self.metadata.vocabulary

    def prompt(self, index: int) -> str:
        """Short nonsense, which spreads the hidden states better than real text. The probes count below zero."""
        draw = random.Random(f"{self.seed} {index}")
        return " ".join("".join(draw.choices(_LETTERS, k=draw.randint(2, 3))) for _ in range(3))

    def prompt_ids(self, index: int, size: int) -> list[int]:
        return random.Random(f"{self.seed} {index}").choices(range(size), k=3)


@contextmanager
def connect(
    address: Address, options: ServerOptions, cache: Cache | None = None, *, suspect: bool = False
) -> Iterator[Client]:
    """Without a cache, the answers last only for this run."""
    with ExitStack() as stack:
        stack.callback((transport := Transport(address, options, suspect=suspect)).close)
        stack.callback((answers := ResponseCache(cache.path / "journal.sqlite" if cache else None)).close)
        yield Client(address, transport, answers)


@contextmanager
def suspect_server(address: Address, options: ServerOptions, vocabulary: Vocabulary, seed: int) -> Iterator[Server]:
    """Someone else's server. Beyond this machine it gets prompts and seeds that it cannot know in advance."""
    with connect(address, options, suspect=True) as client:
        if address.loopback:
            yield Server(client, vocabulary, seed)
        else:
            yield Server(client, vocabulary, secrets.randbits(64), first_seed=1 + secrets.randbits(30))


@dataclass
class Caller:
    server: Server
    path: str
    spelling: Spelling
    length_field: str
    streamed: bool = False
    accepted: list[Fields] = field(default_factory=list)
    """Neutral settings that go with every request."""
    takes_seed: bool = False
    min_length: int = 1
    """More where the first tokens are a reasoning model's markers, which have no text."""
    probe: str = ""
    """A prompt whose likeliest next token is ordinary text."""
    usual: str = ""
    """That token."""
    gave_values: bool = False
    """Whether some field has given values for it, so that their absence is not the token's fault."""
    last: Request = field(init=False)
    last_tokens: int | None = None
    _model: str | None = None

    @property
    def route(self) -> str:
        return f"{self.path} (streamed)" if self.streamed else self.path

    @property
    def vocabulary(self) -> Vocabulary:
        return self.server.vocabulary

    @property
    def with_texts(self) -> Fields:
        """Undoes the setting that hides tokens' texts, if it is sent."""
        return {IDS_FOR_TEXT: False} if any(IDS_FOR_TEXT in fields for fields in self.accepted) else {}

    def ask(
        self,
        prompt: Prompt,
        *fields: Fields,
        temperature: float = 0,
        length: int = 1,
        draw: int = 0,
        seeded: bool = True,
        risky: bool = False,
    ) -> Reply:
        """Another `draw` is another request, with another seed. Raises `Refused` and `Unanswered`."""
        spelling, client, model = self.spelling, self.server.client, self.server.metadata.model
        sampling = {self.length_field: max(length, self.min_length), **spelling.temperature(temperature)}
        if self.takes_seed and seeded and temperature:
            sampling[spelling.seed_field] = self.server.first_seed + draw
        body = merged(
            {"model": model} if model and spelling.names_model else {},
            spelling.prompt(prompt),
            spelling.sampling(sampling),
            {"stream": True} if self.streamed else {},
            *self.accepted,
            *fields,
        )
        self.last = Request(self.path, spelling.envelope(body))
        reply = read_reply(client.answer(self.last, repeat=draw, risky=risky))
        self.last_tokens = reply.tokens
        if client.is_new:
            self.server.tokens += reply.tokens or 0
            self.vocabulary.notice(reply)
        self._model = self._model or reply.model
        if reply.model not in (None, self._model):
            raise Changed(f"{self.route} began to answer as another model")
        return reply

    def ask_for_values(
        self, prompt: Prompt, *fields: Fields, temperature: float, length: int = 1, repeat: int = 0, risky: bool = False
    ) -> Reply:
        """llama.cpp fails, or leaves the values out, when it samples part of a character. So sample again."""
        draws = _DRAWS_FOR_A_WHOLE_CHARACTER
        *spare, last = range(repeat * draws, repeat * draws + (draws if temperature and not risky else 1))
        for draw in spare:
            try:
                reply = self.ask(prompt, *fields, temperature=temperature, length=length, draw=draw)
            except Failed:
                continue
            if reply.positions or is_plain_text(reply.text):
                return reply
        return self.ask(prompt, *fields, temperature=temperature, length=length, draw=last, risky=risky)


def checked_address(url: str, options: ServerOptions) -> Address:
    """Raises `InputError`, before anything is sent or written, for an address or a route that may not be asked."""
    address = parse_address(url, authorized=options.authorized)
    paths = list(dict.fromkeys(route.path for route in known_routes(address)))
    for name in options.route:
        if name not in paths:
            raise InputError(f"--route {name} is not a route that holdback knows", f"Give one of: {', '.join(paths)}.")
    return address


def open_route(server: Server, route: Route) -> Caller | None:
    """None where there is no such route. Raises `Unanswered` for one that is there but cannot be used."""
    problems: list[Exception] = []
    for spelling in route.spellings:
        for length_field in spelling.length_fields:
            caller = Caller(server, route.path, spelling, length_field, route.streamed)
            try:
                _choose_probe(caller)
            except (Refused, Failed) as problem:
                if isinstance(problem, Refused) and problem.is_of_route:
                    return None
                if spelling.is_chat and _NO_TEMPLATE.search(str(problem)):
                    # A model without a template cannot chat, unless the caller may send one.
                    caller.probe, caller.accepted = server.prompt(-1), [_OWN_TEMPLATE]
                    if not _takes(caller):
                        return None
                    _choose_probe(caller)
                elif isinstance(problem, Failed):
                    raise
                else:
                    problems.append(problem)
                    continue
            _get_past_thinking(caller)
            _choose_settings(caller)
            return caller
    if route.streamed:
        return None
    raise Unanswered(f"it refuses an ordinary request ({problems[0]})")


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


def _get_past_thinking(caller: Caller) -> None:
    for fields in caller.spelling.probes.no_thinking:
        if not caller.usual and _takes(caller, fields) and caller.ask(caller.probe, fields).text:
            caller.accepted.append(fields)
            _choose_probe(caller)
    if not caller.usual:
        caller.min_length = _PAST_THE_MARKERS
        try:
            _choose_probe(caller)
        except Refused:
            caller.min_length = 1


def _choose_settings(caller: Caller) -> None:
    spelling = caller.spelling
    groups = [*map(spelling.sampling, spelling.neutral), *spelling.probes.helpful]
    seed = spelling.sampling({spelling.seed_field: 1})
    if _takes(caller, *groups, seed):
        caller.accepted += groups
        caller.takes_seed = True
    else:
        caller.accepted += [group for group in groups if _takes(caller, group)]
        caller.takes_seed = _takes(caller, seed)


def _takes(caller: Caller, *fields: Fields) -> bool:
    try:
        caller.ask(caller.probe, *fields)
    except (Refused, Failed):
        return False
    return True
