"""One run of `check`: all that the policy requires of a deployment, cheapest first, until the verdict is known."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from holdback import policy
from holdback.attacks.base_models import BaseModels, find_bases
from holdback.defences.hardened import compare_with_base, hardened_prefix, nearest
from holdback.errors import InputError
from holdback.evaluation.planning.planner import make_plan
from holdback.evaluation.verifier import run_verification
from holdback.inputs import open_victim, private_layers
from holdback.last_layer.server.audit import audit_server
from holdback.model.opening import Model
from holdback.results.assessment import Assessment, BaseStatus
from holdback.results.audit import AuditResult
from holdback.results.check import CheckResult, EarlierCheck
from holdback.results.common import ModelSummary, Versions
from holdback.results.equality import BaseEquality
from holdback.results.layers import layer_ranges
from holdback.results.plan import PlanResult
from holdback.results.storage import read_result
from holdback.results.verify import VerifyResult
from holdback.run.run import Run, latest_result
from holdback.servers.session import checked_address
from holdback.settings.audit import AuditSettings
from holdback.settings.check import CheckSettings
from holdback.settings.plan import PlanSettings
from holdback.settings.verify import VerifySettings


@dataclass
class _Evidence:
    settings: CheckSettings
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
            deployment=policy.deployment_named(self.settings.deployment),
            fingerprint=self.model.fingerprint if self.model else None,
            private_layers=self.layers,
            outputs=self.settings.outputs,
            base=self.base_status,
            is_gate=True,
        )
        return policy.assess(threat, self.runs, filter(None, [self.equality]))


def run_check(settings: CheckSettings, run: Run, earlier: EarlierCheck | None = None) -> CheckResult:
    if settings.deployment == "split":
        # Its customers run the head themselves, whatever a file that also serves `hosted` says.
        settings = replace(settings, outputs="logits")
    evidence = _Evidence(settings)
    if settings.deployment == "api":
        evidence.audit = _audit(settings, run)
        evidence.model = evidence.audit.model
    elif settings.deployment == "whole":
        evidence.model = open_victim(settings, run.progress, stream=True).summary
    else:
        _check_published(evidence, run)
    assessment = evidence.assess()
    return CheckResult(
        command=settings.command("check"),
        versions=Versions.installed(),
        not_tried=tuple(dict.fromkeys(_not_tried(evidence))),
        settings=settings,
        model=evidence.model,
        deployment=assessment.deployment,
        private_layers=evidence.layers,
        verdict=assessment.verdict,
        assessment=assessment,
        base_equality=evidence.equality,
        plan=evidence.plan,
        verification=evidence.verification,
        audit=evidence.audit,
        previous=earlier,
    )


def earlier_check(path: Path, settings: CheckSettings) -> EarlierCheck:
    result = read_result(latest_result(path))
    fix = f"Give --previous the folder of a `holdback check --deployment {settings.deployment}` run."
    if not isinstance(result, CheckResult):
        raise InputError(f"{path} holds a {result.kind} result", fix)
    if result.deployment != settings.deployment:
        raise InputError(f"{path} holds a check of the {result.deployment} deployment", fix)
    return EarlierCheck(model=result.model, date=result.date, assessment=policy.assess_check(result))


def _audit(settings: CheckSettings, run: Run) -> AuditResult:
    """The weights tell the audit the sizes that its costs rest on."""
    inner = settings.passed_to(
        AuditSettings, target=settings.url, weights=settings.model, dtype="auto", budget=settings.max_requests
    )
    return audit_server(inner, checked_address(inner.target, inner), run, settings.bases)


def _check_published(evidence: _Evidence, run: Run) -> None:
    settings = evidence.settings
    # Layers that are compared once need not stay in memory while the attacks train.
    victim = open_victim(settings, run.progress, stream=True)
    evidence.model = victim.summary
    if named := settings.private is not None or settings.plan is not None:
        evidence.layers = private_layers(settings.private, settings.plan, victim.summary)
    if settings.plan is not None and isinstance(plan := read_result(Path(settings.plan).expanduser()), PlanResult):
        evidence.plan = plan
        if not settings.base and not settings.no_relative:
            settings = replace(settings, base=plan.settings.base, other_bases=plan.settings.other_bases)
    bases = find_bases(victim, settings, (), run.progress)
    evidence.base_status = bases.status
    evidence.equality = _equality(victim, bases, evidence.layers if named else None)
    del victim, bases
    if not named and evidence.equality:
        evidence.layers = evidence.equality.private_layers
    elif not named:
        evidence.plan = make_plan(settings.passed_to(PlanSettings, seeds=PlanSettings.seeds, fit_tokens=0), run)
        if not evidence.plan.private_layers or evidence.plan.decision == "uninformative":
            raise InputError("The plan could not choose any layers", "Name them with --private.")
        evidence.layers = evidence.plan.private_layers
    if settings.keep_going or _attacks_can_decide(evidence):
        layers = None if settings.plan else layer_ranges(evidence.layers)
        inner = settings.passed_to(VerifySettings, private=layers, stop_at_leak=not settings.keep_going)
        # One folder serves every version of a model, and each resumes its own work.
        with run.part(
            evidence.model.fingerprint, replace(inner, micro_batch_tokens=2, recompute=False).command("verify")
        ):
            evidence.verification = run_verification(inner, run)


def _attacks_can_decide(evidence: _Evidence) -> bool:
    """Where all that is published is a base's, the only question left is whether that base is public."""
    so_far = evidence.assess()
    if so_far.verdict != "inconclusive":
        return False
    is_unconfirmed = any(each.check == policy.UNCONFIRMED_BASE for each in so_far.requirements)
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
    """One line for all that went untried for the same reason."""
    by_reason: dict[str, list[str]] = {}
    for line in lines:
        name, _, reason = line.partition(": ")
        by_reason.setdefault(reason, []).append(name)
    return [line for why, names in by_reason.items() for line in ([f"{', '.join(names)}: {why}"] if why else names)]


def _not_tried(evidence: _Evidence) -> Iterator[str]:
    settings = evidence.settings
    if last := evidence.verification or evidence.audit:
        # That line names a flag which only `verify` has.
        yield from _grouped(line for line in last.not_tried if "--benchmarks" not in line)
    elif settings.deployment != "whole":
        yield "training: the verdict was known before any attack had to train; --keep-going runs them all"
    if settings.url and settings.deployment != "api":
        yield f"server: in the {settings.deployment} deployment the last layer is published, so --url was not audited"
    if settings.deployment == "api":
        yield "distillation: no model was trained on the server's answers"
