"""The models that lm-eval is given: a real one, and a blank for trying tasks out."""

import copy
import math
from typing import Any

from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import normalize_gen_kwargs

from holdback.errors import RunError
from holdback.evaluation.lm_eval.patches import weights_left_alone


class HarnessModel(HFLM):  # type: ignore[misc]
    """lm-eval's wrapper, made to cope with any context length and to run on one rank of many."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        # The wrapper sets a padding token on its tokenizer. Batches of one keep padding out of the scores.
        with weights_left_alone(model):
            super().__init__(pretrained=model, tokenizer=copy.deepcopy(tokenizer), batch_size=1)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        return super().generate_until([self._with_room_for_prompt(request) for request in requests])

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
        results = super()._loglikelihood_tokens(fitted, *arguments, **options)
        # lm-eval would pick the first option every time, and a broken replica would pass for a weak one.
        if any(math.isnan(log_likelihood) for log_likelihood, _ in results):
            raise RunError(
                "A model gave NaN log-probabilities on a benchmark",
                "Use a wider floating-point type, or a lower learning rate if it is a replica.",
            )
        return results


class BlankModel(LM):  # type: ignore[misc]
    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        return [(-1.0, False)] * len(requests)

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        return [-1.0] * len(requests)

    def generate_until(self, requests: list[Any]) -> list[str]:
        return ["none"] * len(requests)
