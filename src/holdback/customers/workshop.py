"""The owner's model and its base, with the two things that admission does to them: asking, and training a LoRA."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from holdback.core.cache import Cache
from holdback.core.process_group import ProcessGroup
from holdback.core.progress import Progress
from holdback.data import Example
from holdback.decide.distillation.answers import Answer, AnswerSource, Ids, Prompts
from holdback.decide.distillation.search import LORA_RANK, first_recipe
from holdback.decide.distillation.student import Student
from holdback.model.added_lora import AddedLora
from holdback.model.base_models import BaseModel, WithVocabulary
from holdback.model.decoding import AnswerRequest
from holdback.model.opening import Model
from holdback.model.stitching import StitchedModel
from holdback.ship.tune.training import lora_of, lora_trainee
from holdback.training.objectives import Objective
from holdback.training.queries import prompt_of
from holdback.training.schedule import Schedule, Step, steps_by_tokens
from holdback.training.trainee import Hardware, Trainee
from holdback.training.trainer import Trainer

_ANSWER_TOKENS = 64
_BATCH_TOKENS = 192
_STEPS_IN_A_PASS = 256


class Workshop:
    def __init__(self, owner: Model, base: BaseModel, cache: Cache, progress: Progress, seed: int) -> None:
        self.owner = owner
        self.progress = progress
        self.seed = seed
        self.student = Student.of_base(base)
        self._base = base
        self._cache = cache
        self._uses = itertools.count()
        self.hardware = Hardware(ProcessGroup(owner.architecture.device))
        self._context = owner.row_limit(2**31)
        self._answer_tokens = min(_ANSWER_TOKENS, self._context // 2)
        self.base = self._in_owners_tokens(base.weights)

    def base_with(self, lora: AddedLora) -> Model:
        weights: Any = lora.on(self._base.model).weights
        if isinstance(self._base.weights, WithVocabulary):
            weights = replace(self._base.weights, base=weights)
        return self._in_owners_tokens(weights)

    def _in_owners_tokens(self, weights: Any) -> Model:
        return replace(self._base.model, weights=weights, tokenizer=self.owner.tokenizer)

    def new_cache(self) -> Cache:
        """The cache must be a temporary one, since nothing here is keyed by its inputs."""
        return self._cache / str(next(self._uses))

    def prompts_of(self, examples: Sequence[Example]) -> list[Ids]:
        """Each once. A long one loses its start."""
        return list(dict.fromkeys(tuple(prompt_of(each))[self._answer_tokens - self._context :] for each in examples))

    def ask(
        self, model: Model, prompts: Sequence[Ids], tokens: int, bias: Mapping[int, float] | None = None
    ) -> list[Answer]:
        """Sampled answers, for as many tokens as a quota would allow."""
        usual_tokens = sum(map(len, prompts)) / len(prompts) + self._answer_tokens / 2
        return self._source(model, Prompts((), prompts, usual_tokens), logit_bias=bias).worth(tokens)

    def text_of(self, model: Model, prompts: Sequence[Ids], tokens: int) -> list[Example]:
        return [Example(each.prompt + each.ids, len(each.prompt)) for each in self.ask(model, prompts, tokens)]

    def ask_once(self, model: Model, prompts: Sequence[Ids], *, greedy: bool) -> list[Answer]:
        return self._source(model, Prompts(prompts, (), self._answer_tokens), greedy=greedy).for_scoring()

    def _source(self, model: Model, prompts: Prompts, **settings: Any) -> AnswerSource:
        request = AnswerRequest(max_tokens=self._answer_tokens, seed=self.seed, **settings)
        return AnswerSource(model, prompts, request, self.new_cache(), self.progress)

    def frozen(self, model: Model) -> Trainee:
        return Trainee.of(StitchedModel.whole(model.weights), (), self.hardware)

    def fit(
        self,
        model: Model,
        objective: Objective,
        label: str,
        *,
        passes: int,
        estimate: Callable[[Step], Objective] | None = None,
    ) -> AddedLora:
        """A new LoRA for all of the model's layers."""
        model.parts.clear()
        trainee = lora_trainee(model, LORA_RANK, self.seed, self.hardware)
        rows = objective.rows
        batch_tokens = max(_BATCH_TOKENS, sum(map(len, rows)) // _STEPS_IN_A_PASS)
        steps = []
        for number in range(passes):
            steps += steps_by_tokens(rows, range(len(rows)), batch_tokens, f"{self.seed} {number}")
        schedule = Schedule(first_recipe(self.student, passes).learning_rate)
        with self.progress.bar(label, len(steps)) as advance:
            Trainer(trainee, objective, steps, schedule, estimate=estimate).run_to(len(steps), advance)
        return lora_of(trainee)
