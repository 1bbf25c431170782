"""Asking one route of a server for the next token."""

from dataclasses import dataclass, field

from holdback.servers.client import Fields, Request
from holdback.servers.dialects import IDS_FOR_TEXT, Dialect, Prompt, merged
from holdback.servers.failures import Changed, Failed
from holdback.servers.replies import Reply, read_reply
from holdback.servers.server import Server
from holdback.servers.vocabulary import Vocabulary

_DRAWS_FOR_A_WHOLE_CHARACTER = 6


@dataclass
class Caller:
    server: Server
    path: str
    dialect: Dialect
    length_field: str
    streamed: bool = False
    accepted: list[Fields] = field(default_factory=list)
    """Neutral settings that go with every request."""
    takes_seed: bool = False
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
        risky: bool = False,
    ) -> Reply:
        """Another `draw` is another request, with another seed. Raises `Refused` and `Unanswered`."""
        dialect, client = self.dialect, self.server.client
        sampling = {self.length_field: length, **dialect.temperature(temperature)}
        if self.takes_seed and temperature:
            sampling[dialect.seed_field] = draw + 1
        body = merged(
            {"model": self.server.model} if self.server.model and dialect.names_model else {},
            dialect.prompt(prompt),
            dialect.sampling(sampling),
            {"stream": True} if self.streamed else {},
            *self.accepted,
            *fields,
        )
        self.last = Request(self.path, body)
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
            if reply.steps or is_plain_text(reply.text):
                return reply
        return self.ask(prompt, *fields, temperature=temperature, length=length, draw=last, risky=risky)


def is_plain_text(text: str) -> bool:
    return bool(text) and "\ufffd" not in text
