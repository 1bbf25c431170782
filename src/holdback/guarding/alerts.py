"""Noticing a key that has had enough tokens for a copy, or whose traffic looks like the harvesting of answers.

No prompt is kept. Repeats are found by a digest whose key is in memory only.
"""

import collections
import hashlib
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from holdback.guarding import asgi
from holdback.guarding.asgi import Scope
from holdback.guarding.replies import GuardedReply
from holdback.guarding.requests import Admitted
from holdback.guarding.usage import Usage, today

PRICE_PASSED = "price_passed"
BULK_ANSWERS = "bulk_answers"
LOG_PROBABILITIES = "log_probabilities"
RESAMPLING = "resampling"
CODES = (PRICE_PASSED, BULK_ANSWERS, LOG_PROBABILITIES, RESAMPLING)

WINDOW = 128
"""How many of a key's latest answers are judged together."""
_LEAST_TOKENS = 4000
"""Written. Fewer are of little use to a student."""
_BULK_SECONDS = 600
_BULK_SHARE = 0.9
_ANSWERS = "holdback.answers"
"""Where in a request's scope its answers are put."""
_DIGEST_KEY = secrets.token_bytes(32)
_PROMPT_FIELDS = ("messages", "input", "prompt", "system", "instructions")


@dataclass(frozen=True)
class AnswerShape:
    """What is kept of one choice of a reply."""

    seconds: float
    """When it ended, by a monotonic clock."""
    prompt_digest: bytes
    read: int
    written: int
    follows_up: bool
    """Whether its prompt holds an earlier answer."""
    sampled: bool
    has_log_probabilities: bool


def harvesting_signs(answers: Sequence[AnswerShape]) -> list[str]:
    """The codes of the alerts that a key's latest answers, at most `WINDOW`, call for."""
    signs = []
    if _is_bulk(answers):
        signs.append(BULK_ANSWERS)
    if sum(answer.written for answer in answers if answer.has_log_probabilities) >= _LEAST_TOKENS:
        signs.append(LOG_PROBABILITIES)
    draws = collections.Counter(answer.prompt_digest for answer in answers if answer.sampled)
    if max(draws.values(), default=0) >= WINDOW * _BULK_SHARE and _is_fast(answers):
        signs.append(RESAMPLING)
    return signs


def _is_bulk(answers: Sequence[AnswerShape]) -> bool:
    """Many answers, fast, to prompts that nobody follows up, and that cost less than the answers."""
    if len(answers) < WINDOW or not _is_fast(answers):
        return False
    written = sum(answer.written for answer in answers)
    one_off = sum(not answer.follows_up for answer in answers)
    return one_off >= WINDOW * _BULK_SHARE and written >= max(_LEAST_TOKENS, sum(answer.read for answer in answers))


def _is_fast(answers: Sequence[AnswerShape]) -> bool:
    return answers[-1].seconds - answers[0].seconds <= _BULK_SECONDS


def note_answers(scope: Scope, request: Admitted, reply: GuardedReply) -> None:
    """Leaves the shape of a reply in its scope, for `Watch.after`."""
    if not request.route.length_fields:
        return
    answers = scope[_ANSWERS] = []
    digest = b""
    for reader in reply.parts:
        body = reader.part.body
        if not (written := reader.tally.written()):
            continue
        if not (digest and reader.part.repeats_prompt):
            prompt = asgi.encode([body.get(name) for name in _PROMPT_FIELDS])
            digest = hashlib.blake2b(prompt, key=_DIGEST_KEY, digest_size=8).digest()
        # A server that counts for itself gets all choices in one part.
        choices = request.choices // len(reply.parts)
        answer = AnswerShape(
            seconds=time.monotonic(),
            prompt_digest=digest,
            read=0 if reader.part.repeats_prompt else (reader.tally.read or 0) // choices,
            written=written // choices,
            follows_up=_follows_up(body),
            sampled=request.settings.get("temperature") != 0,
            has_log_probabilities=request.grant.ranks > 0,
        )
        answers += [answer] * choices


def _follows_up(body: asgi.Json) -> bool:
    turns: Any = body.get("messages") or body.get("input")
    # A last message of the assistant's is the start of the answer.
    earlier = turns[:-1] if isinstance(turns, list) else []
    has_answer = any(isinstance(turn, dict) and turn.get("role") == "assistant" for turn in earlier)
    return has_answer or bool(body.get("previous_response_id") or body.get("context"))


class Watch:
    """Follows each key's requests. `price` is the tokens that a copy of the model was measured to cost."""

    def __init__(self, usage: Usage, price: int | None) -> None:
        self._usage, self._price = usage, price
        self._answers: dict[str, collections.deque[AnswerShape]] = {}
        self._spent: dict[str, int] = {}
        """By requests that have ended. The usage file also holds what others were charged in advance."""

    def before(self, name: str, *, alone: bool) -> None:
        """`alone` is whether the key has no other request in flight."""
        if self._price and alone:
            self._spent[name] = self._usage.spent(name)

    def after(self, name: str, scope: Scope) -> list[asgi.Json]:
        """The alerts that this request raises. That of the price comes once, and the others once a day."""
        alerts = []
        if self._price:
            spent = self._spent[name] = self._spent[name] + asgi.visit_of(scope).tokens
            if spent >= self._price and self._usage.note_alert(name, PRICE_PASSED, str(self._price)):
                alerts.append({"code": PRICE_PASSED, "spent": spent, "price": self._price})
        if new := scope.get(_ANSWERS):
            answers = self._answers.setdefault(name, collections.deque(maxlen=WINDOW))
            answers.extend(new)
            for code in harvesting_signs(answers):
                if self._usage.note_alert(name, code, today().isoformat()):
                    alerts.append({"code": code, "answers": len(answers)})
        return alerts
