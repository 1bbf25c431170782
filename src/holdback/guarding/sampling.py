"""Closing the sampler as a channel.

While the draw stays the same, the value of a setting at which the answer changes is a logit. So no caller may hold
the draw while anything else varies. Greedy decoding has no draw, so no caller may set a number finely either.
"""

import hashlib
import json
import secrets
from collections.abc import Collection
from typing import Any

from holdback.dialects.fields import SEARCHABLE
from holdback.guarding.asgi import Json

HOT_TOP_K = 100
"""The most tokens among which a request that `cuts_while_hot` may sample."""
_SEED_BITS = 31
"""What every server takes. llama.cpp reads 32 bits, and all ones as "random"."""
_RANDOM = (None, -1)
_NOT_SHAPING = ("stream", "stream_options", "logprobs", "top_logprobs", "user", "safety_identifier", "keep_alive")
_SCALING, _ADDING = ("repetition_penalty", "repeat_penalty"), ("frequency_penalty", "presence_penalty")


def is_seeded(settings: Json) -> bool:
    return settings.get("seed") not in _RANDOM


def replacement_seed(body: Json, settings: Json, key: bytes) -> int:
    """A request without a seed gets one too: a server started with a fixed default would otherwise hold the draw."""
    if not is_seeded(settings):
        return secrets.randbits(_SEED_BITS)
    # All is hashed but the named few, so a field that the owner allows, or a later release adds, is covered.
    return keyed_seed({name: value for name, value in body.items() if name not in _NOT_SHAPING}, key)


def cuts_while_hot(settings: Json) -> bool:
    """A high temperature lifts the tail, and a cut far down it then shows an unlikely token's logit in few samples."""
    cuts = settings.get("top_k", 0) > 0 or settings.get("top_p", 1) < 1 or settings.get("min_p", 0) > 0
    return bool(cuts and settings.get("temperature", 1) > 1)


def keyed_seed(content: Any, key: bytes) -> int:
    digest = hashlib.blake2b(json.dumps(content).encode(), key=key, person=b"seed", digest_size=4).digest()
    return int.from_bytes(digest) >> (32 - _SEED_BITS)


def rounded_extras(settings: Json, allowed: Collection[str]) -> Json:
    """The same as `rounded`, for the fields that the owner allows."""
    reals = {name: settings[name] for name in allowed if type(settings.get(name)) is float}
    return {name: round(value, 2) for name, value in reals.items() if round(value, 2) != value}


def rounded(settings: Json) -> Json:
    """The settings that are finer than hundredths, rounded."""
    # One penalty scales a logit and another shifts it, so together they work as a vernier.
    scales = sum(settings.get(name, 1) != 1 for name in _SCALING)
    coarse = scales + any(settings.get(name) for name in _ADDING) > 1
    changed = {}
    for name in SEARCHABLE.intersection(settings):
        steps = 20 if coarse and name in _SCALING + _ADDING else 100
        value = round(settings[name] * steps) / steps
        if name == "top_p" and settings[name] > 0:
            value = max(value, 1 / steps)
        if value != settings[name]:
            changed[name] = value
    return changed
