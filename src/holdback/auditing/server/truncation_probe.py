"""Truncation that cuts the likeliest tokens. It changes a greedy answer, so a search on it needs no seed.

`top_k`, `top_p` and `min_p` cut only the tail. With a fresh draw each time, they show a token's logit only to a caller
who samples that token many times.
"""

from holdback.auditing.server.channels import Channel, opened, shut
from holdback.auditing.server.sampler_probe import HALVINGS
from holdback.auditing.server.session import Caller
from holdback.dialects.client import Fields
from holdback.dialects.replies import Failed, Refused, Unanswered

CHANNEL = "truncation"
_FIRST_PROMPT, _MOST_PROMPTS = -5000, 12
_COMPARED, _ENOUGH, _REPEATS = 4, 2, 3
_XTC = "xtc_threshold"
_CUTS: dict[str, Fields] = {
    _XTC: {"xtc_probability": 1, _XTC: 1e-9, "top_k": 2},
    "typical_p": {"typical_p": 0.01},
}


def probe_truncation(caller: Caller) -> Channel:
    outcomes = []
    for field, settings in _CUTS.items():
        try:
            cuts = _cuts_the_head(caller, settings)
        except Refused:
            outcomes.append(f"{field} is refused")
            continue
        if cuts:
            evidence = f"{field} cuts the likeliest tokens, so a greedy answer flips at a token's probability"
            channel = opened(caller, CHANNEL, field, evidence)
            # typical_p reaches only the tokens that are likelier than the entropy, and its flips are sums.
            channel.requests_per_logit = HALVINGS + 1 if field == _XTC else None
            return channel
        outcomes.append(f"{field} changes no greedy answer")
    return shut(caller, CHANNEL, "; ".join(outcomes))


def _cuts_the_head(caller: Caller, settings: Fields) -> bool:
    fields = caller.spelling.sampling(settings)
    compared = changed = 0
    for index in range(_MOST_PROMPTS):
        prompt = caller.server.prompt(_FIRST_PROMPT - index)
        try:
            usual = caller.ask(prompt).text
            cut = caller.ask(prompt, fields).text
            # A server that is never greedy also gives other answers, but not the same one each time.
            if cut != usual and _repeats(caller, prompt, {}, usual) and _repeats(caller, prompt, fields, cut):
                changed += 1
        except Failed:
            continue
        compared += 1
        if changed == _ENOUGH:
            return True
        if compared >= _COMPARED and not changed:
            return False
    if not compared:
        raise Unanswered("the server fails on each greedy answer under truncation")
    return False


def _repeats(caller: Caller, prompt: str, fields: Fields, text: str) -> bool:
    return all(caller.ask(prompt, fields, draw=draw).text == text for draw in range(1, _REPEATS))
