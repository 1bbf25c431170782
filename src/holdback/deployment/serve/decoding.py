"""Writing a continuation token by token, as OpenAI's sampling fields describe it."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import generation

from holdback.deployment.halves.private import cache_argument
from holdback.model.internals import Network, quiet

_LEAST_TEMPERATURE = 1e-4


@dataclass(frozen=True, kw_only=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0


def end_tokens(network: Network, tokenizer: Any) -> set[int]:
    configured = network.generation_config.eos_token_id
    tokens = [*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id]
    return {token for token in tokens if token is not None}


def decode(
    network: Network, prompt: Sequence[int], sampling: Sampling, random: torch.Generator
) -> Iterator[tuple[int, torch.Tensor]]:
    """Without end: each token, and the log-probabilities at its position before any sampling setting."""
    ids = torch.tensor([prompt])
    name, cache = cache_argument(network), None
    options = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(network.forward).parameters else {}
    while True:
        with torch.no_grad(), quiet():
            inputs = network.prepare_inputs_for_generation(
                ids.to(network.device),
                attention_mask=torch.ones_like(ids, device=network.device),
                next_sequence_length=None if cache is None else 1,
                is_first_iteration=cache is None,
                use_cache=True,
                **{name: cache},
                **options,
            )
            output = network(**inputs)
        cache, logits = output.get(name), output.logits[:, -1].float().cpu()
        token = _choose(logits, ids, len(prompt), sampling, random)
        yield token, logits[0].log_softmax(-1)
        ids = torch.cat([ids, torch.tensor([[token]])], dim=1)


def _choose(logits: torch.Tensor, ids: torch.Tensor, start: int, sampling: Sampling, random: torch.Generator) -> int:
    if sampling.repetition_penalty != 1:
        logits = generation.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(ids, logits)
    if sampling.frequency_penalty or sampling.presence_penalty:
        counts = ids[0, start:].bincount(minlength=logits.shape[1])
        logits = logits - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
    if sampling.temperature < _LEAST_TEMPERATURE:
        return int(logits.argmax())
    logits = logits / sampling.temperature
    if sampling.top_k > 0:
        logits = generation.TopKLogitsWarper(sampling.top_k)(ids, logits)
    if sampling.top_p < 1:
        logits = generation.TopPLogitsWarper(sampling.top_p)(ids, logits)
    if sampling.min_p > 0:
        logits = generation.MinPLogitsWarper(sampling.min_p)(ids, logits)
    return int(torch.multinomial(logits.softmax(-1), 1, generator=random))
