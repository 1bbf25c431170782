"""Probes of the channels that ask for values outright: lists, chosen ids, the prompt's own, the sampled token's."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence

from holdback.servers.caller import Caller, is_plain_text
from holdback.servers.client import Fields
from holdback.servers.dialects import merged
from holdback.servers.doors import Door, opened, shut, widen, works
from holdback.servers.failures import Failed, Refused, Unanswered
from holdback.servers.listings import HARMLESS_CAP, MODEST_STEPS, Listing
from holdback.servers.readers import ChosenReader, EchoReader, ListReader, echoed

_HOT, _WARM = 100, 2
_DRAWS = 10


def post_sampling_listing(main: Listing) -> Listing | None:
    """llama.cpp's probabilities after the samplers, of which an empty list leaves only the bias."""

    def spell(extra: Fields, count: int) -> Fields:
        return {**main.spell(count), "post_sampling_probs": True, **extra}

    extras: list[Fields] = [{"samplers": []}, {}]
    for extra in extras:
        listing = Listing(main.caller, "post_sampling_probs", functools.partial(spell, extra), temperature=1)
        if listing.begin():
            return listing if listing.post_sampling else None
    return None


def list_door(channel: str, listing: Listing) -> Door:
    cap, caller = listing.cap, listing.caller
    if cap <= HARMLESS_CAP:
        if not listing.bounded:
            return Door(channel, caller.route, None, "a request for a longer list failed")
        return shut(caller, channel, f"lists end at {cap} entries" if cap else "only the sampled token's value")
    if listing.whole:
        evidence = f"one reply lists the whole vocabulary, {cap:,} tokens"
    else:
        evidence = f"one reply lists {'' if listing.bounded else 'at least '}{cap:,} tokens"
    door = opened(caller, channel, listing.field_name, evidence, ListReader(listing))
    door.request, door.request_tokens, door.listing = listing.request, listing.request_tokens, listing
    return door


def probe_chosen_ids(caller: Caller, field: str, main: Listing | None) -> Door:
    top, temperature = caller.dialect.top, main.temperature if main else 0
    # Servers differ in which count must go with the ids.
    counts: list[Callable[[int], Fields]] = [lambda _: top(min(main.cap, 1) if main else 0), top, lambda _: {}]

    def spell(count: Callable[[int], Fields], ids: Sequence[int]) -> Fields:
        return merged(count(len(ids)), {field: list(ids)})

    ranked = set(main.ranked[:HARMLESS_CAP] if main else [])
    ids = list(itertools.islice((token for token in caller.vocabulary.safe_ids() if token not in ranked), 4))
    evidence = ""
    for count in counts:
        try:
            reply = caller.ask_for_values(caller.probe, spell(count, ids), temperature=temperature)
        except Refused as refusal:
            evidence = evidence or f"refused ({refusal})"
            continue
        listed = [entry for step in reply.steps[:1] for entry in step.listed if entry.logprob is not None]
        if sum(caller.vocabulary.identify(entry) not in ranked for entry in listed) < len(ids) - 1:
            evidence = "ignored"
            continue
        reader = ChosenReader(caller, functools.partial(spell, count), temperature)
        if not works(reader):
            return opened(caller, field, field, "it gives chosen tokens' values, but not which is which")
        widen(reader, MODEST_STEPS[-1], named=True)
        return opened(caller, field, field, f"one reply gives the values of {reader.batch:,} chosen tokens", reader)
    return shut(caller, field, evidence)


def probe_echo(caller: Caller) -> Door:
    channel, evidence = "prompt_logprobs", "refused"
    for field, echo in caller.dialect.echoes:
        try:
            steps = echoed(caller.ask(caller.probe, echo))
        except Refused:
            continue
        # The prompt is nonsense, so a server that hides unlikely tokens' values hides nearly all of these.
        if sum(step.own.logprob is not None for step in steps) <= max(1, len(steps) / 2):
            evidence = "no values for the prompt's tokens"
            continue
        ways = [True, False] if caller.dialect.takes_ids else [False]
        reader = next(filter(works, (EchoReader(caller, echo, by_ids=by_ids) for by_ids in ways)), None)
        return opened(caller, channel, field, "any token put in the prompt comes back with its value", reader)
    return shut(caller, channel, evidence)


def probe_sampled_token(listing: Listing) -> Door:
    """At a high temperature any token may be sampled, with no field to steer it."""
    caller, channel = listing.caller, "sampled_token"
    for temperature in (_HOT, _WARM, 1):
        try:
            seen = _sample(listing, temperature)
        except Refused:
            continue
        if seen["shown"] <= seen["hidden"]:
            return shut(caller, channel, "no value outside the list" if seen["hidden"] else "no sample left the list")
        evidence = f"at temperature {temperature}, a sampled token outside the list comes with its value"
        door = opened(caller, channel, "temperature", evidence)
        if temperature == _HOT:
            # Nearly even draws: the wait until each token has come once.
            door.requests_per_logit = math.log(caller.vocabulary.least_size)
        return door
    return shut(caller, channel, "sampling is refused")


def _sample(listing: Listing, temperature: float) -> Counter[str]:
    caller, vocabulary = listing.caller, listing.caller.vocabulary
    is_long = len(listing.ranked) > vocabulary.least_size / 2
    listed = set(listing.ranked[:HARMLESS_CAP] if is_long else listing.ranked)
    fields = listing.spell(min(listing.cap, HARMLESS_CAP))
    seen: Counter[str] = Counter()
    for draw in range(2 * _DRAWS):
        try:
            reply = caller.ask(caller.probe, fields, temperature=temperature, draw=draw)
        except Failed:
            continue
        # A reasoning model's first token has values but no text.
        if not (reply.steps or is_plain_text(reply.text)):
            continue
        own = reply.steps[0].own if reply.steps else None
        if own is None or own.logprob is None:
            seen["hidden"] += 1
        elif vocabulary.identify(own) in {*listed, None} if listed else reply.text == caller.usual:
            seen["listed"] += 1
        else:
            seen["shown"] += 1
        if max(seen["hidden"], seen["shown"]) == 2 or seen.total() == _DRAWS:
            break
    if not seen:
        raise Unanswered("no sampled token could be read")
    return seen
