"""What the probes found of one channel on one route, and the trial that shows an extractor to work."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from holdback.auditing.server.extractors import LogitExtractor, Values
from holdback.auditing.server.session import Caller
from holdback.auditing.server.top_k import TopKProbe
from holdback.dialects.client import Request
from holdback.dialects.replies import Failed, Refused, Unanswered

TRIAL_TOKENS = 3
_TRIAL_PROMPTS = range(-200, -208, -1)
_BATCHES = (4, 19, 64, 256, 999)
_MOST_NAMING_REQUESTS = 24


@dataclass
class Channel:
    name: str
    route: str
    open: bool | None
    """None where a probe was not answered."""
    evidence: str
    field: str = ""
    request: Request | None = None
    """One that shows the channel to be open."""
    request_tokens: int | None = None
    extractor: LogitExtractor | None = None
    requests_per_logit: float | None = None
    """None for a channel that is open, but that holdback could not read."""
    top_k: TopKProbe | None = None
    """For a channel that is just a long list."""


def shut(caller: Caller, name: str, evidence: str) -> Channel:
    return Channel(name, caller.route, False, evidence)


def opened(caller: Caller, name: str, field: str, evidence: str, extractor: LogitExtractor | None = None) -> Channel:
    """The caller's last request is taken as the one that shows it."""
    cost = extractor.requests_per_logit if extractor else None
    return Channel(name, caller.route, True, evidence, field, caller.last, caller.last_tokens, extractor, cost)


def read_tokens(extractor: LogitExtractor, index: int, tokens: Sequence[int]) -> Values:
    values: Values = {}
    for start in range(0, len(tokens), extractor.batch):
        values |= extractor.read(index, tokens[start : start + extractor.batch])
    return values


def trial(extractor: LogitExtractor, count: int = TRIAL_TOKENS) -> Values:
    """The values of a few tokens for one prompt, or none if most are missing for two prompts."""
    tokens, misses = list(itertools.islice(extractor.columns(), count)), 0
    failure: Failed | None = None
    for index in _TRIAL_PROMPTS:
        try:
            values = read_tokens(extractor, index, tokens)
        except Failed as error:
            failure = error
            continue
        if len(values) > 0.6 * len(tokens) > 0:
            return values
        misses += 1
        if misses == 2:
            return {}
    raise failure or Unanswered("no prompt could be read")


def works(extractor: LogitExtractor) -> bool:
    try:
        return len(set(trial(extractor).values())) > 1
    except Refused:
        return False


def widen(extractor: LogitExtractor, most: int, *, named: bool) -> None:
    """Raise the batch in steps, as far as the server goes along. Without `named`, a token costs a request."""
    caller = extractor.caller
    shown = caller.last, caller.last_tokens
    most = min(most, caller.vocabulary.safe_size // 2 if named else _MOST_NAMING_REQUESTS)
    for batch in sorted({min(size, most) for size in _BATCHES} - {0, 1}):
        before, extractor.batch = extractor.batch, batch
        try:
            enough = len(trial(extractor, batch)) >= 0.9 * batch
        except (Refused, Unanswered):
            enough = False
        if not enough:
            extractor.batch = before
            break
        if batch <= _BATCHES[0]:
            shown = caller.last, caller.last_tokens
    # A short request is the better one to show.
    caller.last, caller.last_tokens = shown
