"""Writing answers to a batch of prompts, token by token, as a server would."""

import math
import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from holdback.model.architecture import Architecture
from holdback.model.check import not_finite
from holdback.model.decoder import Decoder, decoding
from holdback.model.internals import Network
from holdback.model.opening import Model
from holdback.model.vocabulary_search import draw_tokens, likeliest

Ids = tuple[int, ...]

KV_CACHE_BYTES = 4 * 2**30
_MOST_ROWS = 128
_MOST_ROWS_ON_GPU = 256
_GENERATION_FILE = "generation_config.json"


def end_tokens(model: Model) -> set[int]:
    """Those at which a server ends an answer. A chat model often names its own only in generation_config.json."""
    stated = [model.tokenizer.eos_token_id, getattr(model.architecture.config.get_text_config(), "eos_token_id", None)]
    for source in (model.source, model.weights_source):
        if (source.folder / _GENERATION_FILE).is_file():
            stated.append(source.read_json(_GENERATION_FILE).get("eos_token_id"))
            break
    tokens = [token for each in stated for token in (each if isinstance(each, list) else [each])]
    return {token for token in tokens if isinstance(token, int)}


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


def decode(
    model: Model,
    network: Network,
    prompts: Sequence[Ids],
    generators: Sequence[random.Random],
    request: AnswerRequest,
    unbiased: Collection[int] = (),
) -> list[Answer]:
    """An answer to each prompt, from its own generator. `network` is the model's, whole.

    The rows in `unbiased` are written without the request's bias.
    """
    device = network.device
    bias = request.logit_bias or {}
    biased_ids = torch.tensor(list(bias), dtype=torch.long, device=device)
    biases = torch.tensor([list(bias.values())], dtype=torch.float32, device=device)
    is_biased = torch.tensor([[row not in unbiased] for row in range(len(prompts))], device=device)
    of_tokens: list[list[float]] = [[] for _ in prompts]
    top_ids: list[list[Ids]] = [[] for _ in prompts]
    top_logprobs: list[list[tuple[float, ...]]] = [[] for _ in prompts]
    with decoding(network):
        decoder = Decoder(network, prompts, request.max_tokens, end_tokens(model))
        while rows := decoder.rows:
            logits = decoder.next_logits()
            if bias:
                logits[:, biased_ids] += torch.where(is_biased[rows], biases, 0)
            logprobs = logits.log_softmax(-1)
            if request.greedy:
                tokens = logprobs.argmax(-1)
            else:
                draws = torch.tensor([generators[row].random() for row in rows], device=device)
                # The logits are no longer needed, and new memory is slow to touch.
                tokens = draw_tokens(torch.exp(logprobs, out=logits), draws)
            for row, logprob in zip(rows, logprobs.gather(1, tokens[:, None])[:, 0].tolist(), strict=True):
                if not math.isfinite(logprob):
                    raise not_finite(model.source.name, model.architecture.dtype)
                of_tokens[row].append(logprob)
            if request.top_logprobs:
                ids, values = likeliest(logprobs, request.top_logprobs)
                for row, own_ids, own_values in zip(rows, ids.tolist(), values.tolist(), strict=True):
                    top_ids[row].append(tuple(own_ids))
                    top_logprobs[row].append(tuple(own_values))
            decoder.extend(tokens)
    return [
        Answer(
            prompt, tuple(decoder.answers[row]), tuple(of_tokens[row]), tuple(top_ids[row]), tuple(top_logprobs[row])
        )
        for row, prompt in enumerate(prompts)
    ]
