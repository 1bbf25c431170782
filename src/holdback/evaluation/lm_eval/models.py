"""The models that lm-eval is given: a real one, and a blank for trying tasks out."""

import copy
import math
from collections.abc import Callable
from typing import Any

from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import normalize_gen_kwargs

from holdback.errors import RunError
from holdback.evaluation.lm_eval.patches import weights_left_alone
from holdback.run.cache import Cache, digest
from holdback.run.process_group import ProcessGroup

_PART_LIKELIHOODS, _PART_GENERATIONS = 256, 32
"""Requests in a part, which is what one process takes at a time and what is kept. No batch spans two."""
_BATCH_LOGITS = {"cpu": 2**26, "other": 2**29}
_BATCH_CONTEXT_TOKENS = 32_768


class HarnessModel(HFLM):  # type: ignore[misc]
    """lm-eval's wrapper, made to cope with any context length, to batch, and to share out and keep its work.

    Every process asks the same questions and gets all the answers, through `cache`.
    """

    def __init__(self, model: Any, tokenizer: Any, world: ProcessGroup | None, cache: Cache | None) -> None:
        # The wrapper sets a padding token on its tokenizer.
        with weights_left_alone(model):
            super().__init__(pretrained=model, tokenizer=copy.deepcopy(tokenizer), batch_size=1)
        self._group, self._parts = world or ProcessGroup(self.device), cache
        self._embeddings = len(model.get_input_embeddings().weight)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        return [tuple(each) for each in self._in_parts(super().loglikelihood, requests, _PART_LIKELIHOODS)]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        return self._in_parts(self._generate, [self._with_room_for_prompt(r) for r in requests], _PART_GENERATIONS)

    def _in_parts(self, answer: Callable[[list[Any]], Any], requests: list[Any], size: int) -> list[Any]:
        parts = [requests[start : start + size] for start in range(0, len(requests), size)]
        if (cache := self._parts) is None:
            return [each for part in parts for each in answer(part)]
        named = {digest([request.args for request in part], number): part for number, part in enumerate(parts)}
        for name in self._group.share_of(list(named)):
            if cache.read(name, list[Any]) is None:
                cache.write(name, answer(named[name]))
        self._group.barrier()
        return [each for name in named for each in cache.read(name, list[Any]) or ()]

    def _generate(self, requests: list[Any]) -> Any:
        longest = max(len(self.tok_encode(each.args[0])) + each.args[1]["max_gen_toks"] for each in requests)
        # A model that keeps no keys and values may let the padding on the left into its state.
        pads = self.tokenizer.pad_token_id < self._embeddings and not getattr(self.model, "_is_stateful", False)
        self.batch_size_per_gpu = max(1, pads * _BATCH_CONTEXT_TOKENS // min(longest, self.max_length))
        return super().generate_until(requests)

    def _with_room_for_prompt(self, request: Any) -> Any:
        prompt, options = request.args
        options = normalize_gen_kwargs(options, self.max_gen_toks)
        options["max_gen_toks"] = min(options["max_gen_toks"], self.max_length // 2)
        fitted = copy.copy(request)
        fitted.arguments = (prompt, options)
        return fitted

    def _model_generate(self, *arguments: Any, **options: Any) -> Any:
        # Under torchrun, transformers may otherwise wait at every token for ranks that are not generating.
        return super()._model_generate(*arguments, **options, synced_gpus=False)

    def _loglikelihood_tokens(self, requests: list[Any], *arguments: Any, **options: Any) -> Any:
        length = self.max_length
        fitted = [(text, prompt + answer[:-length], answer[-length:]) for text, prompt, answer in requests]
        longest = min(length, max((len(prompt) + len(answer) for _, prompt, answer in fitted), default=1))
        logits = _BATCH_LOGITS.get(self.device.type, _BATCH_LOGITS["other"])
        self.batch_size_per_gpu = max(1, logits // (longest * self._embeddings))
        results = super()._loglikelihood_tokens(fitted, *arguments, **options)
        # lm-eval would pick the first option every time, and a broken surrogate would pass for a weak one.
        if any(math.isnan(log_likelihood) for log_likelihood, _ in results):
            raise RunError(
                "A model gave NaN log-probabilities on a benchmark",
                "Use a wider floating-point type, or a lower learning rate if it is a surrogate.",
            )
        return results


class BlankModel(LM):  # type: ignore[misc]
    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        return [(-1.0, False)] * len(requests)

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        return [-1.0] * len(requests)

    def generate_until(self, requests: list[Any]) -> list[str]:
        return ["none"] * len(requests)
