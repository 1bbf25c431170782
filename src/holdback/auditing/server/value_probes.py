"""Probes of the channels that ask for values outright: lists, chosen ids, the prompt's own, the sampled token's."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from holdback.auditing.server.channels import Channel, opened, shut, widen, works
from holdback.auditing.server.extractors import ChosenExtractor, EchoExtractor, ListExtractor, echoed
from holdback.auditing.server.session import Caller
from holdback.auditing.server.top_k import MODEST_STEPS, TopKProbe
from holdback.dialects.base import HARMLESS_CAP, ListField, merged
from holdback.dialects.client import Fields
from holdback.dialects.replies import Failed, Refused, Unanswered, is_plain_text

_HOT, _WARM = 100, 2
_DRAWS = 10
_SPREAD_DRAWS, _MOST_REPEATS = 20, 4


def post_sampling_list(caller: Caller, through: ListField) -> TopKProbe | None:
    def spell(extra: Fields, count: int) -> Fields:
        return {**through.spell(count), **extra}

    for extra in caller.spelling.probes.post_sampling:
        top_k = TopKProbe(caller, ListField("post_sampling_probs", functools.partial(spell, extra)), temperature=1)
        if top_k.begin():
            return top_k if top_k.post_sampling else None
    return None


def list_channel(name: str, top_k: TopKProbe) -> Channel:
    cap, caller = top_k.cap, top_k.caller
    if cap <= HARMLESS_CAP:
        if not top_k.bounded:
            return Channel(name, caller.route, None, "a request for a longer list failed")
        return shut(caller, name, f"lists end at {cap} entries" if cap else "only the sampled token's value")
    if top_k.whole:
        evidence = f"one reply lists the whole vocabulary, {cap:,} tokens"
    else:
        evidence = f"one reply lists {'' if top_k.bounded else 'at least '}{cap:,} tokens"
    channel = opened(caller, name, top_k.way.name, evidence, ListExtractor(top_k))
    channel.request, channel.request_tokens, channel.top_k = top_k.request, top_k.request_tokens, top_k
    return channel


def probe_chosen_ids(caller: Caller, field: str, main: TopKProbe | None) -> Channel:
    top, temperature = caller.spelling.top.spell, main.temperature if main else 0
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
        listed = [entry for position in reply.positions[:1] for entry in position.listed if entry.logprob is not None]
        if sum(caller.vocabulary.identify(entry) not in ranked for entry in listed) < len(ids) - 1:
            evidence = "ignored"
            continue
        extractor = ChosenExtractor(caller, functools.partial(spell, count), temperature)
        if not works(extractor):
            return opened(caller, field, field, "it gives chosen tokens' values, but not which is which")
        widen(extractor, MODEST_STEPS[-1], named=True)
        return opened(
            caller, field, field, f"one reply gives the values of {extractor.batch:,} chosen tokens", extractor
        )
    return shut(caller, field, evidence)


def probe_echo(caller: Caller) -> Channel:
    name, evidence = "prompt_logprobs", "refused"
    for field, echo in caller.spelling.probes.echoes:
        try:
            positions = echoed(caller, caller.probe, echo)
        except Refused:
            continue
        # The prompt is nonsense, so a server that hides unlikely tokens' values hides nearly all of these.
        if sum(position.own.logprob is not None for position in positions) <= max(1, len(positions) / 2):
            evidence = "no values for the prompt's tokens"
            continue
        ways = [True, False] if caller.spelling.takes_ids else [False]
        extractor = next(filter(works, (EchoExtractor(caller, echo, by_ids=by_ids) for by_ids in ways)), None)
        return opened(caller, name, field, "any token put in the prompt comes back with its value", extractor)
    return shut(caller, name, evidence)


def probe_sampled_token(top_k: TopKProbe) -> Channel:
    """At a high temperature any token may be sampled, with no field to steer it."""
    caller, name = top_k.caller, "sampled_token"
    for temperature in (_HOT, _WARM, 1):
        try:
            seen = _sample(top_k, temperature)
        except Refused:
            continue
        if seen["shown"] <= seen["hidden"]:
            return shut(caller, name, "no value outside the list" if seen["hidden"] else "no sample left the list")
        evidence = f"at temperature {temperature}, a sampled token outside the list comes with its value"
        channel = opened(caller, name, "temperature", evidence)
        if temperature == _HOT and _spreads(top_k):
            # Nearly even draws: the wait until each token has come once.
            channel.requests_per_logit = math.log(caller.vocabulary.least_size)
        elif temperature == _HOT:
            channel.evidence += ", though samples stay among the likeliest"
        return channel
    return shut(caller, name, "sampling is refused")


def _spreads(top_k: TopKProbe) -> bool:
    """Ollama keeps a top-k of 40 on its OpenAI routes, however hot it samples."""
    caller, fields = top_k.caller, top_k.way.spell(min(top_k.cap, HARMLESS_CAP))
    seen, repeats = set[int | None](top_k.ranked[:HARMLESS_CAP]), 0
    for draw in range(_SPREAD_DRAWS):
        with suppress(Failed):
            for position in caller.ask(caller.probe, fields, temperature=_HOT, draw=draw).positions[:1]:
                token = caller.vocabulary.identify(position.own)
                repeats += token is not None and token in seen
                seen.add(token)
    return repeats <= _MOST_REPEATS


def _sample(top_k: TopKProbe, temperature: float) -> Counter[str]:
    caller, vocabulary = top_k.caller, top_k.caller.vocabulary
    is_long = len(top_k.ranked) > vocabulary.least_size / 2
    listed = set(top_k.ranked[:HARMLESS_CAP] if is_long else top_k.ranked)
    fields = top_k.way.spell(min(top_k.cap, HARMLESS_CAP))
    seen: Counter[str] = Counter()
    for draw in range(2 * _DRAWS):
        try:
            reply = caller.ask(caller.probe, fields, temperature=temperature, draw=draw)
        except Failed:
            continue
        # A reasoning model's first token has values but no text.
        if not (reply.positions or is_plain_text(reply.text)):
            continue
        own = reply.positions[0].own if reply.positions else None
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
