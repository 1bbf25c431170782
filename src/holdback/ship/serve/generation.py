"""Generating a request's choices, one forward pass at a time, as OpenAI's sampling fields describe it."""

import copy
import functools
import inspect
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import generation

from holdback.guarding.asgi import Json
from holdback.model.internals import Network, quiet
from holdback.ship.halves.caches import attends_only, cache_argument, length_dependent_ropes
from holdback.ship.serve.completions import CompletionRequest, Delta, Sampling

_CONTEXT_TOKENS = 4
"""Whether a token starts with a space can depend on those before it."""
_MIN_LOGPROB, _MIN_TEMPERATURE = -9999.0, 1e-4
_CPU_PREFILL_TOKENS, _GPU_PREFILL_TOKENS = 32, 512
"""A pass over this many tokens takes about as long as two over one."""


class _Prefix(NamedTuple):
    ids: torch.Tensor
    cache: Any
    logits: torch.Tensor
    """For the next token."""


@dataclass(frozen=True)
class TextGenerator:
    network: Network
    tokenizer: Any

    def generate(self, request: CompletionRequest, may_go_on: Callable[[], bool]) -> Iterator[Delta | None]:
        """Yields after every forward pass, with None if it has nothing to say. `may_go_on` is asked before each token.

        Each choice ends with a delta that has a reason.
        """
        random = torch.Generator()
        random.manual_seed(random.seed() if request.seed is None else request.seed)
        for number, (prompt, max_tokens) in enumerate(zip(request.prompts, request.max_tokens, strict=True)):
            prefix = yield from self._prefill(prompt)
            for choice in range(number * request.choices, (number + 1) * request.choices):
                own = prefix._replace(cache=copy.deepcopy(prefix.cache)) if request.choices > 1 else prefix
                tokens = self._tokens(own, request, random)
                yield from self._choice(choice, prompt, max_tokens, request, tokens, may_go_on)

    def _prefill(self, prompt: Sequence[int]) -> Generator[None, None, _Prefix]:
        ids, prefix = torch.tensor([prompt]), None
        for part in ids.split(self._prefill_tokens or len(prompt), dim=1):
            if prefix is not None:
                yield None
            prefix = self._extended(prefix, part)
        assert prefix is not None
        return prefix

    def _tokens(
        self, prefix: _Prefix, request: CompletionRequest, random: torch.Generator
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Without end: each token, and the log-probabilities at its position before any sampling setting."""
        start = prefix.ids.shape[1]
        bias = torch.zeros_like(prefix.logits)
        bias[0, list(request.bias)] = torch.tensor(list(request.bias.values()), dtype=bias.dtype)
        while True:
            token = _sample(prefix.logits + bias, prefix.ids, start, request.sampling, random)
            yield token, prefix.logits[0].log_softmax(-1)
            prefix = self._extended(prefix, torch.tensor([[token]]))

    def _extended(self, prefix: _Prefix | None, new: torch.Tensor) -> _Prefix:
        network, name = self.network, cache_argument(self.network)
        ids, cache = (new, None) if prefix is None else (torch.cat([prefix.ids, new], dim=1), prefix.cache)
        with torch.no_grad(), quiet():
            inputs = network.prepare_inputs_for_generation(
                ids.to(network.device),
                attention_mask=torch.ones_like(ids, device=network.device),
                next_sequence_length=None if cache is None else new.shape[1],
                is_first_iteration=cache is None,
                use_cache=True,
                **{name: cache},
                **self._last_logits_only,
            )
            output = network(**inputs)
        return _Prefix(ids, output.get(name), output.logits[:, -1].float().cpu())

    def _choice(
        self,
        choice: int,
        prompt: Sequence[int],
        max_tokens: int,
        request: CompletionRequest,
        tokens: Iterator[tuple[int, torch.Tensor]],
        may_go_on: Callable[[], bool],
    ) -> Iterator[Delta]:
        text = _Text(self.tokenizer, prompt, request.stops)
        for _ in range(max_tokens):
            if not may_go_on():
                break
            token, logprobs = next(tokens)
            is_end = token in self._end_tokens
            yield Delta(choice, "" if is_end else text.add(token), self._described(token, logprobs, request.logprobs))
            if is_end or text.stopped:
                yield Delta(choice, text.rest(), finish_reason="stop")
                return
        yield Delta(choice, text.rest(), finish_reason="length")

    def _described(self, token: int, logprobs: torch.Tensor, count: int | None) -> Json:
        def entry(index: int) -> Json:
            return {**self._named(index), "logprob": max(float(logprobs[index]), _MIN_LOGPROB)}

        if count is None:
            return {}
        likeliest = logprobs.topk(min(count, len(logprobs))).indices.tolist()
        return {**entry(token), "top_logprobs": [entry(index) for index in likeliest]}

    def _named(self, token: int) -> Json:
        """Part of a character has no text of its own, so it goes by its id, as in vLLM."""
        # Some tokenizers drop the space before a text's first token.
        before = self.tokenizer.decode([self._plain_token])
        text = self.tokenizer.decode([self._plain_token, token], clean_up_tokenization_spaces=False)[len(before) :]
        if not text or "\ufffd" in text:
            return {"token": f"token_id:{token}", "bytes": None}
        return {"token": text, "bytes": list(text.encode())}

    @functools.cached_property
    def _plain_token(self) -> int:
        return int(self.tokenizer.encode("a", add_special_tokens=False)[-1])

    @functools.cached_property
    def _end_tokens(self) -> set[int | None]:
        configured = self.network.generation_config.eos_token_id
        return {*(configured if isinstance(configured, list) else [configured]), self.tokenizer.eos_token_id}

    @functools.cached_property
    def _last_logits_only(self) -> dict[str, int]:
        return {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(self.network.forward).parameters else {}

    @functools.cached_property
    def _prefill_tokens(self) -> int | None:
        """None where a prompt that is read in parts would give other logits."""
        network = self.network
        takes_cache = cache_argument(network) in inspect.signature(network.forward).parameters
        if not takes_cache or not attends_only(network.config) or length_dependent_ropes(network):
            return None
        return _CPU_PREFILL_TOKENS if network.device.type == "cpu" else _GPU_PREFILL_TOKENS


def _sample(logits: torch.Tensor, ids: torch.Tensor, start: int, sampling: Sampling, random: torch.Generator) -> int:
    if sampling.repetition_penalty != 1:
        logits = generation.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(ids, logits)
    if sampling.frequency_penalty or sampling.presence_penalty:
        counts = ids[0, start:].bincount(minlength=logits.shape[1])
        logits = logits - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
    if sampling.temperature < _MIN_TEMPERATURE:
        return int(logits.argmax())
    logits = logits / sampling.temperature
    if sampling.top_k > 0:
        logits = generation.TopKLogitsWarper(sampling.top_k)(ids, logits)
    if sampling.top_p < 1:
        logits = generation.TopPLogitsWarper(sampling.top_p)(ids, logits)
    if sampling.min_p > 0:
        logits = generation.MinPLogitsWarper(sampling.min_p)(ids, logits)
    return int(torch.multinomial(logits.softmax(-1), 1, generator=random))


class _Text:
    """Gives out text as soon as it is certain: not half of a character, nor the start of a stop string."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._tokens = list(prompt[-_CONTEXT_TOKENS:])
        self._start = len(self._decoded())
        self._text, self._given = "", 0
        self.stopped = False

    def add(self, token: int) -> str:
        self._tokens.append(token)
        self._text = self._decoded()[self._start :]
        if places := [place for stop in self._stops if (place := self._text.find(stop, self._given)) >= 0]:
            self._text, self.stopped = self._text[: min(places)], True
            return self.rest()
        certain = self._text.rstrip("\ufffd")
        starts = range(self._given, max(self._given, len(certain)) + 1)
        return self._give(next(at for at in starts if self._may_stop(certain[at:])))

    def rest(self) -> str:
        return self._give(len(self._text))

    def _may_stop(self, tail: str) -> bool:
        return not tail or any(stop.startswith(tail) for stop in self._stops)

    def _give(self, end: int) -> str:
        given, self._given = self._given, end
        return self._text[given:end]

    def _decoded(self) -> str:
        text: str = self._tokenizer.decode(self._tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text
