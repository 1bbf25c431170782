"""Training a private prefix: the text, the teacher's answers, the learning rate, and the run itself."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from holdback.core.cache import Cache
from holdback.core.countdown import Countdown
from holdback.core.progress import Advance, Progress
from holdback.core.tensor_files import write_tensors
from holdback.data import Corpus, Example, load_corpus
from holdback.data.tokenising import count_tokens
from holdback.model.batches import Row
from holdback.model.states import capture_states
from holdback.model.stitching import StitchedModel
from holdback.model.weights import Checkpoint, Weights
from holdback.ship.harden.models import ModelPair, Transplant
from holdback.ship.harden.options import TRAIN_TOKENS, HardenOptions
from holdback.training.objectives import DistillationLoss, NextTokenLoss, Objective, RowStates
from holdback.training.queries import TextSampler, within
from holdback.training.schedule import Schedule, Step, steps_by_tokens
from holdback.training.trainee import Hardware, Trainee
from holdback.training.trainer import FACTOR, Probe, Trainer, mean_loss, search_rate

_MAX_ROWS = 1_000_000
SAMPLED_ROW_TOKENS = 128
_FIRST_RATE = 3e-4
_FIRST_RATE_WIDTH = 512
"""The search starts lower for a wider model."""
_NARROW_WIDTH = 128
"""The search starts one step higher for a model that is no wider."""
_PROBE_SHARE = 1 / 16
_MIN_PROBE_STEPS = 8
_CHECK_STEPS = 3
_MOST_TRIAL_SHARE = 1 / 4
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
        budget = options.train_tokens
        if budget is None and not options.from_base:
            budget = TRAIN_TOKENS
        longest = pair.base.row_limit(options.data.max_tokens)
        # Beyond the budget, enough rows are read that a quarter of them can be held out.
        spare_rows = 4 * options.scoring_rows
        corpus = load_corpus(
            options.data.sources,
            pair.given.tokenizer,
            rows=_MAX_ROWS if budget is None else budget // 4 + spare_rows,
            max_tokens=longest,
            seed=options.seed,
            options=options.data.reading,
            token_limit=None if budget is None else budget + spare_rows * longest,
        )
        pair.given.check_rows(example.ids for example in corpus.examples)
        pair.refuse_lost_tokens({token for example in corpus.examples for token in example.ids}, "The data")
        held_out, training = corpus.hold_out(options.scoring_rows)
        if budget is not None:
            training = within(budget, iter(training))
        # Only a fine-tune can write the text that the data lacks.
        tokens = count_tokens(training) if budget is None or options.from_base else budget
        return cls(corpus, held_out, training, tokens)


def step_tokens(options: HardenOptions, tokens: int) -> int:
    return options.training.batch_tokens or min(2**16, max(512, tokens // 512))


def probe_tokens(options: HardenOptions, tokens: int) -> float:
    """About how many a short run trains on, to try a learning rate or a prefix."""
    trained = max(_MIN_PROBE_STEPS * step_tokens(options, tokens), _PROBE_SHARE * options.training.epochs * tokens)
    return min(tokens, trained)


def has_trials(options: HardenOptions, tokens: int) -> bool:
    """Whether a short run is so much shorter than a full one that it pays to try a prefix first."""
    return probe_tokens(options, tokens) <= _MOST_TRIAL_SHARE * options.training.epochs * tokens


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
        self._options = options
        self._pair = pair
        self._texts = texts
        self._hardware = hardware
        self._world = hardware.world
        self._cache = cache
        self._progress = progress
        self._countdown = countdown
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

    @contextmanager
    def trial(self, count: int) -> Iterator[Checkpoint]:
        """The prefix after a short run. Its file lasts as long as the context."""
        steps, _ = self._short_run
        trained = self._run(count, steps, self._rate(count), f"Trying {self._share(count)}", None).gather()
        folder = self._cache / "trial"
        if self._world.is_main:
            write_tensors(folder.path / "prefix.safetensors", self._pair.as_stored(self.start(count), count, trained))
        del trained
        self._world.barrier()
        yield self._pair.with_prefix(folder.path / "prefix.safetensors")
        folder.drop()

    def forget_teacher(self) -> None:
        (self._cache / "teacher").drop()

    def _train(self, count: int) -> Trainee:
        folder = self._cache.path / "checkpoints" / str(count)
        return self._run(count, self._full_run, self._rate(count), f"Training {self._share(count)}", folder)

    def _share(self, count: int) -> str:
        return f"{count} of {self._pair.base.architecture.depth} layers"

    @functools.cached_property
    def _full_run(self) -> list[Step]:
        rows = range(len(self._objective.rows))
        return [step for epoch in range(self._options.training.epochs) for step in self._steps(rows, str(epoch))]

    @functools.cached_property
    def _short_run(self) -> tuple[list[Step], list[int]]:
        """Its steps, and training rows that it does not see."""
        every = self._steps(range(len(self._objective.rows)), "probe")
        check_steps = min(_CHECK_STEPS, len(every) // 2)
        steps = max(_MIN_PROBE_STEPS, round(_PROBE_SHARE * len(self._full_run)))
        # With one step in all, it is both trained on and judged on.
        check = [row for step in every[: max(1, check_steps)] for row in step]
        return every[check_steps : check_steps + steps], check

    def _rate(self, count: int) -> float:
        """It is searched for on the first prefix that needs one, and serves all."""
        given = self._options.training.learning_rate
        return self._cache.once("learning-rate", float, lambda: given or self._search_rate(count))

    def _search_rate(self, count: int) -> float:
        """Short runs, judged on training rows that they did not see. The held-out rows choose nothing here."""
        steps, check = self._short_run
        done = [Probe()]

        def probe(rate: float) -> Probe:
            trainee = self._trainee(count)
            trainer = Trainer(trainee, self._objective, steps, Schedule(rate))
            best = min(done, key=lambda each: each.final)
            with self._bar(f"Trying the learning rate {rate:.1g}", trainer, steps) as advance:
                return Probe.of(trainer, len(steps), lambda: mean_loss(trainee, self._objective, check), best, advance)

        def loss_at(rate: float) -> float:
            done.append((self._cache / "probes").once(f"{count}-{rate:.3g}", Probe, lambda: probe(rate)))
            return done[-1].final

        width = self._pair.base.architecture.width
        first = _FIRST_RATE * (FACTOR if width <= _NARROW_WIDTH else min(1, math.sqrt(_FIRST_RATE_WIDTH / width)))
        return search_rate(first, loss_at)

    def _run(self, count: int, steps: Sequence[Step], rate: float, label: str, folder: Path | None) -> Trainee:
        trainee = self._trainee(count)
        trainer = Trainer(trainee, self._objective, steps, Schedule(rate), folder)
        with self._bar(label, trainer, steps) as advance:
            trainer.run_to(len(steps), advance)
        return trainee

    def _trainee(self, count: int) -> Trainee:
        return Trainee.of(StitchedModel.whole(self.start(count)), range(count), self._hardware)

    @contextmanager
    def _bar(self, label: str, trainer: Trainer, steps: Sequence[Step]) -> Iterator[Advance]:
        """It counts tokens, and what it yields is to be called after each of the trainer's steps."""
        tokens = [sum(len(self._objective.rows[row]) for row in step) for step in steps]
        self._countdown.expect(TRAINING, sum(tokens))
        with self._countdown.timing(TRAINING), self._progress.bar(label, sum(tokens)) as advance:
            advance(sum(tokens[: trainer.done]))
            yield lambda _: advance(tokens[trainer.done - 1])

    def _steps(self, rows: range, name: str) -> list[Step]:
        return steps_by_tokens(self._objective.rows, rows, self._batch_tokens, f"{self._options.seed} {name}")

    @functools.cached_property
    def _objective(self) -> Objective:
        texts = self._texts
        examples = list(texts.training) if self._options.data.sources else []
        if self._options.from_base:
            return NextTokenLoss([each.ids for each in examples], [each.answer_start for each in examples])
        examples += self._sample("training", texts.training, texts.tokens - count_tokens(examples), avoid=self.held_out)
        self._countdown.finish(SAMPLING)
        rows = [example.ids for example in examples]
        return DistillationLoss(rows, self._pair.teacher_head, self._teacher_states(rows))

    def _teacher_states(self, rows: Sequence[Row]) -> RowStates:
        """The input of the fine-tune's head at each token, from which its logits follow."""
        tuned = self._pair.given
        states = RowStates(self._cache.path / "teacher", rows)
        missing = [block for block in self._world.share_of(states.blocks) if not states.has(block)]
        tokens = [self._world.size * sum(map(len, rows[block.start : block.stop])) for block in missing]
        with (
            self._countdown.timing(TEACHING),
            self._progress.bar("Running the fine-tune over the text", sum(tokens)) as advance,
        ):
            for block, block_tokens in zip(missing, tokens, strict=True):
                some = rows[block.start : block.stop]
                states.write(block, capture_states(tuned.weights, tuned.parts, some, ["head"])["head"])
                advance(block_tokens)
        self._world.barrier()
        self._countdown.finish(TEACHING)
        return states

    def _sample(
        self, name: str, prompts: Sequence[Example], tokens: int, avoid: Sequence[Example] = ()
    ) -> list[Example]:
        if tokens < 2:
            return []
        sampler = sampler_of(self._options, self._pair, self._hardware, prompts, tokens)
        cache = self._cache / "samples" / name
        with self._countdown.timing(SAMPLING):
            sampled = sampler.sample(cache, self._world, self._progress, {row.ids for row in avoid})
        usable = []
        for example in sampled:
            # A row ends before the first token that the hardened model cannot read.
            ids = tuple(itertools.takewhile(lambda token: not self._pair.is_lost(token), example.ids))
            if len(ids) > max(1, example.answer_start):
                usable.append(Example(ids, example.answer_start))
        return usable
