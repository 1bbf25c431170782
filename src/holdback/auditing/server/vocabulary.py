"""Which token an entry of a reply is, and which ids are safe to send."""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from holdback.dialects.replies import Entry, Position, Reply

_ALWAYS_PRESENT = 256
"""Every vocabulary has at least one token for each byte."""
_PAST_THE_BYTES, _PAST_THE_RESERVED, _LARGE = 300, 1300, 8000
"""Large vocabularies may begin with a thousand reserved tokens, and only then the bytes."""
_PRINTABLE_IDS = range(50, 94)
"""Printable characters, whether a vocabulary starts with the bytes or with the printable ones among them."""
_RARE_CHARACTERS = "~^|%@;!=&QZXJ"
_COLLISION_NATS = 0.5


class Vocabulary:
    """A token whose id is unknown gets a negative number, which names its column and is never sent."""

    def __init__(self, names: Sequence[bytes | None] = ()) -> None:
        self.stated_size: int | None = None
        self.listed_size: int | None = None
        """The length of a list that held every token."""
        self.dropped: Counter[str] = Counter()
        self._given = list(names)
        self._names = {token: name for token, name in enumerate(names) if name}
        self._ids = {name: token for token, name in self._names.items()}
        self._shared = {name for name, count in Counter(self._names.values()).items() if count > 1}
        self._given_names = frozenset(self._ids)
        self._agreeing: set[bytes] = set()
        self._disagreeing: set[bytes] = set()
        self._nameless: set[int] = set()
        """Ids that the server showed with no text, or with part of a character."""
        self._highest_seen = -1

    @property
    def misfits(self) -> bool:
        """Whether the server's tokens are not those of the tokenizer that was given."""
        return len(self._disagreeing) > max(3, 0.2 * len(self._agreeing))

    @property
    def is_given(self) -> bool:
        return bool(self._given)

    @property
    def size(self) -> int | None:
        return self.stated_size or len(self._given) or self.listed_size

    @property
    def least_size(self) -> int:
        return self.size or max(self._highest_seen + 1, len(self._ids), _ALWAYS_PRESENT)

    @property
    def safe_size(self) -> int:
        """Ids below this exist. One that does not can kill a server, so a tokenizer's length is not trusted."""
        return self.stated_size or max(self._highest_seen + 1, min(self.size or _ALWAYS_PRESENT, _ALWAYS_PRESENT))

    def name(self, token: int) -> bytes | None:
        return self._names.get(token)

    def text(self, token: int) -> str:
        return self._names[token].decode()

    def learn(self, token: int, name: bytes) -> None:
        if self._ids.get(name, -1) not in (token, -1) and self._ids[name] >= 0:
            self._shared.add(name)
        self._ids[name], self._names[token] = token, name

    def notice(self, reply: Reply) -> None:
        """Learn from a reply, and count what in it cannot be used."""
        self.dropped["filler zeros"] += reply.fillers
        for position in [*reply.positions, *reply.prompt_positions]:
            values: dict[int | bytes | None, float | None] = {}
            for entry in position.listed:
                key = entry.name if entry.id is None else entry.id
                if key in values and key is not None:
                    if isinstance(key, bytes) and values[key] != entry.logprob:
                        self._shared.add(key)
                    else:
                        self.dropped["duplicates"] += 1
                values[key] = entry.logprob
            for entry in [position.own, *position.listed]:
                self._notice(entry)

    def notice_overwrites(self, shorter: Position, longer: Position) -> None:
        """In a map keyed by text, a second token of the same text overwrites the first once the list reaches it."""
        before, after = ({e.name: e.logprob for e in position.listed if e.id is None} for position in (shorter, longer))
        falls = {
            name: value - later
            for name, value in before.items()
            if name and value is not None and (later := after.get(name)) is not None
        }
        usual = statistics.median(falls.values()) if falls else 0
        self._shared.update(name for name, fall in falls.items() if fall - usual > _COLLISION_NATS)

    def identify(self, entry: Entry) -> int | None:
        if entry.id is not None:
            return entry.id
        if entry.name is None or entry.name in self._shared:
            return None
        return self._number(entry.name)

    def listed(self, position: Position) -> dict[int, float]:
        pairs = ((self.identify(entry), entry.logprob) for entry in position.listed)
        return {token: value for token, value in pairs if token is not None and value is not None}

    def pick(self, position: Position, tokens: Iterable[int]) -> dict[int, float]:
        """The values that this position gives for these tokens, listed or its own."""
        values = self.listed(Position(position.own, [*position.listed, position.own]))
        return {token: values[known] for token in tokens if (known := self._current(token)) in values}

    def is_token(self, entry: Entry, token: int) -> bool:
        return self.identify(entry) == self._current(token)

    def is_usable(self, token: int) -> bool:
        """Whether the token's text is known, its own, and whole characters."""
        name = self._names.get(token)
        return _is_whole(name) and name not in self._shared

    def safe_ids(self) -> Iterator[int]:
        """Ids to steer to, without those known to be special or part of a character, which break replies."""
        size = self.safe_size
        start = _PAST_THE_RESERVED if size >= _LARGE else _PAST_THE_BYTES
        order = itertools.chain(
            range(start, size),
            range(_PAST_THE_BYTES, start),
            _PRINTABLE_IDS,
            (token for token in range(_PAST_THE_BYTES) if token not in _PRINTABLE_IDS),
        )
        for token in order:
            unknown = token not in self._names and token not in self._nameless and token >= len(self._given)
            if token < size and (unknown or self.is_usable(token)):
                yield token

    def characters(self) -> list[int]:
        """Tokens of one character. A pattern of text forces no others, since it also admits their beginnings."""
        known = sorted(name.decode() for name in self._ids if _is_whole(name) and len(name.decode()) == 1)
        texts = dict.fromkeys([*_RARE_CHARACTERS, *map(chr, range(33, 127)), *known])
        usable = (text.encode() for text in texts if text.isprintable() and text not in ' "\\{}:`')
        return [self._number(name) for name in usable if name not in self._shared]

    def _current(self, token: int) -> int:
        """A token that was numbered by its text may since have shown its id."""
        return token if token >= 0 else self._ids[self._names[token]]

    def _number(self, name: bytes) -> int:
        if name not in self._ids:
            self._ids[name] = token = -len(self._ids) - 1
            self._names[token] = name
        return self._ids[name]

    def _notice(self, entry: Entry) -> None:
        token, name = entry.id, entry.name
        if name and self._given:
            fits = name in self._given_names if token is None else self._given[token : token + 1] in ([name], [None])
            (self._agreeing if fits else self._disagreeing).add(name)
        if token is not None and self._names.get(token) != name and name:
            self.learn(token, name)
        if token is not None and name is None and entry.has_text:
            self._nameless.add(token)
        if token is None and name in self._given_names and name not in self._shared and not self.misfits:
            token = self._ids[name]
        if token is not None and token > self._highest_seen:
            self._highest_seen = token
        if entry.logprob is None:
            self.dropped["sentinels"] += 1
        elif entry.id is None and (name is None or name in self._shared):
            self.dropped["ambiguous texts"] += 1


def _is_whole(name: bytes | None) -> bool:
    return name is not None and name.decode(errors="ignore").encode() == name
