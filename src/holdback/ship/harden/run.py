"""One run of `harden`, from the two models to the written folder."""

import math
from dataclasses import replace

import torch

from holdback.core.countdown import Countdown
from holdback.core.disk import bytes_in
from holdback.core.errors import InputError, RunError
from holdback.core.process_group import ProcessGroup
from holdback.core.results import Versions
from holdback.core.run import Run
from holdback.core.words import name_layers, parse_layers
from holdback.data import check_sources
from holdback.decide.lm_eval import RowScores, Suite
from holdback.defences.hardened import compare_with_base
from holdback.model.devices import choose_device, fast_matmul, has_native_bfloat16
from holdback.model.folders import refuse_to_overwrite
from holdback.model.internals import quiet
from holdback.model.opening import Model, open_model
from holdback.model.stitching import StitchedModel, assemble
from holdback.model.weights import Checkpoint, Weights
from holdback.ship.harden.forecast import Forecast
from holdback.ship.harden.gain import SAME_MODEL, Gain, HeldOutScorer, HeldOutScores, benchmark_gains
from holdback.ship.harden.models import ModelPair
from holdback.ship.harden.options import HardenOptions
from holdback.ship.harden.prefixes import SCORING, HardeningRows, PrefixTrainer, size
from holdback.ship.harden.result import BenchmarkGain, HardenResult, PrefixGain
from holdback.ship.harden.search import curve_prefixes, shortest_prefix
from holdback.training.fidelity import FidelityScorer
from holdback.training.trainee import Hardware

MODEL_FOLDER = "model"
_REVISION = 1
_HARMLESS_ROUNDING = 0.005
_SHAPES_TRAINING = ("from_base", "seed", "epochs", "learning_rate", "batch_tokens", "scoring_rows", "max_tokens")


def harden_model(options: HardenOptions, run: Run) -> HardenResult:
    check_sources(options.data.sources, options.data.reading)
    with run.distributed(choose_device(options.loading.device)) as world:
        return _Hardening(options, run, world).result()


class _Hardening:
    def __init__(self, options: HardenOptions, run: Run, world: ProcessGroup) -> None:
        self._options, self._world, self._progress = options, world, run.progress
        self._target, self._root = run.folder("harden") / MODEL_FOLDER, run.cache("hardening")
        self._check_target(None)
        self._pair = pair = ModelPair(options, run.progress)
        self._depth = pair.base.architecture.depth
        self._fixed = None if options.private is None else _prefix_length(options.private, self._depth)
        if self._depth < 2 and self._fixed is None:
            raise InputError(f"{options.model} has one layer, so none would be left to publish", "Deploy it as `api`.")
        self._texts = texts = HardeningRows.read(options, pair)
        self._suite = Suite.of(options.benchmarks)
        models = [
            (model.summary.fingerprint, model.config_json, model.summary.dtype) for model in (pair.given, pair.base)
        ]
        flags = [options.flags()[name] for name in (*_SHAPES_TRAINING, "precision")]
        self._cache = self._root.keyed(_REVISION, models, texts.corpus.digest, texts.tokens, flags)
        self._check_target(self._identity)

        lowered = self._cache.once("bfloat16", bool, self._suits_bfloat16)
        head = options.training.precision == "auto" and has_native_bfloat16(world.device)
        self._hardware = Hardware(world, lowered, options.training.recompute, options.training.micro_batch_tokens, head)
        self._countdown = self._announce()
        self._trainer = PrefixTrainer(options, pair, texts, self._hardware, self._cache, run.progress, self._countdown)
        teacher = (pair.tuned.weights, pair.teacher_head) if pair.tuned else None
        self._scorer = HeldOutScorer(self._trainer.held_out, teacher, world, self._cache / "scores")
        self._gain = self._measure_gain()
        self._trained: dict[int, tuple[PrefixGain, Checkpoint]] = {}

    def result(self) -> HardenResult:
        options, pair, gain, texts = self._options, self._pair, self._gain, self._texts
        count = self._fixed or shortest_prefix(self._depth, lambda n: (self._train(n).gain_kept or 0) >= options.keep)
        chosen = self._train(count) if count else None
        for layers in curve_prefixes(self._depth) if options.curve else ():
            self._train(layers)
        counts = {*self._trained, *(max(1, self._depth * quarters // 4) for quarters in (1, 2, 3))}
        untrained = [] if options.from_base else [self._untrained(layers)[0] for layers in sorted(counts)]
        hardened = self._write(count) if count else None
        self._trainer.forget_teacher()
        rate = self._trainer.learning_rate
        return HardenResult(
            command=options.command("harden"),
            versions=Versions.installed(),
            not_tried=self._not_tried(),
            settings=options.settings(),
            model=pair.given.summary,
            base=pair.base.summary,
            hardened=hardened.summary if hardened else None,
            equality=compare_with_base(hardened, pair.base, range(count)) if hardened and count else None,
            private_layers=tuple(range(count)) if count else None,
            gain_kept=chosen.gain_kept if chosen else None,
            gain_kept_interval=chosen.interval if chosen else None,
            measure=gain.measure,
            scored_tokens=gain.tokens,
            base_loss=gain.loss(gain.base),
            tuned_loss=gain.loss(gain.tuned) if gain.tuned else None,
            scoring_rows=len(gain.examples),
            curve=tuple(self._trained[layers][0] for layers in sorted(self._trained)),
            untrained_curve=tuple(untrained),
            learning_rate=rate,
            training_tokens=texts.tokens if rate else 0,
            sampled_tokens=texts.tokens - size(texts.training if options.data.sources else ()) if rate else 0,
            precision="bfloat16" if self._hardware.bfloat16 else "float32",
            left_behind=tuple(pair.left_behind()),
            benchmarks=self._benchmarks(hardened) if hardened else (),
            data=texts.corpus.summaries,
        )

    @property
    def _identity(self) -> str:
        return f"{self._cache.path.name} {self._fixed or self._options.keep}"

    def _check_target(self, identity: str | None) -> None:
        """A model that this very run wrote before it was stopped is kept. Any other is in the way."""
        written = self._root.read("written", str)
        if written is None or identity not in (None, written):
            refuse_to_overwrite(self._target)

    def _suits_bfloat16(self) -> bool:
        precision, model = self._options.training.precision, self._pair.given
        if precision != "auto" or not has_native_bfloat16(self._world.device):
            return precision == "bfloat16"
        rows = [example.ids[:128] for example in self._texts.training[:4]]
        return FidelityScorer(model, rows, self._world).bfloat16_divergence() < _HARMLESS_ROUNDING

    def _announce(self) -> Countdown:
        """Say what the run will take, or refuse it if the disk cannot hold it."""
        forecast = Forecast(self._options, self._pair, self._texts, self._hardware, self._fixed)
        if not self._target.exists():
            forecast.require_room(self._target.parent, bytes_in(self._cache.path))
        self._progress.note(forecast.sentence(self._target.parent))
        return Countdown(forecast.longest.work, self._progress, at_most=self._fixed is None)

    def _score(self, name: str, weights: Weights) -> HeldOutScores:
        tokens = size(self._scorer.examples)
        if self._scorer.has_scored(name):
            self._countdown.skip(SCORING, tokens)
            return self._scorer.score(name, weights)
        with self._countdown.timing(SCORING) as advance:
            scores = self._scorer.score(name, weights)
            advance(tokens)
        return scores

    def _measure_gain(self) -> Gain:
        pair, scorer = self._pair, self._scorer
        self._progress.note(f"Scoring {len(scorer.examples):,} held-out rows")
        base = self._score("base", pair.base.weights)
        tuned = self._score("tuned", pair.tuned.weights) if pair.tuned else None
        if tuned is None and self._fixed is None:
            # The search needs a gain to keep a share of.
            tuned = self._score("every-layer", self._trainer.prefix(self._depth))
            if sum(tuned.answers.loss) >= sum(base.answers.loss):
                raise RunError(
                    "Training every layer on this data does not lower the held-out loss, so there is no gain to keep",
                    "Give --data more rows, or name the layers with --private.",
                )
        return Gain(scorer.examples, base, tuned, sampled=not self._options.data.sources)

    def _untrained(self, count: int) -> tuple[PrefixGain, float]:
        scores = self._score(f"{count}-untrained", self._trainer.start(count))
        return self._gain.of_prefix(count, scores), self._gain.divergence(scores)

    def _train(self, count: int) -> PrefixGain:
        """The fine-tune's own layers are kept where they are all of it, or where training moved them further off."""
        if count not in self._trained:
            start = math.inf if self._options.from_base else self._untrained(count)[1]
            for train in (True, False)[start < SAME_MODEL :]:
                weights = self._trainer.prefix(count, train=train)
                scores = self._score(f"{count}-{'trained' if train else 'rounded'}", weights)
                if self._gain.divergence(scores) <= start:
                    break
            self._trained[count] = (point := self._gain.of_prefix(count, scores), weights)
            if point.gain_kept is not None:
                self._progress.note(
                    f"With {name_layers(range(count))} private, {point.gain_kept:.1%} of the gain is kept"
                )
        return self._trained[count][0]

    def _write(self, count: int) -> Model:
        weights, world, options = self._trained[count][1], self._world, self._pair.base.options
        if world.is_main and not self._target.exists():
            self._progress.note(f"Writing {self._target}")
            self._root.write("written", self._identity)
            self._pair.write(weights, count, self._target, self._options.shard_mib * 2**20)
        world.barrier()
        written = open_model(str(self._target), replace(options, tokenizer=None))
        if written.summary.fingerprint != weights.files.digest():
            refuse_to_overwrite(self._target)
        return written

    def _benchmarks(self, hardened: Model) -> tuple[BenchmarkGain, ...]:
        if (suite := self._suite) is None:
            return ()

        def score(model: Model) -> RowScores:
            self._progress.note(f"Running the benchmarks on {model.source.name}")
            network = assemble(StitchedModel.whole(model.weights)).to(self._world.device)
            cache = (self._cache / "benchmarks").keyed(model.summary.fingerprint)
            with torch.no_grad(), fast_matmul(self._world.device), quiet():
                return suite.score(network, model.tokenizer, world=self._world, cache=cache)

        pair = self._pair
        return tuple(benchmark_gains(score(pair.base), score(pair.tuned) if pair.tuned else None, score(hardened)))

    def _not_tried(self) -> tuple[str, ...]:
        benchmarks = self._suite.not_tried if self._suite else ["none were asked for with --benchmarks"]
        return (
            "attacks: a customer who gets hidden states can copy the private layers; `holdback verify` measures that",
            "other text: the gain was measured only on rows like those that were trained on",
            *(f"benchmarks: {sentence}" for sentence in benchmarks),
        )


def _prefix_length(private: str, depth: int) -> int:
    layers = parse_layers(private, depth)
    if not layers or layers != tuple(range(len(layers))):
        raise InputError(
            f"--private gives {name_layers(layers)}, and only the first layers of a model can be served privately",
            f"Give a prefix, such as --private 0-{max(layers, default=1)}, or leave it out to search for one.",
        )
    return len(layers)
