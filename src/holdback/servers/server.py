"""What the routes of one server share, and a connection that lasts for one run."""

import random
import string
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from holdback.results.endpoint import Traffic
from holdback.run.cache import Cache
from holdback.servers.address import Address
from holdback.servers.client import Client
from holdback.servers.journal import Journal
from holdback.servers.transport import Transport
from holdback.servers.vocabulary import Vocabulary
from holdback.settings.common import ConnectionSettings

_LETTERS = 3 * string.ascii_lowercase + string.ascii_uppercase + string.digits


@dataclass
class Server:
    client: Client
    vocabulary: Vocabulary
    seed: int
    model: str | None = None
    borne_list: int = 0
    """The length of the longest list that it gave."""
    failed_list: int | None = None
    """The length of a list that made the server fail, so that no route asks for one as long again."""
    tokens: int = 0

    @property
    def traffic(self) -> Traffic:
        return Traffic(requests=self.client.transport.spent, resumed=self.client.resumed, tokens=self.tokens)

    def prompt(self, index: int) -> str:
        """Short nonsense, which spreads the hidden states better than real text. The probes count below zero."""
        draw = random.Random(f"{self.seed} {index}")
        return " ".join("".join(draw.choices(_LETTERS, k=draw.randint(2, 3))) for _ in range(3))

    def prompt_ids(self, index: int, size: int) -> list[int]:
        return random.Random(f"{self.seed} {index}").choices(range(size), k=3)


@contextmanager
def connect(address: Address, settings: ConnectionSettings, cache: Cache | None = None) -> Iterator[Client]:
    """Without a cache, the journal lasts only for this run."""
    with ExitStack() as stack:
        stack.callback((transport := Transport(address, settings)).close)
        stack.callback((journal := Journal(cache.path / "journal.sqlite" if cache else None)).close)
        yield Client(address, transport, journal)
