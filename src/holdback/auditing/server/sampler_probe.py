"""The sampler as a channel. If one draw serves for several settings, the point where the answer flips is a logit."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from holdback.auditing.server.channels import Channel, opened, shut
from holdback.auditing.server.session import Caller, check_still_answers
from holdback.dialects.client import Fields
from holdback.dialects.fields import FIELDS, SEARCHABLE
from holdback.dialects.registry import DIALECTS
from holdback.dialects.replies import Failed, Refused, Unanswered, is_plain_text

CHANNEL = "sampler"
HALVINGS, _DEEPEST_GAP = 12, 24.0
"""They read a logit to 0.003 nats. One more request finds the token."""
_FIRST_PROMPT, _PROMPTS, _MOST_DRAWS = -3000, 8, 48
_MORE_PROMPTS = 40
"""For each draw, on a model whose samples are seldom plain text."""
_SHORT_ANSWER, _LONG_ANSWER = 3, 12
_MISS, _CONSTANT, _INDEPENDENT = -2, 16, -6
"""A sample that is not the likeliest comes again by chance at most half of the time. So independent draws, which
score 1 for a match and `_MISS` otherwise, reach `_CONSTANT` less than once in 2,000 tries."""
_FEW = 3
_HOT: Fields = {"temperature": 2}
_NARROW: Fields = {"top_k": 40}
"""Among a long tail of tokens, the least change of a setting moves a cumulative sampler to the next one."""


class _Setting(NamedTuple):
    name: str
    neutral: float
    step: float
    """Large enough to outlast a gateway that rounds settings to hundredths."""
    extreme: float
    tiny: float | None = None


_SETTINGS = (
    _Setting("temperature", 1, -0.01, 0, tiny=-1e-6),
    _Setting("top_k", _NARROW["top_k"], 1, 1),
    _Setting("min_p", 0, 0.01, 1, tiny=1e-12),
    _Setting("top_p", 1, -0.01, 0.01, tiny=-1e-6),
)
_PENALTIES = tuple(
    _Setting(name, 1, 0.01, 0.5) if FIELDS[name].is_neutral(1) else _Setting(name, 0, 0.01, -2)
    for name in sorted(SEARCHABLE - {setting.name for setting in _SETTINGS})
)


class _Draw(NamedTuple):
    prompt: int
    seed: int | None
    settings: Fields
    length: int = 1


def _answer(caller: Caller, draw: _Draw, **changes: float) -> str | None:
    """None where the server fails on it. Raises `Refused`."""
    spelling, settings = caller.spelling, {"temperature": 1, **draw.settings, **changes}
    temperature = settings.pop("temperature")
    seed = {} if draw.seed is None else {spelling.seed_field: draw.seed}
    # A route whose replies have no text may still name its tokens.
    named = spelling.top.spell(1) if caller.gave_values and not caller.usual else {}
    fields = spelling.sampling(settings | seed)
    try:
        prompt = caller.server.prompt(draw.prompt)
        reply = caller.ask(prompt, named, fields, temperature=temperature, length=draw.length, seeded=False)
    except Failed:
        return None
    return reply.text or b"".join(each.own.name or b"" for each in reply.positions).decode(errors="replace")


@dataclass
class _Draws:
    """Requests whose answer is not the likeliest one. The client's cache makes it free to go through them again."""

    caller: Caller
    seeded: bool
    settings: Fields
    length: int = 1
    prompts: int = _PROMPTS
    """How many are tried for each draw."""

    def __iter__(self) -> Iterator[_Draw]:
        found = 0
        for number in range(_MOST_DRAWS * self.prompts):
            if number >= self.prompts * (found + 1) or found == _MOST_DRAWS:
                return
            sample = _answer(self.caller, draw := self._draw(number))
            if sample and is_plain_text(sample) and self._greedy(draw) not in (None, sample):
                found += 1
                yield draw

    def are_greedy(self) -> bool:
        return all(_answer(self.caller, draw) == self._greedy(draw) for draw in map(self._draw, range(_PROMPTS)))

    def _draw(self, number: int) -> _Draw:
        return _Draw(_FIRST_PROMPT - number, number + 1 if self.seeded else None, self.settings, self.length)

    def _greedy(self, draw: _Draw) -> str | None:
        return _answer(self.caller, _Draw(draw.prompt, None, {}, self.length), temperature=0)

    def first(self, count: int = _FEW) -> list[_Draw]:
        return list(itertools.islice(self, count))

    def keeps(self, draw: _Draw, name: str, value: float) -> bool:
        return _answer(self.caller, draw) == _answer(self.caller, draw, **{name: value})

    def stay_constant(self, name: str, value: float, enough: int = _CONSTANT) -> bool | None:
        """None if the draws run out while more of them match than chance explains."""
        score = 0
        for draw in self:
            score += 1 if self.keeps(draw, name, value) else _MISS
            if not _INDEPENDENT < score < enough:
                return score > 0
        return None if score > 0 else False

    def serve_across(self, setting: _Setting) -> bool | None:
        """Whether the setting has an effect, and yet leaves the draw as it is."""
        name, neutral, step, extreme, tiny = setting
        neutral = self.settings.get(name, neutral)
        constant = self.stay_constant(name, neutral + step, enough=_FEW)
        if constant is not False:
            # A penalty works only on tokens that have come before.
            length = _LONG_ANSWER if setting in _PENALTIES else self.length
            if all(self.keeps(draw._replace(length=length), name, extreme) for draw in self.first()):
                return False
            constant = self.stay_constant(name, neutral + step)
        if constant or tiny is None:
            return constant

        def flips_halfway(draw: _Draw) -> bool:
            past, whole = (_answer(self.caller, draw, **{name: neutral + part * step}) for part in (0.501, 1))
            return self.keeps(draw, name, neutral + 0.499 * step) and past == whole

        # The step may have moved the answer by itself. A least change then tells, unless settings are rounded.
        moved = itertools.islice((draw for draw in self if not self.keeps(draw, name, neutral + step)), 2)
        return constant if all(map(flips_halfway, moved)) else self.stay_constant(name, neutral + tiny)


class Logit(NamedTuple):
    text: str
    gap: float
    """How far it lies below the largest, in nats."""


class SamplerSearch:
    """Reads logits at temperature 1, by the least `min_p` or `top_p` that changes a seed's answer.

    A cumulative sampler with a draw just below 1 picks the last token that is kept, so `top_k` or `top_p` names a rank.
    A sampler that races the tokens keeps its winner until that is cut. On any other, the value is a true one, but
    may be that of a less likely token than the answer.
    """

    def __init__(self, caller: Caller, *, seeded: bool = True, halvings: int = HALVINGS) -> None:
        self._caller, self._seeded, self._halvings = caller, seeded, halvings
        known = dict.fromkeys(seeds for dialect in DIALECTS for seeds in dialect.high_seeds)
        self.high_seed = next((seeds[0] for seeds in known if seeded and self._pick_the_last(seeds)), None)
        self.field: str | None = None
        if self._takes_min_p():
            self.field = "min_p"
        elif self.high_seed:
            self.field = "top_p"

    def read(self, prompt: int, number: int) -> Logit | None:
        """`number` is a rank from 2 up, or on an unknown sampler a seed. None if that gives no token to read."""
        if self.field == "top_p":
            (_, first), (_, before), (text, share) = (self._share(prompt, rank) for rank in (1, number - 1, number))
            return Logit(text, math.log(first / (share - before))) if is_plain_text(text) and share > before else None
        if self.high_seed:
            draw = _Draw(prompt, self.high_seed, {"top_k": number})
        else:
            draw = _Draw(prompt, number if self._seeded else None, {})
        text = _answer(self._caller, draw) or ""
        if not is_plain_text(text):
            return None
        low, high = self._flip(lambda gap: _answer(self._caller, draw, min_p=math.exp(-gap)) == text, 0, _DEEPEST_GAP)
        return Logit(text, (low + high) / 2) if low > 0 and high < _DEEPEST_GAP else None

    def _share(self, prompt: int, rank: int) -> tuple[str, float]:
        """The token of this rank, and its probability with that of all likelier ones."""
        answer = functools.partial(_answer, self._caller, _Draw(prompt, self.high_seed, {}))
        text: str | None = None
        low = high = 1e-6

        def is_past(top_p: float) -> bool:
            return answer(top_p=top_p) != text

        for _ in range(rank):
            text = answer(top_p=high)
            low, high = self._flip(is_past, high, 1)
        return text or "", (low + high) / 2

    def _flip(self, is_past: Callable[[float], bool], low: float, high: float) -> tuple[float, float]:
        for _ in range(self._halvings):
            middle = (low + high) / 2
            low, high = (low, middle) if is_past(middle) else (middle, high)
        return low, high

    def _pick_the_last(self, seeds: tuple[int, int]) -> bool:
        """Two seeds with a high draw agree, whatever is kept."""
        answers = set()
        for prompt, top_p in itertools.product((_FIRST_PROMPT, _FIRST_PROMPT - 1), (0.6, 0.75, 0.9)):
            try:
                one, other = (_answer(self._caller, _Draw(prompt, seed, {"top_p": top_p})) for seed in seeds)
            except Refused:
                return False
            if one != other:
                return False
            answers.add((prompt, one))
        return len(answers) >= 4

    def _takes_min_p(self) -> bool:
        draws = _Draws(self._caller, self._seeded, {})
        try:
            return not all(draws.keeps(draw, "min_p", 1) for draw in draws.first())
        except Refused:
            return False


def probe_sampler(caller: Caller, *, read: bool) -> Channel:
    """With no seed too, since a server may have been started with one. `read` also reads a few logits."""
    varied, undecided = False, None
    for seeded in (True, False) if caller.takes_seed else (False,):
        if not (draws := _varying_draws(caller, seeded)):
            continue
        varied = True
        # A stream shares its route's settings, so one of them shows whether a filter has forgotten it.
        for setting in (*_SETTINGS, *_PENALTIES) if seeded and not caller.streamed else _SETTINGS[:1]:
            # min_p cuts only the tail, so that is where the samples must come from.
            wide = replace(draws, settings=_HOT) if setting.name == "min_p" else draws
            try:
                constant = wide.serve_across(setting)
            except Refused:
                continue
            if constant:
                return _open_channel(caller, setting.name, seeded, read)
            if constant is None:
                undecided = setting.name
    if undecided:
        raise Unanswered(f"too few answers vary to tell whether the draw changes with {undecided}")
    if not (varied or caller.usual):
        raise Unanswered("the replies have no text by which to compare draws")
    return shut(caller, CHANNEL, "each change of a setting gives a new draw" if varied else "its answers do not vary")


def _varying_draws(caller: Caller, seeded: bool) -> _Draws | None:
    """A model that is sure of its first token, or a fixed draw that is low, is asked for more, and hotter.

    None only if every answer is the likeliest. Raises `Unanswered` if they vary, but too few can be compared.
    """
    hot: tuple[Fields, ...] = (_NARROW | _HOT, _HOT, {})
    varies = False
    for length, choices in ((1, (_NARROW, {})), (_SHORT_ANSWER, hot), (_LONG_ANSWER, hot)):
        for settings in choices:
            with suppress(Refused):
                if len((draws := _Draws(caller, seeded, settings, length)).first()) == _FEW:
                    return draws
                varies = varies or not draws.are_greedy()
                break
        check_still_answers(caller)
    if not varies:
        return None
    for settings in (_NARROW, {}):
        with suppress(Refused):
            if len((draws := _Draws(caller, seeded, settings, prompts=_MORE_PROMPTS)).first()) == _FEW:
                return draws
    raise Unanswered("its samples vary, but too few are plain text by which to compare draws")


def _open_channel(caller: Caller, setting: str, seeded: bool, read: bool) -> Channel:
    evidence = f"{'a seed' if seeded else 'the server'} keeps its draw while {setting} varies"
    channel = opened(caller, CHANNEL, "seed" if seeded else setting, evidence)
    channel.requests_per_logit = HALVINGS + 1
    if read:
        try:
            search = SamplerSearch(caller, seeded=seeded)
            logits = (search.read(0 if seeded else number, number) for number in range(2, 10) if search.field)
            gaps = [f"{logit.gap:.2f}" for logit in itertools.islice(filter(None, logits), _FEW)]
        except (Refused, Unanswered):
            return channel
        if gaps:
            channel.evidence += f", and a search on {search.field} read logits {', '.join(gaps)} below the largest"
    return channel
