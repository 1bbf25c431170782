"""What every attack of a `verify` or a `sweep` is measured against: the victim, its bases, the text and the scorer."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from holdback.attacks.attack import ATTACKS, Attack
from holdback.core.cache import Cache
from holdback.core.errors import InputError
from holdback.core.options import flag
from holdback.core.process_group import ProcessGroup
from holdback.core.progress import Progress
from holdback.core.results import Versions
from holdback.core.run import Run
from holdback.core.stats import Floats
from holdback.decide.attack_results import Conditions, DefenceCost
from holdback.decide.engine import identity
from holdback.decide.engine.identity import REVISION, Dependency
from holdback.decide.engine.inspection import Inspector
from holdback.decide.engine.queries import read_texts, resolve
from holdback.decide.verify.options import EVERYTHING, AttackOptions, SweepOptions
from holdback.decide.verify.result import EvaluationResult, Method
from holdback.defences.defence import DEFENCES, Defence, PrivateLayers
from holdback.model.base_models import BaseModel, find_bases
from holdback.model.devices import HARMLESS_ROUNDING, choose_device, has_native_bfloat16
from holdback.model.inputs import open_victim
from holdback.training.fidelity import FidelityScorer
from holdback.training.trainee import Hardware

_CALIBRATION_ROWS = 32
_PRECISION_NAMES = {"float32": "float32", "bfloat16": "bfloat16", "bfloat16-head": "float32 with a bfloat16 head"}
_OPTIONS_FREE_TO_CHANGE = ("model", "micro_batch_tokens", "recompute")
"""On resuming. The weights' fingerprint stands for the model's name, so its folder may be moved."""


@contextmanager
def open_testbed(
    command: str, options: AttackOptions, run: Run, default_attacks: tuple[str, ...] = ()
) -> Iterator["Testbed"]:
    with run.distributed(choose_device(options.loading.device)) as world:
        if options.save_replicas:
            run.folder("Saving surrogates")
        yield Testbed(command, options, default_attacks, run.cache("attacks"), world, run.progress)


class Testbed:
    """Nothing is stored before `commit`, so that bad input does not tie the folder to these settings."""

    def __init__(
        self,
        command: str,
        options: AttackOptions,
        default_attacks: tuple[str, ...],
        cache: Cache,
        world: ProcessGroup,
        progress: Progress,
    ) -> None:
        self.command = command
        self.options = options
        self.cache = cache
        self.world = world
        self.progress = progress
        self.is_split = options.deployment == "split"
        self.preset = resolve(options)
        self._wanted = [ATTACKS[name] for name in options.attacks or default_attacks or self.preset.attacks]
        self._defence_class = DEFENCES[options.defence] if options.defence else PrivateLayers
        self._refuse_misfits()
        identity.refuse_changes(cache, self._settings())
        self.victim = open_victim(options.model, options.loading.with_base(options.base), options.data, progress)
        self.texts = read_texts(self.victim, options, self.preset)
        self.bases = find_bases(self.victim, options.base, self.texts.scoring, progress)
        self.attacks, self._left_out = self._choose_attacks()
        self.inspector = Inspector(self.victim, options, cache, world, progress)

    def defence(
        self, private: tuple[int, ...], kind: type[Defence] | None = None, *, has_shell: bool = True
    ) -> Defence:
        """By default the one that the settings name."""
        kind = kind or self._defence_class
        options = self.options
        strength = options.strength if kind.default_strength else None
        defence = kind(private, strength, options.seed, options.customer, has_shell)
        defence.prepare(self.victim, [example.ids for example in self.texts.for_queries[:_CALIBRATION_ROWS]])
        return defence

    def base_key(self, base: BaseModel) -> str:
        """Its name in the cache, and in the folders of saved surrogates."""
        number = self.bases.usable.index(base) + 1
        return "relative" if number == 1 else f"relative-{number}"

    def commit(self, defence: Defence) -> None:
        """Tie the run folder to these inputs, and get ready to train."""
        self.scorer = FidelityScorer(self.victim, self.texts.scoring, self.world)
        base_fingerprints = [base.model.summary.fingerprint for base in self.bases.usable]
        inputs = [
            Dependency("model_weights", "the model's weights", self.victim.summary.fingerprint),
            Dependency("model_config", "the model's config", self.victim.config_json),
            Dependency("data_content", "the data's content", self.texts.corpus.digest),
            Dependency("base_weights", "the bases' weights", base_fingerprints),
            Dependency("defence_revision", "the defence's version", defence.revision),
            Dependency("defence_secret", "the defence's secret", defence.secret_digest()),
        ]
        identity.commit(self.cache, [*self._settings(), *inputs])
        self._precision = self.cache.once("precision", str, self._choose_precision)
        self.hardware = Hardware(
            self.world,
            bfloat16=self._precision == "bfloat16",
            recompute=self.options.training.recompute or self.world.size > 1,
            micro_batch_tokens=self.options.training.micro_batch_tokens,
            bfloat16_head=self._precision == "bfloat16-head",
        )

    @functools.cached_property
    def victim_losses(self) -> Floats:
        return np.array(self.cache.once("victim-losses", list[float], lambda: self.scorer.victim_losses().tolist()))

    def cost_of(self, defence: Defence) -> DefenceCost:
        scores = self.scorer.score_deployed(defence.deployed(self.victim.weights), defence.hand_on)
        tokens = self.scorer.tokens.sum()
        if not np.isfinite([scores.loss, scores.divergence]).all():
            raise InputError(f"Behind the defence {defence.name} the model's loss is not finite", "Lower --strength.")
        return DefenceCost(
            description=defence.description,
            divergence=max(0.0, float(scores.divergence.sum() / tokens)),
            added_loss=float((scores.loss - self.victim_losses).sum() / tokens),
            agreement=float(scores.agreement.sum() / tokens),
        )

    def method(self, query_tokens: int, sampled_tokens: int, error_rate: float) -> Method:
        preset = self.preset
        scoring = self.texts.scoring
        return Method(
            query_tokens=query_tokens,
            sampled_tokens=sampled_tokens,
            seeds=preset.seeds,
            epochs=preset.epochs,
            learning_rate=preset.learning_rate,
            weight_decay=preset.weight_decay,
            schedule=preset.schedule,
            batch_tokens=preset.tokens_per_step(query_tokens),
            batch_rows=preset.batch_rows,
            precision=_PRECISION_NAMES[self._precision],
            processes=self.world.size,
            scoring_rows=len(scoring),
            scoring_tokens=sum(len(row) - 1 for row in scoring),
            error_rate=error_rate,
            revision=REVISION,
        )

    @property
    def conditions(self) -> Conditions:
        options = self.options
        return Conditions(
            deployment="split" if self.is_split else "hosted",
            outputs=options.outputs,
            epsilon=options.epsilon,
            rates_searched=self.preset.learning_rate is None,
            is_control=getattr(options, "private", None) == EVERYTHING,
            chosen_attacks=options.attacks,
        )

    def result(self, method: Method, frequency_divergence: float, not_tried: Sequence[str] = ()) -> EvaluationResult:
        """What the results of `verify` and `sweep` share."""
        return EvaluationResult(
            kind=self.command,
            command=self.options.command(self.command),
            settings=self.options.settings(),
            versions=Versions.installed(),
            not_tried=(*not_tried, *self._left_out, *self.inspector.not_tried, *self._limits(method)),
            model=self.victim.summary,
            method=method,
            conditions=self.conditions,
            base=", ".join(base.name for base in self.bases.usable) or None,
            victim_loss=float(self.victim_losses.sum() / self.scorer.tokens.sum()),
            frequency_divergence=frequency_divergence,
            data=self.texts.corpus.summaries,
            base_status=self.bases.status,
            ancestry=self.bases.ancestry,
        )

    def _refuse_misfits(self) -> None:
        options = self.options
        defence = self._defence_class
        for attack in self._wanted:
            if attack.needs_boundary and not self.is_split:
                raise InputError(
                    f"The attack {attack.name} needs hidden states, which a hosted deployment never gives out",
                    "Use --deployment split, or leave that attack out.",
                )
        noisy_baseline = isinstance(options, SweepOptions) and options.baselines
        if defence.default_strength is None and not noisy_baseline:
            options.refuse(["strength"], "needs a --defence that has a strength, such as noise")
        if not defence.needs_customer:
            options.refuse(["customer"], "needs a --defence that tells customers apart, such as marked")
        elif not options.customer:
            raise InputError(f"The defence {defence.name} needs a customer", "Name one with --customer.")
        if options.outputs == "text" and (noisy_baseline or not defence.keeps_outputs):
            raise InputError(
                "Text cannot be sampled through a defence that changes the model's outputs",
                "Leave out --outputs text: logits give an attacker at least as much.",
            )

    def _choose_attacks(self) -> tuple[list[Attack], list[str]]:
        """The attacks to run, and why each of the others is left out.

        An attack whose base exists but cannot be opened stays in, so that its verdict is not "holds".
        """
        attacks = []
        left_out = []
        has_no_base = self.bases.status in ("none", "unknown")
        for kind in ATTACKS:
            if kind.needs_boundary and not self.is_split:
                left_out.append(f"{kind.name}: a hosted deployment gives out no hidden states")
            elif kind.base == "needed" and has_no_base:
                reason = self.bases.none_because
                if kind.name in self.options.attacks:
                    raise InputError(f"The attack {kind.name} has no start: {reason}", "Name one with --base.")
                left_out.append(f"{kind.name}: {reason}")
            elif self._wanted and kind not in self._wanted:
                left_out.append(f"{kind.name}: not among the chosen attacks")
            else:
                attacks.append(kind())
        return attacks, left_out

    def _settings(self) -> list[Dependency]:
        """What stored work depends on that is known before the model is opened."""
        dependencies = [Dependency("command", "the command", self.command)]
        for name, value in vars(self.options.settings()).items():
            if name not in _OPTIONS_FREE_TO_CHANGE:
                dependencies.append(Dependency(f"option.{name}", flag(name), value, shows_value=True))
        for kind in self._wanted or ATTACKS:
            label = f"the version of the attack {kind.name}"
            dependencies.append(Dependency(f"attack.{kind.name}", label, kind.revision))
        return dependencies

    def _choose_precision(self) -> str:
        architecture = self.victim.architecture
        if self.preset.precision != "auto":
            return self.preset.precision
        if not has_native_bfloat16(architecture.device):
            return "float32"
        # bfloat16 moves some models far, which would weaken every attack.
        if architecture.dtype == torch.bfloat16 or self.scorer.bfloat16_divergence() < HARMLESS_ROUNDING:
            return "bfloat16"
        return "bfloat16-head"

    def _limits(self, method: Method) -> list[str]:
        """What these settings leave untried."""
        limits = [
            f"a larger effort: no attack had more than {method.query_tokens:,} query tokens, or twice a baseline's "
            "compute"
        ]
        if self.options.outputs == "text":
            limits.append(
                "log-probabilities: the victim gave text alone, and any that a server returns would help an attack"
            )
        if method.seeds == 1:
            limits.append("other seeds: the intervals cover the scoring text, and not the luck of training")
        if method.learning_rate is not None:
            limits.append(
                f"other learning rates: all trained at {method.learning_rate:g}, and another may copy far better"
            )
        if self.options.preset == "paper" and len(self.options.data.sources) < 2:
            limits.append("the paper's data: give --data twice, with Alpaca and with MMLU's auxiliary training set")
        return limits
