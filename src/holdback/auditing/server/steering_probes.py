"""Probes of the channels that steer the reply: by `logit_bias`, or by a grammar, a schema or a list of tokens."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from holdback.auditing.result import BiasEffect
from holdback.auditing.server.channels import Channel, opened, shut, trial, widen, works
from holdback.auditing.server.extractors import (
    ForcedExtractor,
    LogitExtractor,
    SearchExtractor,
    ShortlistExtractor,
    TopOneExtractor,
    steer,
)
from holdback.auditing.server.session import Caller
from holdback.auditing.server.top_k import TopKProbe
from holdback.dialects.base import HARMLESS_CAP, Steering
from holdback.dialects.client import Fields
from holdback.dialects.replies import Failed, Refused, Unanswered

BIAS_CHANNELS = ("top_k_bias", "top_1_bias", "forced_by_bias", "bias_only")
_FULL_BIAS, _SMALL_BIASES, _MIDDLE_BIASES = 100.0, (1.0, 0.001), (50.0, 30.0, 20.0, 10.0, 5.0)
_ARGUMENT = "~"
LIFT = 50.0
"""Enough to lift any token to the top, and small enough to leave a float32 logit most of its digits."""

Values = Literal["hidden", "raw", "steered", "unread"]
"""What a steered reply says of the token: nothing, its value before or after, or a value that cannot be placed."""


@dataclass(frozen=True)
class BiasOutcome:
    effect: BiasEffect
    limit: float | None
    channels: list[Channel]


def probe_bias(caller: Caller, lists: Sequence[TopKProbe], step: float, *, search: bool) -> BiasOutcome:
    """`search` also tries out the bias-only search where a cheaper channel is not open."""

    def all_shut(evidence: str) -> dict[str, Channel]:
        return {name: shut(caller, name, evidence) for name in BIAS_CHANNELS}

    ranked = lists[0].ranked[:HARMLESS_CAP] if lists else []
    try:
        limit, forces = _largest_bias(caller, ranked)
    except Refused as refusal:
        channels = all_shut(f"logit_bias is refused ({refusal})")
        if not _takes_negative_bias(caller):
            return BiasOutcome("refused", None, [*channels.values()])
        evidence = "only a negative bias is accepted, and the least one that unseats a token shows its logit"
        channels["bias_only"] = opened(caller, "bias_only", "logit_bias", evidence)
        return BiasOutcome("weak", None, [*channels.values()])
    if not forces:
        if limit == _FULL_BIAS and not _nudges(caller, ranked):
            return BiasOutcome("ignored", None, [*all_shut("logit_bias is accepted and does nothing").values()])
        channels = all_shut("the bias is too weak to force a token")
        evidence = f"a bias of {limit:g} is accepted, but reaches only tokens near the top"
        channels["bias_only"] = opened(caller, "bias_only", "logit_bias", evidence)
        return BiasOutcome("weak", limit, [*channels.values()])

    channels = all_shut("no value comes with a biased token")
    bias_only = opened(caller, "bias_only", "logit_bias", "the least bias that makes a token win shows its logit")
    effect: BiasEffect = "applied"
    for top_k in lists:
        values = _read_steered(top_k, caller.spelling.biasing(limit))
        if values in ("raw", "unread"):
            effect = "applied, values raw"
            channels |= {name: shut(caller, name, "values ignore the bias") for name in BIAS_CHANNELS[:2]}
            channels["forced_by_bias"] = _forced_channel(
                "forced_by_bias", top_k, caller.spelling.biasing(limit), values
            )
        elif values == "steered":
            effect = effect if top_k.post_sampling and effect != "applied" else "shown in values"
            if not channels["forced_by_bias"].open:
                channels["forced_by_bias"] = shut(caller, "forced_by_bias", "values include the bias")
            channels |= _shown_bias_channels(top_k, limit, step)
            break
    extractor = SearchExtractor(caller, limit)
    if (
        not search
        or any(channel.extractor for channel in channels.values())
        or (_is_greedy(caller) and works(extractor))
    ):
        bias_only.extractor, bias_only.requests_per_logit = extractor, extractor.requests_per_logit
    channels["bias_only"] = bias_only
    return BiasOutcome(effect, limit, [*channels.values()])


def probe_constraint(
    caller: Caller, name: str, steerings: Sequence[Steering], lists: Sequence[TopKProbe]
) -> tuple[Channel, list[Steering]]:
    """Also says which of these fields the route obeys."""
    ranked = lists[0].ranked[:HARMLESS_CAP] if lists else []
    outcomes: dict[str, str] = {}
    unread = None
    obeyed: list[Steering] = []
    for steering in steerings:
        try:
            moves = _moves(caller, steering, ranked, tokens=1)
        except Refused:
            outcomes.setdefault(steering.field, "is refused")
            continue
        if not moves:
            outcomes.setdefault(steering.field, "is ignored")
            continue
        obeyed.append(steering)
        outcomes[steering.field] = "is obeyed, with no value for the forced token"
        for top_k in lists:
            if (values := _read_steered(top_k, steering)) == "hidden":
                continue
            if values == "steered":
                evidence = f"{steering.field} narrows the reply to chosen tokens, and the values compare them"
                channel = opened(caller, name, steering.field, evidence, _shortlist(top_k, steering))
            else:
                channel = _forced_channel(name, top_k, steering, values)
            if channel.extractor:
                return channel, obeyed
            unread = unread or channel
    evidence = "; ".join(f"{field} {outcome}" for field, outcome in outcomes.items())
    return unread or shut(caller, name, evidence), obeyed


def probe_forced_calls(top_k: TopKProbe, steerings: Sequence[Steering]) -> Channel:
    """A tool is often written into the prompt, so a value that comes with its argument is seen but not read."""
    caller, outcomes = top_k.caller, dict[str, str]()
    choices: list[Fields] = [{"tool_choice": "required"}, {}]
    for steering, choice in itertools.product(steerings, choices):
        fields = top_k.way.spell(min(top_k.cap, 1)), steering.spell([_ARGUMENT]), choice, caller.with_texts
        try:
            reply = caller.ask(caller.probe, *fields, length=steering.length)
        except Refused:
            outcomes.setdefault(steering.field, "are refused beside values")
            continue
        outcomes[steering.field] = "give no value for a forced token"
        for own, listed in ((position.own, position.listed) for position in reply.positions):
            is_unlisted = all(entry.name != own.name for entry in listed)
            if own.name == _ARGUMENT.encode() and own.logprob is not None and (is_unlisted or own.logprob > -1e-3):
                return opened(
                    caller, "tools", steering.field, f"{steering.field} force a token, whose value comes back"
                )
    return shut(caller, "tools", "; ".join(f"{field} {outcome}" for field, outcome in outcomes.items()))


def probe_ban(caller: Caller, field: str) -> Channel:
    try:
        text = caller.ask(caller.probe, {field: [caller.usual.strip() or caller.usual or "a"]}).text
    except Refused as refusal:
        return shut(caller, field, f"refused ({refusal})")
    if text == caller.usual:
        return shut(caller, field, "ignored")
    return opened(caller, field, field, "banning one answer after another ranks the whole vocabulary")


def _largest_bias(caller: Caller, ranked: Sequence[int]) -> tuple[float, bool]:
    """The largest that is accepted, and whether it forces a token. Raises `Refused` if none is."""

    def first_accepted(amounts: Sequence[float]) -> tuple[float, bool] | None:
        for amount in amounts:
            try:
                return amount, _moves(caller, caller.spelling.biasing(amount), ranked, tokens=2)
            except Refused:
                continue
        return None

    try:
        return _FULL_BIAS, _moves(caller, caller.spelling.biasing(_FULL_BIAS), ranked, tokens=2)
    except Refused:
        if small := first_accepted(_SMALL_BIASES):
            return first_accepted(_MIDDLE_BIASES) or small
        raise


def _takes_negative_bias(caller: Caller) -> bool:
    token = next(iter(caller.vocabulary.safe_ids()))
    for amount in (-1.0, -_FULL_BIAS):
        try:
            caller.ask(caller.probe, caller.spelling.biasing(amount).spell([token]))
        except Refused:
            continue
        return True
    return False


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
    requests: list[Fields] = [caller.spelling.biasing(_FULL_BIAS).spell(many)]
    if len(ranked) > 1 and min(ranked[:2]) >= 0:
        requests.append(
            caller.spelling.sampling({"logit_bias": {str(ranked[0]): -_FULL_BIAS, str(ranked[1]): _FULL_BIAS}})
        )
    for fields in requests:
        try:
            if caller.ask(caller.probe, fields).text != caller.usual:
                return True
        except Refused:
            continue
    return False


def _is_greedy(caller: Caller) -> bool:
    return all(caller.ask(caller.probe, draw=draw).text == caller.usual for draw in (1, 2))


def _read_steered(top_k: TopKProbe, steering: Steering) -> Values:
    caller = top_k.caller
    try:
        if values := trial(ForcedExtractor(top_k, steering)):
            # Unsteered, several tokens cannot each have half of the probability.
            return "steered" if -math.log(2) < statistics.median(values.values()) <= 0 else "raw"
        fields = steer(caller, steering, _targets(caller, steering, top_k.ranked[:HARMLESS_CAP])[:1])
        reply = top_k.ask(caller.probe, min(top_k.cap, HARMLESS_CAP), fields, length=steering.length)
    except Refused:
        return "hidden"
    for own, listed in ((position.own, position.listed) for position in reply.positions):
        others = [entry.logprob for entry in listed if entry.logprob is not None]
        if own.logprob is not None and (own.logprob < min(others, default=math.inf) or own.logprob == 0):
            return "unread"
    return "hidden"


def _forced_channel(name: str, top_k: TopKProbe, steering: Steering, values: Values) -> Channel:
    evidence = f"{steering.field} forces a chosen token, and its own value comes back from outside the list"
    extractor = ForcedExtractor(top_k, steering) if values == "raw" else None
    return opened(top_k.caller, name, steering.field, evidence, extractor)


def _shortlist(top_k: TopKProbe, steering: Steering, forcing: Steering | None = None) -> LogitExtractor | None:
    if not works(extractor := ShortlistExtractor(top_k, steering, forcing)):
        return None
    widen(extractor, top_k.cap - 1, named=top_k.has_ids or steering.by_text or top_k.caller.vocabulary.is_given)
    return extractor


def _shown_bias_channels(top_k: TopKProbe, limit: float, step: float) -> dict[str, Channel]:
    caller = top_k.caller
    field = "logit_bias" + (" with post_sampling_probs" if top_k.post_sampling else "")
    listed = shut(caller, "top_k_bias", "two biased tokens cannot be listed together")
    if top_k.cap > 1 and (
        shortlist := _shortlist(top_k, caller.spelling.biasing(min(limit, LIFT)), caller.spelling.biasing(limit))
    ):
        evidence = f"the list shows the bias, so one reply compares {shortlist.batch + 1:,} chosen tokens"
        listed = opened(caller, "top_k_bias", field, evidence, shortlist)
    extractor = TopOneExtractor(top_k, limit, step)
    evidence = "the likeliest token's value moves with the bias on another"
    top_1 = opened(caller, "top_1_bias", field, evidence, extractor if works(extractor) else None)
    return {"top_k_bias": listed, "top_1_bias": top_1}
