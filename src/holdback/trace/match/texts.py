"""What a server's text alone tells: whether its likeliest tokens are the owner's, and samples to test for a mark."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch

from holdback.auditing.served import tokens_of
from holdback.auditing.server.session import Caller, Server, open_route
from holdback.auditing.server.top_k import TopKProbe
from holdback.core.option_groups import ServerOptions
from holdback.core.progress import Progress
from holdback.dialects.base import HARMLESS_CAP
from holdback.dialects.registry import known_routes
from holdback.dialects.replies import Refused, Reply, Stopped, Unanswered
from holdback.model.batches import Row
from holdback.model.devices import fast_matmul
from holdback.model.head import read_head
from holdback.model.opening import Model
from holdback.model.states import capture_states
from holdback.model.weights import Weights
from holdback.trace.marks.evidence import SampledText
from holdback.trace.match.result import TextTest


@dataclass(frozen=True)
class Generator:
    caller: Caller
    top_k: int
    """The longest list that it gives, up to 20. 0 if it gives none."""

    @property
    def route(self) -> str:
        return self.caller.route

    @property
    def chat(self) -> bool:
        """Whether the prompt goes in as a user's message, and not as text to continue."""
        return self.caller.spelling.is_chat

    @property
    def model(self) -> str | None:
        return self.caller.server.metadata.model

    def generate(self, prompt: str, *, tokens: int, temperature: float = 0, top: int = 0, draw: int = 0) -> Reply:
        """Another `draw` is another sample. Raises `Refused` and `Unanswered` for this request, and `Stopped`."""
        caller, count = self.caller, min(top, self.top_k)
        listed = caller.spelling.top.spell(count) if count else {}
        return caller.ask(prompt, listed, temperature=temperature, length=tokens, draw=draw)


def open_generator(server: Server, options: ServerOptions, *, chat: bool = False) -> Generator:
    """The first route that answers, of the kind that `chat` names if there is one."""
    server.identify(options.served_model)
    known = known_routes(server.client.address, server.metadata.dialect)
    routes = [route for route in known if not route.streamed and (not options.route or route.path in options.route)]
    problem = ""
    for route in sorted(routes, key=lambda route: (route.spellings[0].is_chat != chat, route.spare)):
        try:
            caller = open_route(server, route)
        except Unanswered as error:
            caller, problem = None, problem or f" ({route.name}: {error})"
        if caller:
            top_k = TopKProbe(caller, caller.spelling.top)
            with suppress(Refused, Unanswered):
                if top_k.begin():
                    top_k.lengthen((HARMLESS_CAP,))
            return Generator(caller, min(top_k.cap, HARMLESS_CAP))
    raise Stopped(f"No route answered an ordinary request{problem}", "Check the address, --served-model and the key.")


_ODDS = 1000
_MOST_PROMPTS = 400
_MOST_REPEATS = 16
"""Of one expected token. A single habit of the model must not count as many observations."""
_CHUNK_TOKENS, _PROMPT_TOKENS, _REPLY_TOKENS = 1024, 96, 96
_UNSURE = 0.3
_FAILURES_IN_A_ROW = 12
_EMPTY_IN_A_ROW = 50


@dataclass(frozen=True)
class Rates:
    """How often a server gives a model's token if it is not that model, and if it is."""

    other: float
    same: float


YOURS = Rates(0.8, 0.92)
"""A copy in 4 bits was measured at about 0.9, and a model tuned on the same rows at about 0.7."""
BASE = Rates(0.65, 0.85)


@dataclass(frozen=True)
class _Context:
    """Tokens as the model sees them, and the prompt that ends at each position that can be asked about."""

    ids: Row
    prompts: dict[int, str]


@dataclass(frozen=True)
class _Choices:
    """One model's likeliest token at each position, its chance, and its lead over the second in nats."""

    tokens: torch.Tensor
    chances: torch.Tensor
    leads: torch.Tensor


class TextProbe:
    def __init__(self, owner: Model, generator: Generator, rows: Sequence[Row]) -> None:
        self._owner, self._generator, self._rows = owner, generator, rows
        self._tokenizer = owner.tokenizer
        if generator.chat and not self._tokenizer.chat_template:
            raise Stopped(
                "The server only chats, and your model has no chat template", "Give an address that completes."
            )
        self._texts = [(token or b"").decode(errors="replace").strip() for token in tokens_of(self._tokenizer)]
        self._choices: dict[tuple[Weights, int], _Choices] = {}
        self._chunks = list(_chunked(self._contexts()))
        self._failures = 0
        self._draws = 0

    def test(self, name: str, model: Weights, rivals: Sequence[Weights], rates: Rates) -> Iterator[TextTest]:
        """Wald's sequential test of `model`, on prompts where it clearly differs from its rivals, as it goes.

        A server of a third model fails it, since it must agree with `model`, and not just more than with the rivals.
        """
        asked = agreed = 0
        for prompt, expected in itertools.islice(self._questions(model, rivals), _MOST_PROMPTS):
            if (answer := self._ask(prompt, tokens=1)) is None:
                continue
            asked += 1
            if answer.strip() == expected:
                agreed += 1
            odds = agreed * math.log(rates.same / rates.other)
            odds += (asked - agreed) * math.log((1 - rates.same) / (1 - rates.other))
            passed = None if abs(odds) < math.log(_ODDS) else odds > 0
            yield TextTest(model=name, route=self._generator.route, prompts=asked, agreed=agreed, passed=passed)
            if passed is not None:
                return

    def sample(self, tokens: int, progress: Progress) -> tuple[list[Row], SampledText, str | None]:
        """About so many tokens of the server's text at temperature 1, and why there are fewer, if there are."""
        rows: list[Row] = []
        starts: list[int] = []
        limit = self._owner.row_limit(10**6)
        prompts = self._openings((24,)) or ["The"]
        empty = 0
        try:
            with progress.bar(f"Sampling {tokens:,} tokens from the server", tokens) as advance:
                while tokens > 0:
                    # A later call goes on with other prompts and seeds.
                    prompt = prompts[self._draws % len(prompts)]
                    self._draws += 1
                    text = self._ask(prompt, tokens=_REPLY_TOKENS, draw=self._draws) or ""
                    start = len(self._encode(prompt))
                    row = self._encode(prompt, text)[:limit]
                    empty = 0 if len(row) > start else empty + 1
                    if empty >= _EMPTY_IN_A_ROW:
                        raise Stopped("The server's answers are empty", "Give --data like its users' prompts.")
                    if not empty:
                        rows.append(row)
                        starts.append(start)
                        tokens -= len(row) - start
                        advance(len(row) - start)
        except Stopped as stop:
            return rows, SampledText(starts), str(stop)
        return rows, SampledText(starts), None

    def _ask(self, prompt: str, *, tokens: int, draw: int = 0) -> str | None:
        try:
            text = self._generator.generate(prompt, tokens=tokens, temperature=min(draw, 1), draw=draw).text
        except (Refused, Unanswered) as error:
            self._failures += 1
            if self._failures >= _FAILURES_IN_A_ROW:
                raise Stopped(f"The server gives no text ({error})", "Check it.") from error
            return None
        self._failures = 0
        return text

    def _questions(self, model: Weights, rivals: Sequence[Weights]) -> Iterator[tuple[str, str]]:
        repeats: Counter[str] = Counter()
        seen: set[str] = set()
        for number, chunk in enumerate(self._chunks):
            own = self._choose(model, number)
            # With no rival, any model of the language is one, and would agree where the next token is plain.
            open_ = own.chances < _UNSURE if not rivals else torch.ones_like(own.tokens, dtype=torch.bool)
            expected = [self._text(token) for token in own.tokens.tolist()]
            for rival in rivals:
                theirs = map(self._text, self._choose(rival, number).tokens.tolist())
                open_ &= torch.tensor([mine != other for mine, other in zip(expected, theirs, strict=True)])
            if not open_.any():
                continue
            # Quantisation overturns a narrow lead.
            clear = open_ & (own.leads >= own.leads[open_].median())
            prompts = [prompt for context in chunk for prompt in context.prompts.values()]
            # Neighbouring positions are alike, so they are not asked in a row.
            for at in sorted(clear.nonzero()[:, 0].tolist(), key=lambda at: at % 17):
                text, prompt = expected[at], prompts[at]
                if text and "\ufffd" not in text and repeats[text] < _MOST_REPEATS and prompt not in seen:
                    repeats[text] += 1
                    seen.add(prompt)
                    yield prompt, text

    @torch.no_grad()
    def _choose(self, weights: Weights, number: int) -> _Choices:
        if (weights, number) not in self._choices:
            chunk, parts, architecture = self._chunks[number], self._owner.parts, weights.architecture
            states = capture_states(weights, parts, [context.ids for context in chunk], ["head"])["head"]
            ends = torch.cat([row[list(context.prompts)] for row, context in zip(states, chunk, strict=True)])
            head = read_head(architecture, parts.shell(weights))
            with fast_matmul(architecture.device):
                tops = [head.logits(some).log_softmax(-1).topk(2) for some in ends.split(head.chunk_tokens)]
            tokens, values = (
                torch.cat(each).cpu() for each in zip(*((t.indices, t.values) for t in tops), strict=True)
            )
            self._choices[weights, number] = _Choices(tokens[:, 0], values[:, 0].exp(), values[:, 0] - values[:, 1])
        return self._choices[weights, number]

    def _contexts(self) -> Iterator[_Context]:
        if self._generator.chat:
            for prompt in self._openings((12, 20, 6, 28, 9, 16)):
                yield _Context(ids := self._encode(prompt), {len(ids) - 1: prompt})
            return
        added = self._encode("")
        for row in self._rows:
            own = row[len(added) :] if list(row[: len(added)]) == added else row
            texts = [self._decode(own[:end]) for end in range(2, min(len(own), _PROMPT_TOKENS) + 1)]
            ids = self._encode(texts[-1]) if texts else []
            # The server reads a prompt as text, so one that would be cut into other tokens is of no use.
            cut = ((self._encode(text), text) for text in texts)
            if prompts := {len(some) - 1: text for some, text in cut if some and some == ids[: len(some)]}:
                yield _Context(ids, prompts)

    def _openings(self, lengths: Sequence[int]) -> list[str]:
        """Stretches from the middle of each row, past any template."""
        stretches = (row[len(row) // 2 :][:length] for length in lengths for row in self._rows)
        texts = (self._tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in stretches)
        return list(dict.fromkeys(filter(None, texts)))

    def _encode(self, prompt: str, reply: str = "") -> list[int]:
        if not self._generator.chat:
            return list(self._tokenizer(prompt + reply)["input_ids"])
        messages = [{"role": "user", "content": prompt}]
        text = self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return list(self._tokenizer(text + reply, add_special_tokens=False)["input_ids"])

    def _decode(self, ids: Row) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _text(self, token: int) -> str:
        return self._texts[token] if token < len(self._texts) else ""


def _chunked(contexts: Iterable[_Context]) -> Iterator[list[_Context]]:
    chunk: list[_Context] = []
    for context in contexts:
        chunk.append(context)
        if sum(len(each.ids) for each in chunk) >= _CHUNK_TOKENS:
            yield chunk
            chunk = []
    if chunk:
        yield chunk
