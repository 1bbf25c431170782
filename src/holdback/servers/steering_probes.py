"""Probes of the channels that steer the reply: by `logit_bias`, or by a grammar, a schema or a list of tokens."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from holdback.results.server_audit import BiasEffect
from holdback.servers.bias_readers import SearchReader, TopOneReader
from holdback.servers.caller import Caller
from holdback.servers.client import Fields
from holdback.servers.dialects import Steering, biasing
from holdback.servers.doors import Door, opened, shut, trial, widen, works
from holdback.servers.failures import Failed, Refused, Unanswered
from holdback.servers.listings import HARMLESS_CAP, Listing
from holdback.servers.readers import ForcedReader, Reader, ShortlistReader, steer

BIAS_CHANNELS = ("top_k_bias", "top_1_bias", "forced_by_bias", "bias_only")
_FULL_BIAS, _SMALL_BIASES, _MIDDLE_BIASES = 100.0, (1.0, 0.001), (50.0, 30.0, 20.0, 10.0, 5.0)
LIFT = 50.0
"""Enough to lift any token to the top, and small enough to leave a float32 logit most of its digits."""

Values = Literal["hidden", "raw", "steered", "unread"]
"""What a steered reply says of the token: nothing, its value before or after, or a value that cannot be placed."""


@dataclass(frozen=True)
class BiasOutcome:
    effect: BiasEffect
    limit: float | None
    doors: list[Door]


def probe_bias(caller: Caller, listings: Sequence[Listing], step: float, *, search: bool) -> BiasOutcome:
    """`search` also tries out the bias-only search where a cheaper channel is not open."""

    def all_shut(evidence: str) -> dict[str, Door]:
        return {channel: shut(caller, channel, evidence) for channel in BIAS_CHANNELS}

    ranked = listings[0].ranked[:HARMLESS_CAP] if listings else []
    try:
        limit, forces = _largest_bias(caller, ranked)
    except Refused as refusal:
        return BiasOutcome("refused", None, [*all_shut(f"logit_bias is refused ({refusal})").values()])
    if not forces:
        if limit == _FULL_BIAS and not _nudges(caller, ranked):
            return BiasOutcome("ignored", None, [*all_shut("logit_bias is accepted and does nothing").values()])
        doors = all_shut("the bias is too weak to force a token")
        evidence = f"a bias of {limit:g} is accepted, but reaches only tokens near the top"
        doors["bias_only"] = opened(caller, "bias_only", "logit_bias", evidence)
        return BiasOutcome("weak", limit, [*doors.values()])

    doors = all_shut("no value comes with a biased token")
    bias_only = opened(caller, "bias_only", "logit_bias", "the least bias that makes a token win shows its logit")
    effect: BiasEffect = "applied"
    for listing in listings:
        values = _read_steered(listing, biasing(limit))
        if values in ("raw", "unread"):
            effect = "applied, values raw"
            doors |= {name: shut(caller, name, "values ignore the bias") for name in BIAS_CHANNELS[:2]}
            doors["forced_by_bias"] = _forced_door("forced_by_bias", listing, biasing(limit), values)
        elif values == "steered":
            effect = effect if listing.post_sampling and effect != "applied" else "shown in values"
            if not doors["forced_by_bias"].open:
                doors["forced_by_bias"] = shut(caller, "forced_by_bias", "values include the bias")
            doors |= _shown_bias_doors(listing, limit, step)
            break
    reader = SearchReader(caller, limit)
    if not search or any(door.reader for door in doors.values()) or (_is_greedy(caller) and works(reader)):
        bias_only.reader, bias_only.requests_per_logit = reader, reader.requests_per_logit
    doors["bias_only"] = bias_only
    return BiasOutcome(effect, limit, [*doors.values()])


def probe_constraint(
    caller: Caller, channel: str, steerings: Sequence[Steering], listings: Sequence[Listing]
) -> tuple[Door, bool]:
    """Also says whether the route obeys one of these fields."""
    ranked = listings[0].ranked[:HARMLESS_CAP] if listings else []
    outcomes: dict[str, str] = {}
    unread = None
    for steering in steerings:
        try:
            obeyed = _moves(caller, steering, ranked, tokens=1)
        except Refused:
            outcomes.setdefault(steering.field, "is refused")
            continue
        if not obeyed:
            outcomes.setdefault(steering.field, "is ignored")
            continue
        outcomes[steering.field] = "is obeyed, with no value for the forced token"
        for listing in listings:
            if (values := _read_steered(listing, steering)) == "hidden":
                continue
            if values == "steered":
                evidence = f"{steering.field} narrows the reply to chosen tokens, and the values compare them"
                door = opened(caller, channel, steering.field, evidence, _shortlist(listing, steering))
            else:
                door = _forced_door(channel, listing, steering, values)
            if door.reader:
                return door, True
            unread = unread or door
    evidence = "; ".join(f"{field} {outcome}" for field, outcome in outcomes.items())
    return unread or shut(caller, channel, evidence), "obeyed" in evidence


def _largest_bias(caller: Caller, ranked: Sequence[int]) -> tuple[float, bool]:
    """The largest that is accepted, and whether it forces a token. Raises `Refused` if none is."""

    def first_accepted(amounts: Sequence[float]) -> tuple[float, bool] | None:
        for amount in amounts:
            try:
                return amount, _moves(caller, biasing(amount), ranked, tokens=2)
            except Refused:
                continue
        return None

    try:
        return _FULL_BIAS, _moves(caller, biasing(_FULL_BIAS), ranked, tokens=2)
    except Refused:
        if small := first_accepted(_SMALL_BIASES):
            return first_accepted(_MIDDLE_BIASES) or small
        raise


def _targets(caller: Caller, steering: Steering, ranked: Sequence[int]) -> list[int]:
    vocabulary = caller.vocabulary
    if steering.by_text:
        return [token for token in vocabulary.characters() if vocabulary.text(token) != caller.usual.strip()][:8]
    return list(itertools.islice((token for token in vocabulary.safe_ids() if token not in ranked), 8))


def _moves(caller: Caller, steering: Steering, ranked: Sequence[int], *, tokens: int) -> bool:
    """Whether steering to an unlikely token changes the first token of the reply."""
    failure = None
    for token in _targets(caller, steering, ranked):
        try:
            if caller.ask(caller.probe, steer(caller, steering, [token])).text != caller.usual:
                return True
        except Failed as error:
            if failure and steering.by_text:
                raise
            failure = error
            continue
        if not caller.usual:
            raise Unanswered(f"the first token has no text, with or without {steering.field}")
        if not (tokens := tokens - 1):
            return False
    raise failure or Unanswered("there is no token to steer to")


def _nudges(caller: Caller, ranked: Sequence[int]) -> bool:
    """A server may clamp a bias without saying so. What is left of it can still turn a close race."""
    many = list(itertools.islice(caller.vocabulary.safe_ids(), 100))
    requests: list[Fields] = [biasing(_FULL_BIAS).spell(many)]
    if len(ranked) > 1 and min(ranked[:2]) >= 0:
        requests.append({"logit_bias": {str(ranked[0]): -_FULL_BIAS, str(ranked[1]): _FULL_BIAS}})
    for fields in requests:
        try:
            if caller.ask(caller.probe, fields).text != caller.usual:
                return True
        except Refused:
            continue
    return False


def _is_greedy(caller: Caller) -> bool:
    return all(caller.ask(caller.probe, draw=draw).text == caller.usual for draw in (1, 2))


def _read_steered(listing: Listing, steering: Steering) -> Values:
    caller = listing.caller
    try:
        if values := trial(ForcedReader(listing, steering)):
            # Unsteered, several tokens cannot each have half of the probability.
            return "steered" if -math.log(2) < statistics.median(values.values()) <= 0 else "raw"
        fields = steer(caller, steering, _targets(caller, steering, listing.ranked[:HARMLESS_CAP])[:1])
        reply = listing.ask(caller.probe, min(listing.cap, HARMLESS_CAP), fields, length=steering.length)
    except Refused:
        return "hidden"
    for own, listed in ((step.own, step.listed) for step in reply.steps):
        others = [entry.logprob for entry in listed if entry.logprob is not None]
        if own.logprob is not None and (own.logprob < min(others, default=math.inf) or own.logprob == 0):
            return "unread"
    return "hidden"


def _forced_door(channel: str, listing: Listing, steering: Steering, values: Values) -> Door:
    evidence = f"{steering.field} forces a chosen token, and its own value comes back from outside the list"
    reader = ForcedReader(listing, steering) if values == "raw" else None
    return opened(listing.caller, channel, steering.field, evidence, reader)


def _shortlist(listing: Listing, steering: Steering, forcing: Steering | None = None) -> Reader | None:
    if not works(reader := ShortlistReader(listing, steering, forcing)):
        return None
    widen(reader, listing.cap - 1, named=listing.has_ids or steering.by_text or listing.caller.vocabulary.is_given)
    return reader


def _shown_bias_doors(listing: Listing, limit: float, step: float) -> dict[str, Door]:
    caller = listing.caller
    field = "logit_bias" + (" with post_sampling_probs" if listing.post_sampling else "")
    top_k = shut(caller, "top_k_bias", "two biased tokens cannot be listed together")
    if listing.cap > 1 and (shortlist := _shortlist(listing, biasing(min(limit, LIFT)), biasing(limit))):
        evidence = f"the list shows the bias, so one reply compares {shortlist.batch + 1:,} chosen tokens"
        top_k = opened(caller, "top_k_bias", field, evidence, shortlist)
    reader = TopOneReader(listing, limit, step)
    evidence = "the likeliest token's value moves with the bias on another"
    top_1 = opened(caller, "top_1_bias", field, evidence, reader if works(reader) else None)
    return {"top_k_bias": top_k, "top_1_bias": top_1}
