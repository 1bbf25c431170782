"""What the probes found of one channel on one route, and the trial that shows a reader to work."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from holdback.servers.caller import Caller
from holdback.servers.client import Request
from holdback.servers.failures import Failed, Refused, Unanswered
from holdback.servers.listings import Listing
from holdback.servers.readers import Reader, Values

TRIAL_TOKENS = 3
_TRIAL_PROMPTS = range(-200, -208, -1)
_BATCHES = (4, 19, 64, 256, 999)
_MOST_NAMING_REQUESTS = 24


@dataclass
class Door:
    channel: str
    route: str
    open: bool | None
    """None where a probe was not answered."""
    evidence: str
    field: str = ""
    request: Request | None = None
    """One that shows the channel to be open."""
    request_tokens: int | None = None
    reader: Reader | None = None
    requests_per_logit: float | None = None
    """None for a channel that is open, but that holdback could not read."""
    listing: Listing | None = None
    """For a channel that is just a long list."""


def shut(caller: Caller, channel: str, evidence: str) -> Door:
    return Door(channel, caller.route, False, evidence)


def opened(caller: Caller, channel: str, field: str, evidence: str, reader: Reader | None = None) -> Door:
    """The caller's last request is taken as the one that shows it."""
    cost = reader.requests_per_logit if reader else None
    return Door(channel, caller.route, True, evidence, field, caller.last, caller.last_tokens, reader, cost)


def read_tokens(reader: Reader, index: int, tokens: Sequence[int]) -> Values:
    values: Values = {}
    for start in range(0, len(tokens), reader.batch):
        values |= reader.read(index, tokens[start : start + reader.batch])
    return values


def trial(reader: Reader, count: int = TRIAL_TOKENS) -> Values:
    """The values of a few tokens for one prompt, or none if most are missing for two prompts."""
    tokens, misses = list(itertools.islice(reader.columns(), count)), 0
    failure: Failed | None = None
    for index in _TRIAL_PROMPTS:
        try:
            values = read_tokens(reader, index, tokens)
        except Failed as error:
            failure = error
            continue
        if len(values) > 0.6 * len(tokens) > 0:
            return values
        misses += 1
        if misses == 2:
            return {}
    raise failure or Unanswered("no prompt could be read")


def works(reader: Reader) -> bool:
    try:
        return len(set(trial(reader).values())) > 1
    except Refused:
        return False


def widen(reader: Reader, most: int, *, named: bool) -> None:
    """Raise the reader's batch in steps, as far as the server goes along. Without `named`, a token costs a request."""
    caller = reader.caller
    shown = caller.last, caller.last_tokens
    most = min(most, caller.vocabulary.safe_size // 2 if named else _MOST_NAMING_REQUESTS)
    for batch in sorted({min(size, most) for size in _BATCHES} - {0, 1}):
        before, reader.batch = reader.batch, batch
        try:
            enough = len(trial(reader, batch)) >= 0.9 * batch
        except (Refused, Unanswered):
            enough = False
        if not enough:
            reader.batch = before
            break
        if batch <= _BATCHES[0]:
            shown = caller.last, caller.last_tokens
    # A short request is the better one to show.
    caller.last, caller.last_tokens = shown
