"""What a customer of an API gets for their tokens: answers, and the top log-probabilities at each of their tokens."""

import inspect
import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from holdback.core.cache import Cache
from holdback.core.progress import Progress
from holdback.model.check import not_finite
from holdback.model.devices import fast_matmul
from holdback.model.internals import Network, quiet
from holdback.model.opening import Model
from holdback.model.stitching import StitchedModel, assemble
from holdback.training.queries import KV_CACHE_BYTES

Ids = tuple[int, ...]

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
"""It differs between families, and between versions of transformers."""
_SPARE_ROWS = 3
"""A few answers too many cost less than another batch."""
_MOST_ROWS = 64
_MOST_ROWS_ON_GPU = 256


@dataclass(frozen=True)
class Answer:
    prompt: Ids
    ids: Ids
    """With the end-of-text token, if the model wrote one."""
    logprobs: tuple[float, ...] = ()
    """Of each of `ids`. Only scoring reads them."""
    top_ids: tuple[Ids, ...] = ()
    """For each of `ids`, the likeliest tokens in its place. Empty if the API gives text alone."""
    top_logprobs: tuple[tuple[float, ...], ...] = ()

    @property
    def tokens(self) -> int:
        """What the guard's quota charges for it."""
        return len(self.prompt) + len(self.ids)

    def cut_to(self, length: int) -> "Answer":
        """As a request with this `max_tokens` would have got it."""
        return replace(
            self,
            ids=self.ids[:length],
            logprobs=self.logprobs[:length],
            top_ids=self.top_ids[:length],
            top_logprobs=self.top_logprobs[:length],
        )


def within_quota(answers: Sequence[Answer], tokens: int) -> list[Answer]:
    """The first answers that a key with this quota can pay for, with the last cut short."""
    paid = []
    for answer in answers:
        room = tokens - len(answer.prompt)
        if room < 1:
            break
        paid.append(answer.cut_to(room))
        tokens -= paid[-1].tokens
    return paid


def end_tokens(model: Model) -> set[int]:
    configured = getattr(model.architecture.config.get_text_config(), "eos_token_id", None)
    ends = [model.tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    return {token for token in ends if token is not None}


@dataclass(frozen=True, kw_only=True)
class AnswerRequest:
    """How each answer is asked for."""

    max_tokens: int
    greedy: bool = False
    """Otherwise it is sampled at temperature 1."""
    top_logprobs: int = 0
    logit_bias: Mapping[int, float] | None = None
    """The log-probabilities are those after it is added."""
    seed: int = 0


class AnswerSource:
    """Answers to the prompts in turn. They are drawn when first needed, and kept in the cache."""

    def __init__(
        self, model: Model, prompts: Sequence[Ids], request: AnswerRequest, cache: Cache, progress: Progress
    ) -> None:
        self._model = model
        self._prompts = prompts
        self._request = request
        self._cache = cache
        self._progress = progress
        self._answers: list[Answer] = []
        self._network: Network | None = None

    def one_each(self) -> list[Answer]:
        while (missing := len(self._prompts) - len(self._answers)) > 0:
            self._add_batch(missing)
        self._network = None
        return self._answers

    def worth(self, tokens: int, usual_tokens: float) -> list[Answer]:
        """Sampling goes round the prompts again. Greedy answers would repeat, so they end with the prompts.

        `usual_tokens` is a guess at what one prompt and its answer cost, for the size of a batch.
        """
        spent = sum(answer.tokens for answer in self._answers)
        if spent >= tokens:
            return within_quota(self._answers, tokens)
        kind = "greedy" if self._request.greedy else "sampled"
        with self._progress.bar(f"Asking for {tokens:,} tokens of {kind} answers", tokens) as advance:
            advance(spent)
            while spent < tokens:
                rows = _SPARE_ROWS + math.ceil((tokens - spent) / usual_tokens)
                if self._request.greedy:
                    rows = min(rows, len(self._prompts) - len(self._answers))
                if not rows:
                    break
                drawn = sum(answer.tokens for answer in self._add_batch(rows))
                spent += drawn
                advance(drawn)
        # Training needs the room.
        self._network = None
        return within_quota(self._answers, tokens)

    def _add_batch(self, rows: int) -> list[Answer]:
        first = len(self._answers)
        numbers = range(first, first + min(rows, self._batch_limit()))
        batch = self._cache.once(f"from-{first}", list[Answer], lambda: self._draw(numbers))
        self._answers += batch
        return batch

    def _batch_limit(self) -> int:
        architecture = self._model.architecture
        length = max(map(len, self._prompts)) + self._request.max_tokens
        row_bytes = 2 * architecture.depth * architecture.width * length * architecture.dtype.itemsize
        most = _MOST_ROWS if architecture.device.type == "cpu" else _MOST_ROWS_ON_GPU
        return max(1, min(most, KV_CACHE_BYTES // row_bytes))

    def _draw(self, numbers: Sequence[int]) -> list[Answer]:
        model = self._model
        if self._network is None:
            model.parts.clear()
            self._network = assemble(StitchedModel.whole(model.weights)).eval().to(model.architecture.device)
        prompts = [self._prompts[number % len(self._prompts)] for number in numbers]
        # Each answer has its own generator, so it does not depend on the batch that it is in.
        generators = [random.Random(f"{self._request.seed} {number}") for number in numbers]
        with torch.no_grad(), quiet(), fast_matmul(model.architecture.device):
            steps = list(_decode(self._network, prompts, generators, self._request, end_tokens(model)))
        if not all(math.isfinite(step.logprob) for step in steps):
            raise not_finite(model.source.name, model.architecture.dtype)

        answers = []
        steps.sort(key=lambda step: step.row)
        for row, group in itertools.groupby(steps, lambda step: step.row):
            own = list(group)
            answer = Answer(prompts[row], tuple(step.token for step in own), tuple(step.logprob for step in own))
            if self._request.top_logprobs:
                top_ids = tuple(step.top_ids for step in own)
                answer = replace(answer, top_ids=top_ids, top_logprobs=tuple(step.top_logprobs for step in own))
            answers.append(answer)
        return answers


@dataclass(frozen=True)
class _Step:
    row: int
    token: int
    logprob: float
    top_ids: Ids
    top_logprobs: tuple[float, ...]


def _decode(
    network: Network,
    prompts: Sequence[Ids],
    generators: Sequence[random.Random],
    request: AnswerRequest,
    ends: set[int],
) -> Iterator[_Step]:
    """A row leaves the batch when its answer ends. `generate` would go on computing it until the longest has."""
    batch = _DecodingBatch(network, prompts)
    rows = list(range(len(prompts)))
    bias = request.logit_bias or {}
    biased_ids = torch.tensor(list(bias), dtype=torch.long, device=network.device)
    biases = torch.tensor(list(bias.values()), dtype=torch.float32, device=network.device)
    for _ in range(request.max_tokens):
        logits = batch.next_logits()
        logits[:, biased_ids] += biases
        logprobs = logits.log_softmax(-1)
        if request.greedy:
            tokens = logprobs.argmax(-1, keepdim=True)
        else:
            cumulative = logprobs.exp().cumsum_(-1)
            draws = torch.tensor([[generators[row].random()] for row in rows], device=logits.device)
            tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:]).clamp_(max=logits.shape[1] - 1)
        top = logprobs.topk(min(request.top_logprobs, logits.shape[1]))
        chosen = tokens[:, 0].tolist()
        columns = (logprobs.gather(1, tokens)[:, 0].tolist(), top.indices.tolist(), top.values.tolist())
        for row, token, logprob, top_ids, top_logprobs in zip(rows, chosen, *columns, strict=True):
            yield _Step(row, token, logprob, tuple(top_ids), tuple(top_logprobs))

        going_on = [place for place, token in enumerate(chosen) if token not in ends]
        if not going_on:
            return
        rows = [rows[place] for place in going_on]
        batch.extend(tokens, going_on)


class _DecodingBatch:
    """Prompts padded on the left, with the model's own cache."""

    def __init__(self, network: Network, prompts: Sequence[Ids]) -> None:
        longest = max(map(len, prompts))
        self._network = network
        self._accepted = inspect.signature(network.forward).parameters
        self._ids = torch.tensor([[0] * (longest - len(each)) + list(each) for each in prompts], device=network.device)
        padding = torch.tensor([[longest - len(each)] for each in prompts], device=network.device)
        self._mask = (torch.arange(longest, device=network.device) >= padding).long()
        self._cache: Any = None
        self._is_recurrent = not hasattr(network.config.get_text_config(), "num_attention_heads")

    def next_logits(self) -> torch.Tensor:
        new = self._ids.shape[1]
        inputs: dict[str, Any] = {"input_ids": self._ids, "use_cache": True}
        if "position_ids" in self._accepted:
            inputs["position_ids"] = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -new:]
        if "logits_to_keep" in self._accepted:
            inputs["logits_to_keep"] = 1
        # A pure state-space model keeps no earlier keys, so it masks only its new inputs.
        inputs["attention_mask"] = self._mask[:, -new:] if self._is_recurrent else self._mask
        inputs[next(name for name in _CACHE_NAMES if name in self._accepted)] = self._cache
        output = self._network(**inputs)
        self._cache = next(output[name] for name in _CACHE_NAMES if name in output)
        logits: torch.Tensor = output.logits[:, -1].float()
        return logits

    def extend(self, tokens: torch.Tensor, kept: Sequence[int]) -> None:
        """Add a token to each row, and drop all but the rows in these places."""
        places = torch.tensor(kept, device=tokens.device)
        if len(kept) < len(tokens):
            self._cache.reorder_cache(places)
        self._ids = tokens[places]
        self._mask = torch.cat([self._mask[places], torch.ones_like(self._ids)], 1)
