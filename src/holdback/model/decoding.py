"""Writing answers to a batch of prompts, token by token, as a server would."""

import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch

from holdback.model.architecture import Architecture
from holdback.model.batches import Row
from holdback.model.check import not_finite
from holdback.model.decoder import Decoder, draw_tokens
from holdback.model.devices import fast_matmul
from holdback.model.internals import Network, quiet
from holdback.model.opening import Model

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
class DecodedToken:
    row: int
    token: int
    logprob: float
    top_ids: tuple[int, ...]
    top_logprobs: tuple[float, ...]


def decode(
    model: Model,
    network: Network,
    prompts: Sequence[Row],
    generators: Sequence[random.Random],
    request: AnswerRequest,
    unbiased: Collection[int] = (),
) -> list[DecodedToken]:
    """Every token that is written, in order. `network` is the model's, whole. Each prompt has its own generator.

    The rows in `unbiased` are written without the request's bias.
    """
    device = network.device
    bias = request.logit_bias or {}
    biased_ids = torch.tensor(list(bias), dtype=torch.long, device=device)
    biases = torch.tensor([list(bias.values())], dtype=torch.float32, device=device)
    is_biased = torch.tensor([[row not in unbiased] for row in range(len(prompts))], device=device)
    steps = []
    with torch.no_grad(), quiet(), fast_matmul(device):
        decoder = Decoder(network, prompts, request.max_tokens, end_tokens(model))
        while rows := decoder.rows:
            logits = decoder.next_logits()
            logits[:, biased_ids] += torch.where(is_biased[rows], biases, 0)
            logprobs = logits.log_softmax(-1)
            if request.greedy:
                tokens = logprobs.argmax(-1)
            else:
                draws = torch.tensor([generators[row].random() for row in rows], device=device)
                tokens = draw_tokens(logprobs.exp(), draws)
            of_tokens = logprobs.gather(1, tokens[:, None])[:, 0]
            if not of_tokens.isfinite().all():
                raise not_finite(model.source.name, model.architecture.dtype)
            top = logprobs.topk(min(request.top_logprobs, logits.shape[1]))
            columns = (tokens.tolist(), of_tokens.tolist(), top.indices.tolist(), top.values.tolist())
            for row, token, logprob, top_ids, top_logprobs in zip(rows, *columns, strict=True):
                steps.append(DecodedToken(row, token, logprob, tuple(top_ids), tuple(top_logprobs)))
            decoder.extend(tokens)
    return steps
