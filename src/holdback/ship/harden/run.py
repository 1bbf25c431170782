"""One run of `harden`, from the two models to the written folder."""

from dataclasses import dataclass, replace

import torch

from holdback.core.cache import Cache
from holdback.core.countdown import Countdown
from holdback.core.disk import bytes_in
from holdback.core.errors import InputError, RunError
from holdback.core.process_group import ProcessGroup
from holdback.core.results import Versions
from holdback.core.run import Run
from holdback.core.words import name_layers, parse_layers
from holdback.data import check_sources
from holdback.data.tokenising import count_tokens
from holdback.decide.lm_eval import RowScores, Suite
from holdback.decide.step_times import StepTimes
from holdback.defences.hardened import compare_with_base
from holdback.model.devices import HARMLESS_ROUNDING, choose_device, fast_matmul, has_native_bfloat16
from holdback.model.folders import refuse_to_overwrite
from holdback.model.internals import quiet
from holdback.model.opening import Model, open_model
from holdback.model.stitching import StitchedModel, assemble
from holdback.model.weights import Checkpoint, Weights
from holdback.ship.harden.forecast import Forecast
from holdback.ship.harden.gain import SAME_MODEL, Gain, HeldOutScorer, HeldOutScores, benchmark_gains
from holdback.ship.harden.models import ModelPair
from holdback.ship.harden.options import HardenOptions
from holdback.ship.harden.prefixes import SCORING, HardeningRows, PrefixTrainer, has_trials
from holdback.ship.harden.result import BenchmarkGain, HardenResult, PrefixGain
from holdback.ship.harden.search import GuidedSearch, curve_prefixes, quarter_prefixes, shortest_prefix
from holdback.training.fidelity import FidelityScorer
from holdback.training.trainee import Hardware

MODEL_FOLDER = "model"
_REVISION = 3
_SHAPES_TRAINING = ("from_base", "seed", "epochs", "learning_rate", "batch_tokens", "scoring_rows", "max_tokens")


def harden_model(options: HardenOptions, run: Run) -> HardenResult:
    check_sources(options.data.sources, options.data.reading)
    with run.distributed(choose_device(options.loading.device)) as world:
        return _Hardening(options, run, world).result()


@dataclass(frozen=True)
class _Prefix:
    """The base with first layers of its own, and what that keeps."""

    weights: Checkpoint
    gain: PrefixGain

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(range(self.gain.layers))


class _Hardening:
    """Opens the models and the data, and measures the gain. `result` then chooses a prefix and writes the model."""

    def __init__(self, options: HardenOptions, run: Run, world: ProcessGroup) -> None:
        self._options = options
        self._world = world
        self._progress = run.progress
        self._target = run.folder("harden") / MODEL_FOLDER
        self._root = run.cache("hardening")
        if self._written_by() is None:
            refuse_to_overwrite(self._target)

        self._pair = ModelPair(options, run.progress)
        self._depth = self._pair.base.architecture.depth
        self._fixed = None if options.private is None else _prefix_length(options.private, self._depth)
        if self._depth < 2 and self._fixed is None:
            raise InputError(f"{options.model} has one layer, so none would be left to publish", "Deploy it as `api`.")
        self._texts = HardeningRows.read(options, self._pair)
        self._suite = Suite.of(options.benchmarks)
        self._cache = self._cache_for_these_inputs()
        # A model that this very run wrote before it was stopped is kept. Any other is in the way.
        if self._written_by() != self._identity:
            refuse_to_overwrite(self._target)

        self._hardware = self._choose_hardware()
        self._countdown = self._announce()
        self._trainer = PrefixTrainer(
            options, self._pair, self._texts, self._hardware, self._cache, run.progress, self._countdown
        )
        teacher = (self._pair.tuned.weights, self._pair.teacher_head) if self._pair.tuned else None
        self._scorer = HeldOutScorer(self._trainer.held_out, teacher, world, self._cache / "scores")
        self._gain = self._measure_gain()
        self._prefixes: dict[int, _Prefix] = {}
        self._trials: dict[int, PrefixGain] = {}

    def result(self) -> HardenResult:
        count = self._fixed or self._search()
        chosen = self._prefix(count) if count else None
        if self._options.curve:
            for layers in curve_prefixes(self._depth):
                self._prefix(layers)
        untrained_curve = self._untrained_curve()

        hardened = None
        equality = None
        if chosen is not None:
            hardened = self._write(chosen)
            equality = compare_with_base(hardened, self._pair.base, chosen.layers)
        self._trainer.forget_teacher()

        gain = self._gain
        was_trained = self._trainer.learning_rate is not None
        given_tokens = count_tokens(self._texts.training) if self._options.data.sources else 0
        return HardenResult(
            command=self._options.command("harden"),
            versions=Versions.installed(),
            not_tried=self._not_tried(count),
            settings=self._options.settings(),
            model=self._pair.given.summary,
            base=self._pair.base.summary,
            hardened=hardened.summary if hardened else None,
            equality=equality,
            private_layers=chosen.layers if chosen else None,
            gain_kept=chosen.gain.gain_kept if chosen else None,
            gain_kept_interval=chosen.gain.interval if chosen else None,
            measure=gain.measure,
            scored_tokens=gain.tokens,
            base_loss=gain.loss(gain.base),
            tuned_loss=gain.loss(gain.tuned) if gain.tuned else None,
            scoring_rows=len(gain.examples),
            curve=tuple(self._prefixes[layers].gain for layers in sorted(self._prefixes)),
            trials=tuple(self._trials[layers] for layers in sorted(self._trials)),
            untrained_curve=untrained_curve,
            learning_rate=self._trainer.learning_rate,
            training_tokens=self._texts.tokens if was_trained else 0,
            sampled_tokens=self._texts.tokens - given_tokens if was_trained else 0,
            precision="bfloat16" if self._hardware.bfloat16 else "float32",
            left_behind=tuple(self._pair.left_behind()),
            benchmarks=self._benchmarks(hardened) if hardened else (),
            data=self._texts.corpus.summaries,
        )

    def _cache_for_these_inputs(self) -> Cache:
        models = []
        for model in (self._pair.given, self._pair.base):
            models.append((model.summary.fingerprint, model.config_json, model.summary.dtype))
        flags = [self._options.flags()[name] for name in (*_SHAPES_TRAINING, "precision")]
        return self._root.keyed(_REVISION, models, self._texts.corpus.digest, self._texts.tokens, flags)

    @property
    def _identity(self) -> str:
        """All that decides the written model: the inputs, and how the prefix is chosen."""
        return f"{self._cache.path.name} {self._fixed or self._options.keep}"

    def _written_by(self) -> str | None:
        """The identity of the run that last began to write a model into this folder."""
        return self._root.read("written", str)

    def _choose_hardware(self) -> Hardware:
        training = self._options.training
        layers_in_bfloat16 = self._cache.once("bfloat16", bool, self._suits_bfloat16)
        head_in_bfloat16 = training.precision == "auto" and has_native_bfloat16(self._world.device)
        return Hardware(
            self._world, layers_in_bfloat16, training.recompute, training.micro_batch_tokens, head_in_bfloat16
        )

    def _suits_bfloat16(self) -> bool:
        precision = self._options.training.precision
        if precision != "auto" or not has_native_bfloat16(self._world.device):
            return precision == "bfloat16"
        rows = [example.ids[:128] for example in self._texts.training[:4]]
        return FidelityScorer(self._pair.given, rows, self._world).bfloat16_divergence() < HARMLESS_ROUNDING

    def _announce(self) -> Countdown:
        """Say what the run will take, or refuse it if the disk cannot hold it."""
        base = self._pair.base
        if self._progress.shown:
            times = StepTimes.of(base.weights, self._hardware)
        else:
            times = StepTimes.from_matrix_rate(base.architecture, self._hardware)
        forecast = Forecast(self._options, self._pair, self._texts, self._hardware, times, self._fixed)
        if not self._target.exists():
            forecast.require_room(self._target.parent, bytes_in(self._cache.path))
        self._progress.note(forecast.sentence(self._target.parent))
        return Countdown(forecast.usual.work, self._progress)

    def _score(self, name: str, weights: Weights) -> HeldOutScores:
        tokens = count_tokens(self._scorer.examples)
        if self._scorer.has_scored(name):
            self._countdown.skip(SCORING, tokens)
            return self._scorer.score(name, weights)
        with self._countdown.timing(SCORING) as advance:
            scores = self._scorer.score(name, weights)
            advance(tokens)
        return scores

    def _measure_gain(self) -> Gain:
        pair = self._pair
        self._progress.note(f"Scoring {len(self._scorer.examples):,} held-out rows")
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
        return Gain(self._scorer.examples, base, tuned, sampled=not self._options.data.sources)

    def _search(self) -> int | None:
        keep = self._options.keep
        if has_trials(self._options, self._texts.tokens):
            return GuidedSearch(self._depth, keep, self._kept_in_trial, self._kept_in_full).shortest()
        return shortest_prefix(self._depth, lambda count: self._kept_in_full(count) >= keep)

    def _kept_in_full(self, count: int) -> float:
        return self._prefix(count).gain.gain_kept or 0.0

    def _kept_in_trial(self, count: int) -> float:
        """The fine-tune's own layers need no trial if they are enough, and count if the trial ends behind them."""
        untrained = 0.0
        if not self._options.from_base:
            scores = self._score_untrained(count)
            untrained = self._gain.of_prefix(count, scores).gain_kept or 0.0
            if untrained >= self._options.keep or self._gain.divergence(scores) < SAME_MODEL:
                return untrained
        if count not in self._trials:
            self._trials[count] = (self._cache / "trials").once(str(count), PrefixGain, lambda: self._try(count))
        return max(untrained, self._trials[count].gain_kept or 0.0)

    def _try(self, count: int) -> PrefixGain:
        with self._trainer.trial(count) as weights:
            gain = self._gain.of_prefix(count, self._score(f"{count}-trial", weights))
        if gain.gain_kept is not None:
            self._progress.note(f"A short trial with {name_layers(range(count))} private keeps {gain.gain_kept:.1%}")
        return gain

    def _prefix(self, count: int) -> _Prefix:
        """Each length is trained once."""
        if count not in self._prefixes:
            weights, scores = self._best_layers(count)
            gain = self._gain.of_prefix(count, scores)
            self._prefixes[count] = _Prefix(weights, gain)
            if gain.gain_kept is not None:
                layers = name_layers(range(count))
                self._progress.note(f"With {layers} private, {gain.gain_kept:.1%} of the gain is kept")
        return self._prefixes[count]

    def _best_layers(self, count: int) -> tuple[Checkpoint, HeldOutScores]:
        """The fine-tune's own layers are kept where they are all of it, or where training moved them further off."""
        if self._options.from_base:
            return self._trained_layers(count)
        before = self._gain.divergence(self._score_untrained(count))
        if before >= SAME_MODEL:
            weights, scores = self._trained_layers(count)
            if self._gain.divergence(scores) <= before:
                return weights, scores
        weights = self._trainer.prefix(count, train=False)
        return weights, self._score(f"{count}-rounded", weights)

    def _trained_layers(self, count: int) -> tuple[Checkpoint, HeldOutScores]:
        weights = self._trainer.prefix(count)
        return weights, self._score(f"{count}-trained", weights)

    def _score_untrained(self, count: int) -> HeldOutScores:
        return self._score(f"{count}-untrained", self._trainer.start(count))

    def _untrained_curve(self) -> tuple[PrefixGain, ...]:
        """What the fine-tune's own first layers keep, at each length that was tried and at each quarter."""
        if self._options.from_base:
            return ()
        counts = sorted({*self._prefixes, *self._trials, *quarter_prefixes(self._depth)})
        return tuple(self._gain.of_prefix(count, self._score_untrained(count)) for count in counts)

    def _write(self, prefix: _Prefix) -> Model:
        """Returns the model as it is read back from its files."""
        if self._world.is_main and not self._target.exists():
            self._progress.note(f"Writing {self._target}")
            self._root.write("written", self._identity)
            self._pair.write(prefix.weights, len(prefix.layers), self._target, self._options.shard_mib * 2**20)
        self._world.barrier()
        written = open_model(str(self._target), replace(self._pair.base.options, tokenizer=None))
        if written.summary.fingerprint != prefix.weights.files.digest():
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

        base = score(self._pair.base)
        tuned = score(self._pair.tuned) if self._pair.tuned else None
        return tuple(benchmark_gains(base, tuned, score(hardened)))

    def _not_tried(self, chosen: int | None) -> tuple[str, ...]:
        shorter = []
        if chosen and chosen - 1 in self._trials and chosen - 1 not in self._prefixes:
            shorter.append("a shorter prefix in full: a short trial put it below --keep; --private trains any")
        benchmarks = self._suite.not_tried if self._suite else ["none were asked for with --benchmarks"]
        return (
            "attacks: a customer who gets hidden states can copy the private layers; `holdback verify` measures that",
            "other text: the gain was measured only on rows like those that were trained on",
            *shorter,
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
