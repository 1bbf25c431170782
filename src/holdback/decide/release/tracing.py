"""Looking for customers' marks in what a server gives one of them, with as little of their quota as it takes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from holdback.auditing.served import tokens_of
from holdback.auditing.server.session import Server, connect
from holdback.auditing.server.vocabulary import Vocabulary
from holdback.core.errors import HoldbackError
from holdback.core.option_groups import ServerOptions
from holdback.core.progress import Progress
from holdback.data import Example
from holdback.dialects.replies import Refused, Stopped, Unanswered
from holdback.dialects.transport import Address
from holdback.model.batches import Row
from holdback.model.opening import Model
from holdback.model.states import capture_states
from holdback.trace.marks.evidence import MarkTest, Term, find_mark
from holdback.trace.marks.patterns import TABLE, Secret, first_tokens
from holdback.trace.marks.text_evidence import evidence_in_text
from holdback.trace.match.result import MarkFinding
from holdback.trace.match.texts import Generator, open_generator
from holdback.training.queries import prompt_of

_SAMPLE_SIZES = (1024, 1536, 2048, 3072, 4096, 6144, 8192, 12_288, 16_384)
"""In tokens of answers."""
_ANSWER_TOKENS = 96
_USELESS_IN_A_ROW = 32
_NEEDED_Z = 5.8
"""About where a mark counts as found. z grows with the root of the number of tokens."""
_Z_BY_CHANCE = 3
_STATE_TOKENS = 256
_UNTESTED_TOKENS = 16
"""Without a secret, text is asked for only to see that it is counted."""


@dataclass(frozen=True, kw_only=True)
class Sample:
    tokens: int
    marks: tuple[MarkFinding, ...] = ()
    problem: str = ""
    """Why it ended early, if it did."""


@dataclass(frozen=True, kw_only=True)
class Tracer:
    model: Model
    """The one that the server should run for this customer."""
    examples: Sequence[Example]
    """The owner's text, to prompt with."""
    names: Sequence[str]
    """All the customers whose marks are looked for."""
    secret: Secret | None
    progress: Progress

    def in_answers(self, address: Address, options: ServerOptions, most_cost: int, seed: int) -> Sample:
        """`most_cost` counts prompts and answers."""
        try:
            with connect(address, options) as client:
                server = Server(client, Vocabulary(tokens_of(self.model.tokenizer)), seed)
                generator = open_generator(server, options, chat=bool(self.model.tokenizer.chat_template))
                return self._until_decided(_Sampler(self.model, generator, self.examples, most_cost))
        except HoldbackError as error:
            return Sample(tokens=0, problem=error.cause)

    def _until_decided(self, sampler: "_Sampler") -> Sample:
        """It stops once a mark is found, or once not even the largest sample would show one."""
        if self.secret is None:
            problem = sampler.extend_to(_UNTESTED_TOKENS, self.progress)
            return Sample(tokens=sampler.tokens, problem=problem)
        largest, next_look = _SAMPLE_SIZES[-1], 0.0
        for size in _SAMPLE_SIZES:
            if size < min(next_look, largest):
                continue
            problem = sampler.extend_to(size, self.progress)
            marks = self._in_text(sampler.rows, sampler.starts)
            if problem or any(mark.found for mark in marks):
                break
            z = max(0.0, *(mark.z or 0.0 for mark in marks))
            if (z + _Z_BY_CHANCE) * math.sqrt(largest / size) < _NEEDED_Z:
                break
            next_look = size * (_NEEDED_Z / max(z, _Z_BY_CHANCE)) ** 2
        return Sample(tokens=sampler.tokens, marks=marks, problem=problem)

    def _in_text(self, rows: Sequence[Row], starts: Sequence[int]) -> tuple[MarkFinding, ...]:
        """Each size at which the evidence may be looked at counts as a comparison."""
        if not self.secret or not rows:
            return ()
        evidence = evidence_in_text(self.model, rows, starts)
        return tuple(evidence.finding(self.secret, name, len(_SAMPLE_SIZES) * len(self.names)) for name in self.names)

    def in_states(self, states_of: Callable[[Row], torch.Tensor], layer: int, most_tokens: int) -> Sample:
        """`states_of` asks the server for what `layer` gives. A third of that mark is a table, by token."""
        rows = first_tokens([each.ids for each in self.examples], min(_STATE_TOKENS, most_tokens))
        try:
            served = torch.cat([states_of(row) for row in rows]).float().cpu()
        except HoldbackError as error:
            return Sample(tokens=0, problem=error.cause)
        own = torch.cat(capture_states(self.model.weights, self.model.parts, rows, [layer])[layer]).float().cpu()
        if not self.secret or served.shape != own.shape:
            return Sample(tokens=len(served))
        tokens = torch.tensor([token for row in rows for token in row])
        ids, places, counts = tokens.unique(return_inverse=True, return_counts=True)
        # At length 1, since the first position's state is far larger than the others, and so is its rounding.
        added = torch.nn.functional.normalize((served - own).nan_to_num(0, 0, 0))
        by_token = torch.zeros(len(ids), own.shape[1]).index_add_(0, places, added) / counts[:, None]
        tests = [MarkTest("states", layer, (Term(TABLE, tuple(ids.tolist()), by_token),))]
        marks = tuple(find_mark(tests, self.secret, name, len(self.names)) for name in self.names)
        return Sample(tokens=len(served), marks=marks)


class _Sampler:
    """A server's answers to the data's prompts, at temperature 1, in the model's tokens."""

    def __init__(self, model: Model, generator: Generator, examples: Sequence[Example], most_cost: int) -> None:
        self._model, self._generator, self._left = model, generator, most_cost
        prompts = (model.tokenizer.decode(prompt_of(each), skip_special_tokens=True).strip() for each in examples)
        self._prompts = list(dict.fromkeys(filter(None, prompts))) or ["The"]
        self._draws = 0
        self.rows: list[Row] = []
        self.starts: list[int] = []
        self.tokens = 0

    def extend_to(self, tokens: int, progress: Progress) -> str:
        """Returns why there are fewer, if there are."""
        useless = 0
        with progress.bar(f"Sampling {tokens:,} tokens of answers", tokens - self.tokens) as advance:
            while self.tokens < tokens:
                if self._left <= 0:
                    return f"Only {self.tokens:,} tokens were tested, to spare their quota, and a mark may need more"
                try:
                    written = self._ask()
                except (Refused, Unanswered):
                    written = 0
                except Stopped as stop:
                    return stop.cause
                useless = 0 if written else useless + 1
                if useless >= _USELESS_IN_A_ROW:
                    return "The server refuses the prompts of `data`, or answers them with nothing"
                advance(written)
        return ""

    def _ask(self) -> int:
        """Returns the tokens of the answer."""
        prompt = self._prompts[self._draws % len(self._prompts)]
        self._draws += 1
        start = len(self._encode(prompt, ""))
        self._left -= start
        most = max(1, min(_ANSWER_TOKENS, self._left))
        text = self._generator.generate(prompt, tokens=most, temperature=1, draw=self._draws).text
        row = self._encode(prompt, text)[: self._model.row_limit(10**6)]
        written = max(0, len(row) - start)
        if written:
            self.rows.append(row)
            self.starts.append(start)
            self.tokens += written
            self._left -= written
        return written

    def _encode(self, prompt: str, answer: str) -> list[int]:
        tokenizer = self._model.tokenizer
        if not (self._generator.chat and tokenizer.chat_template):
            return list(tokenizer(prompt + answer)["input_ids"])
        messages = [{"role": "user", "content": prompt}]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return list(tokenizer(text + answer, add_special_tokens=False)["input_ids"])
