"""One run of `check`: all that the policy requires of a deployment, cheapest first, until the verdict is known."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from holdback.auditing.options import AuditOptions
from holdback.auditing.result import AuditResult
from holdback.auditing.server.run import audit_server
from holdback.auditing.server.session import checked_address
from holdback.core.ancestry import BaseStatus
from holdback.core.errors import InputError
from holdback.core.options import Options
from holdback.core.results import ModelSummary, Versions, read_result
from holdback.core.run import Run, latest_result
from holdback.core.words import layer_ranges
from holdback.decide import policy
from holdback.decide.assessment import Assessment, deployment_named
from holdback.decide.check.options import CheckOptions
from holdback.decide.check.result import CheckResult, EarlierCheck
from holdback.decide.plan.options import PlanOptions
from holdback.decide.plan.result import PlanResult, private_layers, read_plan
from holdback.decide.plan.run import make_plan
from holdback.decide.verify.options import VerifyOptions
from holdback.decide.verify.result import VerifyResult
from holdback.decide.verify.run import run_verification
from holdback.defences.hardened import compare_with_base, hardened_prefix, nearest
from holdback.defences.records import BaseEquality
from holdback.model.base_models import BaseModels, find_bases
from holdback.model.inputs import open_victim
from holdback.model.opening import Model

Inner = TypeVar("Inner", bound=Options)


@dataclass
class _Evidence:
    options: CheckOptions
    model: ModelSummary | None = None
    layers: tuple[int, ...] = ()
    base_status: BaseStatus = "unknown"
    equality: BaseEquality | None = None
    plan: PlanResult | None = None
    verification: VerifyResult | None = None
    audit: AuditResult | None = None

    @property
    def runs(self) -> list[PlanResult | VerifyResult | AuditResult]:
        return [run for run in (self.plan, self.verification, self.audit) if run]

    def assess(self) -> Assessment:
        threat = policy.ThreatModel(
            deployment=deployment_named(self.options.deployment),
            fingerprint=self.model.fingerprint if self.model else None,
            private_layers=self.layers,
            outputs=self.options.outputs,
            base=self.base_status,
            is_gate=True,
        )
        return policy.assess(threat, self.runs, filter(None, [self.equality]))


def run_check(options: CheckOptions, run: Run, earlier: EarlierCheck | None = None) -> CheckResult:
    if options.deployment == "split":
        # Its customers run the head themselves, whatever a file that also serves `hosted` says.
        options = replace(options, outputs="logits")
    evidence = _Evidence(options)
    if options.deployment == "api":
        evidence.audit = _audit(options, run)
        evidence.model = evidence.audit.model
    elif options.deployment == "whole":
        evidence.model = open_victim(
            options.model, replace(options.loading.with_base(options.base), stream=True), options.data, run.progress
        ).summary
    else:
        _check_published(evidence, run)
    assessment = evidence.assess()
    return CheckResult(
        command=options.command("check"),
        versions=Versions.installed(),
        not_tried=tuple(dict.fromkeys(_not_tried(evidence))),
        settings=options.settings(),
        model=evidence.model,
        deployment=assessment.deployment,
        private_layers=evidence.layers,
        outputs=options.outputs,
        verdict=assessment.verdict,
        assessment=assessment,
        base_equality=evidence.equality,
        plan=evidence.plan,
        verification=evidence.verification,
        audit=evidence.audit,
        previous=earlier,
    )


def earlier_check(path: Path, options: CheckOptions) -> EarlierCheck:
    fix = f"Give --previous the folder of a `holdback check --deployment {options.deployment}` run."
    result = read_result(latest_result(path), CheckResult, fix=fix)
    if result.deployment != options.deployment:
        raise InputError(f"{path} holds a check of the {result.deployment} deployment", fix)
    return EarlierCheck(model=result.model, date=result.date, assessment=policy.assess_check(result))


def _inner(options: CheckOptions, kind: type[Inner], **given: Any) -> Inner:
    """The options of a run inside the check: those that both have, and `given`."""
    return kind.of({"model": options.model, **options.changed(), **given})


def _audit(options: CheckOptions, run: Run) -> AuditResult:
    """The weights tell the audit the sizes that its costs rest on."""
    inner = _inner(
        options, AuditOptions, target=options.url, weights=options.model, dtype="auto", budget=options.max_requests
    )
    return audit_server(inner, checked_address(inner.target, inner.server), run, options.base.names)


def _check_published(evidence: _Evidence, run: Run) -> None:
    options = evidence.options
    # Layers that are compared once need not stay in memory while the attacks train.
    victim = open_victim(
        options.model, replace(options.loading.with_base(options.base), stream=True), options.data, run.progress
    )
    evidence.model = victim.summary
    if named := options.private is not None or options.plan is not None:
        evidence.layers = private_layers(options.private, options.plan, victim.summary)
    if options.plan is not None:
        evidence.plan = read_plan(options.plan)
        if not options.base.names and not options.base.none:
            options = options.with_flags(base=evidence.plan.settings.base)
    bases = find_bases(victim, options.base, (), run.progress)
    evidence.base_status = bases.status
    evidence.equality = _equality(victim, bases, evidence.layers if named else None)
    del victim, bases
    if not named and evidence.equality:
        evidence.layers = evidence.equality.private_layers
    elif not named:
        evidence.plan = make_plan(
            _inner(options, PlanOptions, seeds=PlanOptions.offered()["seeds"].default, fit_tokens=0), run
        )
        if not evidence.plan.private_layers or evidence.plan.decision == "uninformative":
            raise InputError("The plan could not choose any layers", "Name them with --private.")
        evidence.layers = evidence.plan.private_layers
    if options.keep_going or _attacks_can_decide(evidence):
        layers = None if options.plan else layer_ranges(evidence.layers)
        inner = _inner(options, VerifyOptions, private=layers, stop_at_leak=not options.keep_going)
        # One folder serves every version of a model, and each resumes its own work.
        with run.part(
            evidence.model.fingerprint, inner.with_flags(micro_batch_tokens=2, recompute=False).command("verify")
        ):
            evidence.verification = run_verification(inner, run)


def _attacks_can_decide(evidence: _Evidence) -> bool:
    """Where all that is published is a base's, the only question left is whether that base is public."""
    so_far = evidence.assess()
    if so_far.verdict != "inconclusive":
        return False
    is_unconfirmed = any(each.check == "unconfirmed-base" for each in so_far.requirements)
    is_the_base = evidence.equality is not None and evidence.equality.equal
    return not (is_unconfirmed and is_the_base and so_far.deployment == "hosted")


def _equality(victim: Model, bases: BaseModels, layers: tuple[int, ...] | None) -> BaseEquality | None:
    """Without `layers`, behind a hardened prefix."""
    if layers is not None:
        return nearest(compare_with_base(victim, base.model, layers) for base in bases.usable)
    # Once the owner has said what is public, a prefix that another base leaves would only end in doubt.
    given = any(base.model.ancestor.named_by == "owner" for base in bases.usable)
    return nearest(hardened_prefix(victim, base.model) for base in bases.usable if base.is_public or not given)


def _grouped(lines: Iterable[str]) -> list[str]:
    """One line for all that went untried for the same reason. Each is given as "name: reason"."""
    names_by_reason: dict[str, list[str]] = {}
    for line in lines:
        name, _, reason = line.partition(": ")
        # Only `verify` can run benchmarks.
        if name != "benchmarks":
            names_by_reason.setdefault(reason, []).append(name)
    return [f"{', '.join(names)}: {reason}" for reason, names in names_by_reason.items()]


def _not_tried(evidence: _Evidence) -> Iterator[str]:
    options = evidence.options
    if evidence.verification:
        yield from _grouped(evidence.verification.not_tried)
    elif evidence.audit:
        yield from evidence.audit.not_tried
    elif options.deployment != "whole":
        yield "training: the verdict was known before any attack had to train; --keep-going runs them all"
    if options.url and options.deployment != "api":
        yield f"server: in the {options.deployment} deployment the last layer is published, so --url was not audited"
    if options.deployment == "api":
        yield "distillation: no model was trained on the server's answers"
