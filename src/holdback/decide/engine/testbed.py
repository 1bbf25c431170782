"""What every attack of a `verify` or a `sweep` is measured against: the victim, its bases, the text and the scorer."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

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
from holdback.decide.attack_results import DefenceCost
from holdback.decide.engine.inspection import Inspector
from holdback.decide.engine.queries import read_texts, resolve
from holdback.decide.verify.options import AttackOptions
from holdback.decide.verify.result import EvaluationResult, Method
from holdback.defences.defence import DEFENCES, Defence, PrivateLayers
from holdback.model.base_models import find_bases
from holdback.model.devices import choose_device, has_native_bfloat16
from holdback.model.inputs import open_victim
from holdback.training.fidelity import FidelityScorer
from holdback.training.trainee import Hardware

REVISION = 2
"""Of the code that trains and judges every attack. Raise it with each change to the numbers that it gives."""

_REVISION_KEY = "the version of holdback's attacks"
_HARMLESS_ROUNDING = 0.005
"""In nats per token. bfloat16 moves some models by far more, which would weaken every attack."""
_CALIBRATION_ROWS = 32
_BFLOAT16_HEAD = "float32 with a bfloat16 head"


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
        self.command, self.options, self.cache, self.world, self.progress = command, options, cache, world, progress
        self.preset = resolve(options)
        self._wanted = [ATTACKS[name] for name in options.attacks or default_attacks or self.preset.attacks]
        self._defence_class = DEFENCES[options.defence] if options.defence else PrivateLayers
        self._refuse_misfits()
        # Work from before revisions were stored has no entry to differ in.
        if (stored := cache.read("identity", dict[str, Any])) and stored.get(_REVISION_KEY) != REVISION:
            raise InputError(
                f"{cache.run_folder} holds a run that differs in {_REVISION_KEY}",
                "Choose another --out to attack again. A finished result there still opens with `holdback report`.",
            )
        cache.refuse_changes(self._settings_identity())
        self.victim = open_victim(options.model, options.loading.with_base(options.base), options.data, progress)
        self.texts = read_texts(self.victim, options, self.preset)
        self.bases = find_bases(self.victim, options.base, self.texts.scoring, progress)
        self.attacks, self._left_out = self._choose_attacks()
        self.inspector = Inspector(self.victim, options, cache, world, progress)

    def defence(
        self, private: tuple[int, ...], kind: type[Defence] | None = None, *, has_shell: bool = True
    ) -> Defence:
        """By default the one that the settings name."""
        kind, options = kind or self._defence_class, self.options
        strength = options.strength if kind.default_strength else None
        defence = kind(private, strength, options.seed, options.customer, has_shell)
        defence.prepare(self.victim, [example.ids for example in self.texts.for_queries[:_CALIBRATION_ROWS]])
        return defence

    def commit(self, defence: Defence) -> None:
        victim = self.victim
        self.scorer = FidelityScorer(victim, self.texts.scoring, self.world)
        self.cache.commit_to(
            {
                **self._settings_identity(),
                "the model's weights": victim.summary.fingerprint,
                "the model's config": victim.config_json,
                "the data's content": self.texts.corpus.digest,
                "the bases' weights": [base.model.summary.fingerprint for base in self.bases.usable],
                "the defence's version": defence.revision,
                "the defence's secret": defence.secret_digest(),
            }
        )
        precision = self.cache.once("precision", str, self._choose_precision)
        self.hardware = Hardware(
            self.world,
            bfloat16=precision == "bfloat16",
            recompute=self.options.training.recompute or self.world.size > 1,
            micro_batch_tokens=self.options.training.micro_batch_tokens,
            bfloat16_head=precision == _BFLOAT16_HEAD,
        )
        self._precision = precision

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
        preset, scoring = self.preset, self.texts.scoring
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
            precision=self._precision,
            processes=self.world.size,
            scoring_rows=len(scoring),
            scoring_tokens=sum(len(row) - 1 for row in scoring),
            error_rate=error_rate,
            revision=REVISION,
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
            base=", ".join(base.name for base in self.bases.usable) or None,
            victim_loss=float(self.victim_losses.sum() / self.scorer.tokens.sum()),
            frequency_divergence=frequency_divergence,
            data=self.texts.corpus.summaries,
            base_status=self.bases.status,
            ancestry=self.bases.ancestry,
        )

    def _refuse_misfits(self) -> None:
        options, defence = self.options, self._defence_class
        for attack in self._wanted:
            if attack.needs_boundary and options.deployment == "hosted":
                raise InputError(
                    f"The attack {attack.name} needs hidden states, which a hosted deployment never gives out",
                    "Use --deployment split, or leave that attack out.",
                )
        noisy_baseline = getattr(options, "baselines", False)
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
        """An attack whose base exists but cannot be opened stays in, so that its verdict is not "holds"."""
        attacks, left_out = [], []
        for kind in ATTACKS:
            if kind.needs_boundary and self.options.deployment == "hosted":
                left_out.append(f"{kind.name}: a hosted deployment gives out no hidden states")
            elif kind.base == "needed" and (reason := self.bases.none_because):
                if kind.name in self.options.attacks:
                    raise InputError(f"The attack {kind.name} has no start: {reason}", "Name one with --base.")
                left_out.append(f"{kind.name}: {reason}")
            elif self._wanted and kind not in self._wanted:
                left_out.append(f"{kind.name}: not among the chosen attacks")
            else:
                attacks.append(kind())
        return attacks, left_out

    def _settings_identity(self) -> dict[str, Any]:
        # The weights' fingerprint stands for the model's name, so a folder may be moved.
        free = ("model", "micro_batch_tokens", "recompute")
        return {
            "the command": self.command,
            _REVISION_KEY: REVISION,
            **{flag(name): value for name, value in vars(self.options.settings()).items() if name not in free},
            **{f"the version of the attack {kind.name}": kind.revision for kind in self._wanted or ATTACKS},
        }

    def _choose_precision(self) -> str:
        architecture = self.victim.architecture
        if self.preset.precision != "auto":
            return self.preset.precision
        if not has_native_bfloat16(architecture.device):
            return "float32"
        harmless = architecture.dtype == torch.bfloat16 or self.scorer.bfloat16_divergence() < _HARMLESS_ROUNDING
        return "bfloat16" if harmless else _BFLOAT16_HEAD

    def _limits(self, method: Method) -> list[str]:
        options = self.options
        limits = {
            f"a larger effort: no attack had more than {method.query_tokens:,} query tokens, or twice a baseline's "
            "compute": True,
            "log-probabilities: the victim gave text alone, and any that a server returns would help an attack": (
                options.outputs == "text"
            ),
            "other seeds: the intervals cover the scoring text, and not the luck of training": method.seeds == 1,
            f"other learning rates: all trained at {method.learning_rate or 0:g}, and another may copy far better": (
                method.learning_rate is not None
            ),
            "the paper's data: give --data twice, with Alpaca and with MMLU's auxiliary training set": (
                options.preset == "paper" and len(options.data.sources) < 2
            ),
        }
        return [limit for limit, applies in limits.items() if applies]
