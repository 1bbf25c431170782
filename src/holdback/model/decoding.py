"""Writing answers to a batch of prompts, token by token, as a server would."""

import inspect
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from holdback.model.architecture import Architecture
from holdback.model.batches import Row
from holdback.model.check import not_finite
from holdback.model.devices import fast_matmul
from holdback.model.internals import Network, quiet
from holdback.model.opening import Model

KV_CACHE_BYTES = 4 * 2**30
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
"""It differs between families, and between versions of transformers."""
_MOST_ROWS = 64
_MOST_ROWS_ON_GPU = 256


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


def batch_limit(architecture: Architecture, length: int) -> int:
    """How many rows of this length to decode at once."""
    row_bytes = 2 * architecture.depth * architecture.width * length * architecture.dtype.itemsize
    most = _MOST_ROWS if architecture.device.type == "cpu" else _MOST_ROWS_ON_GPU
    return max(1, min(most, KV_CACHE_BYTES // row_bytes))


@dataclass(frozen=True)
class Step:
    row: int
    token: int
    logprob: float
    top_ids: tuple[int, ...]
    top_logprobs: tuple[float, ...]


def decode(
    model: Model, network: Network, prompts: Sequence[Row], generators: Sequence[random.Random], request: AnswerRequest
) -> list[Step]:
    """Every token that is written, in order. `network` is the model's, whole. Each prompt has its own generator."""
    with torch.no_grad(), quiet(), fast_matmul(model.architecture.device):
        steps = list(_steps(network, prompts, generators, request, end_tokens(model)))
    if not all(math.isfinite(step.logprob) for step in steps):
        raise not_finite(model.source.name, model.architecture.dtype)
    return steps


def _steps(
    network: Network,
    prompts: Sequence[Row],
    generators: Sequence[random.Random],
    request: AnswerRequest,
    ends: set[int],
) -> Iterator[Step]:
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
            yield Step(row, token, logprob, tuple(top_ids), tuple(top_logprobs))

        going_on = [place for place, token in enumerate(chosen) if token not in ends]
        if not going_on:
            return
        rows = [rows[place] for place in going_on]
        batch.extend(tokens, going_on)


class _DecodingBatch:
    """Prompts padded on the left, with the model's own cache."""

    def __init__(self, network: Network, prompts: Sequence[Row]) -> None:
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
