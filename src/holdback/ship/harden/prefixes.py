"""Training a private prefix: the text, the teacher's answers, the learning rate, and the run itself."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from holdback.core.cache import Cache
from holdback.core.countdown import Countdown
from holdback.core.errors import InputError
from holdback.core.progress import Progress
from holdback.core.tensor_files import write_tensors
from holdback.data import Corpus, Example, load_corpus
from holdback.model.states import capture_states
from holdback.model.stitching import StitchedModel
from holdback.model.weights import Checkpoint, Weights
from holdback.ship.harden.models import ModelPair, Transplant
from holdback.ship.harden.options import TRAIN_TOKENS, HardenOptions
from holdback.training.objectives import DistillationLoss, NextTokenLoss, Objective, RowStates
from holdback.training.queries import TextSampler, within
from holdback.training.schedule import Schedule, Step, steps_by_tokens
from holdback.training.trainee import Hardware, Trainee
from holdback.training.trainer import DivergedError, Trainer, mean_loss, search_rate

_MIN_ROWS, _MAX_ROWS = 8, 1_000_000
SAMPLED_ROW_TOKENS = 128
_FIRST_RATE = 3e-4
_PROBE_SHARE, _MIN_PROBE_STEPS, _CHECK_STEPS = 1 / 16, 8, 3
SAMPLING, TEACHING, TRAINING, SCORING = "sampling", "teaching", "training", "scoring"
"""The kinds of work in a run's forecast."""


@dataclass(frozen=True)
class HardeningRows:
    """The user's rows. No row is in both."""

    corpus: Corpus
    held_out: Sequence[Example]
    training: Sequence[Example]
    tokens: int
    """To train on, with those still to be sampled."""

    @classmethod
    def read(cls, options: HardenOptions, pair: ModelPair) -> "HardeningRows":
        budget = options.train_tokens or (None if options.from_base else TRAIN_TOKENS)
        longest, spare = pair.base.row_limit(options.data.max_tokens), 4 * options.scoring_rows
        corpus = load_corpus(
            options.data.sources,
            pair.given.tokenizer,
            rows=budget // 4 + spare if budget else _MAX_ROWS,
            max_tokens=longest,
            seed=options.seed,
            options=options.data.reading,
            token_limit=budget and budget + spare * longest,
        )
        pair.given.check_rows(example.ids for example in corpus.examples)
        pair.refuse_lost_tokens({token for example in corpus.examples for token in example.ids}, "The data")
        distinct = list({example.ids: example for example in corpus.examples}.values())
        if len(distinct) < _MIN_ROWS:
            raise InputError(
                f"The data has only {len(distinct)} different rows, too few to hold some out",
                f"Give --data at least {_MIN_ROWS}, and better 400.",
            )
        count = min(options.scoring_rows, len(distinct) // 4)
        training = within(budget, iter(distinct[count:])) if budget else distinct[count:]
        return cls(corpus, distinct[:count], training, budget if budget and not options.from_base else size(training))


def size(examples: Sequence[Example]) -> int:
    return sum(len(example.ids) for example in examples)


def step_tokens(options: HardenOptions, tokens: int) -> int:
    return options.training.batch_tokens or min(2**16, max(512, tokens // 512))


def probe_tokens(options: HardenOptions, tokens: int) -> float:
    """About how many one short run of the search for a learning rate goes through."""
    step = step_tokens(options, tokens)
    trained = max(_MIN_PROBE_STEPS * step, _PROBE_SHARE * options.training.epochs * tokens)
    return min(tokens, trained + _CHECK_STEPS * step / 2)


def sampler_of(
    options: HardenOptions, pair: ModelPair, hardware: Hardware, prompts: Sequence[Example], tokens: int
) -> TextSampler:
    longest = pair.base.row_limit(options.data.max_tokens)
    return TextSampler(pair.given, prompts, tokens, longest, options.seed, as_answers=True, bfloat16=hardware.bfloat16)


class PrefixTrainer:
    """Each piece of work is done when it is first needed, and kept in `cache`."""

    def __init__(
        self,
        options: HardenOptions,
        pair: ModelPair,
        texts: HardeningRows,
        hardware: Hardware,
        cache: Cache,
        progress: Progress,
        countdown: Countdown,
    ) -> None:
        self._countdown = countdown
        self._options, self._pair, self._texts, self._hardware = options, pair, texts, hardware
        self._cache, self._progress, self._world = cache, progress, hardware.world
        self._batch_tokens = step_tokens(options, texts.tokens)

    @functools.cached_property
    def held_out(self) -> Sequence[Example]:
        """Without data of the user's, the built-in rows give only the prompts."""
        rows = self._texts.held_out
        return rows if self._options.data.sources else self._sample("held-out", rows, len(rows) * SAMPLED_ROW_TOKENS)

    @property
    def learning_rate(self) -> float | None:
        return self._cache.read("learning-rate", float)

    def start(self, count: int) -> Weights:
        base = self._pair.base.weights
        return base if self._options.from_base else Transplant(base, self._pair.given.weights, count)

    def prefix(self, count: int, *, train: bool = True) -> Checkpoint:
        """The base with this many layers of its own, rounded to the base's precision."""
        path = self._cache.path / "prefixes" / f"{count}-{'trained' if train else 'untrained'}.safetensors"
        if not self._world.broadcast(path.exists()):
            trained = self._train(count).gather() if train else {}
            if self._world.is_main:
                write_tensors(path, self._pair.as_stored(self.start(count), count, trained))
            (self._cache / "checkpoints").drop()
        elif train:
            self._countdown.skip(TRAINING, self._options.training.epochs * self._texts.tokens)
        return self._pair.with_prefix(path)

    def forget_teacher(self) -> None:
        (self._cache / "teacher").drop()

    def _train(self, count: int) -> Trainee:
        rows = range(len(self._objective.rows))
        steps = [step for epoch in range(self._options.training.epochs) for step in self._steps(rows, str(epoch))]
        rate = self._cache.once("learning-rate", float, lambda: self._search_rate(count, len(steps)))
        folder = self._cache.path / "checkpoints" / str(count)
        return self._run(count, steps, rate, f"Training {count} of {self._pair.base.architecture.depth} layers", folder)

    def _search_rate(self, count: int, steps: int) -> float:
        """Short runs, judged on training rows that they did not see. The held-out rows choose nothing here."""
        if self._options.training.learning_rate:
            return self._options.training.learning_rate
        every = self._steps(range(len(self._objective.rows)), "probe")
        checked = min(_CHECK_STEPS, len(every) // 2)
        probe = every[checked:][: max(_MIN_PROBE_STEPS, round(_PROBE_SHARE * steps))]
        check = [row for step in every[: checked or 1] for row in step]

        def loss_at(rate: float) -> float:
            try:
                trainee = self._run(count, probe, rate, f"Trying the learning rate {rate:.1g}", None)
            except DivergedError:
                return math.inf
            return mean_loss(trainee, self._objective, check)

        first, probes = (
            _FIRST_RATE * min(1, math.sqrt(512 / self._pair.base.architecture.width)),
            self._cache / "probes",
        )
        return search_rate(first, lambda rate: probes.once(f"{count}-{rate:.3g}", float, lambda: loss_at(rate)))

    def _run(self, count: int, steps: Sequence[Step], rate: float, label: str, folder: Path | None) -> Trainee:
        trainee = Trainee.of(StitchedModel.whole(self.start(count)), range(count), self._hardware)
        trainer = Trainer(trainee, self._objective, steps, Schedule(rate), folder)
        tokens = [sum(len(self._objective.rows[row]) for row in step) for step in steps]
        self._countdown.skip(TRAINING, sum(tokens[: trainer.done]))
        with self._progress.bar(label, len(steps)) as advance, self._countdown.timing(TRAINING) as count_down:
            advance(trainer.done)
            for number in range(trainer.done, len(steps)):
                trainer.run_to(number + 1, advance)
                count_down(tokens[number])
        return trainee

    def _steps(self, rows: range, name: str) -> list[Step]:
        return steps_by_tokens(self._objective.rows, rows, self._batch_tokens, f"{self._options.seed} {name}")

    @functools.cached_property
    def _objective(self) -> Objective:
        texts, tuned = self._texts, self._pair.given
        examples = list(texts.training if self._options.data.sources else ())
        if self._options.from_base:
            return NextTokenLoss([each.ids for each in examples], [each.answer_start for each in examples])
        examples += self._sample("training", texts.training, texts.tokens - size(examples))
        rows = [example.ids for example in examples]
        self._countdown.finish(SAMPLING)
        states = RowStates(self._cache.path / "teacher", rows)
        missing = [block for block in self._world.share_of(states.blocks) if not states.has(block)]
        with (
            self._progress.bar("Running the fine-tune over the text", len(missing)) as advance,
            self._countdown.timing(TEACHING) as count_down,
        ):
            for block in missing:
                some = rows[block.start : block.stop]
                states.write(block, capture_states(tuned.weights, tuned.parts, some, ["head"])["head"])
                advance(1)
                count_down(self._world.size * sum(map(len, some)))
        self._world.barrier()
        self._countdown.finish(TEACHING)
        return DistillationLoss(rows, self._pair.teacher_head, states)

    def _sample(self, name: str, prompts: Sequence[Example], tokens: int) -> list[Example]:
        if tokens < 2:
            return []
        pair = self._pair
        avoid = {row.ids for row in self.held_out} if name == "training" else set()
        sampler = sampler_of(self._options, pair, self._hardware, prompts, tokens)
        with self._countdown.timing(SAMPLING) as count_down:
            sampled = sampler.sample(self._cache / "samples" / name, self._world, self._progress, avoid, count_down)
        usable = []
        for example in sampled:
            end = next((at for at, token in enumerate(example.ids) if pair.is_lost(token)), len(example.ids))
            if end > max(1, example.answer_start):
                usable.append(Example(example.ids[:end], example.answer_start))
        return usable
