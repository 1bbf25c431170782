"""One run of `check`: all that the policy requires of a deployment, cheapest first, until the verdict is known."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from holdback.auditing.options import AuditOptions
from holdback.auditing.result import AuditResult
from holdback.auditing.server.run import audit_server
from holdback.auditing.server.session import checked_address
from holdback.core.ancestry import BaseStatus
from holdback.core.errors import HoldbackError, InputError
from holdback.core.options import Options
from holdback.core.results import ModelSummary, Versions, read_result
from holdback.core.run import Run, is_main_process, latest_result
from holdback.core.words import layer_ranges
from holdback.decide import policy
from holdback.decide.assessment import AllowedTokens, Assessment, Requirement, deployment_named
from holdback.decide.check.limits import as_enforced, read_allowance
from holdback.decide.check.options import CheckOptions
from holdback.decide.check.result import CheckResult, EarlierCheck
from holdback.decide.distillation.result import HALF, Distillation
from holdback.decide.distillation.result import NAME as DISTIL
from holdback.decide.engine.queries import DEFAULT_BUDGET
from holdback.decide.plan.options import PlanOptions
from holdback.decide.plan.result import PlanResult, inherited_flags, private_layers, read_plan
from holdback.decide.plan.run import make_plan
from holdback.decide.pricing import GOOD_COPY, NO_STUDENT, Pricing, choose_student
from holdback.decide.verify.options import VerifyOptions
from holdback.decide.verify.result import VerifyResult
from holdback.decide.verify.run import run_verification
from holdback.defences.hardened import compare_with_base, hardened_prefix, nearest
from holdback.defences.records import BaseEquality
from holdback.guarding.secret_files import find_secret
from holdback.model.base_models import BaseModels, find_bases
from holdback.model.inputs import open_victim
from holdback.model.opening import Model
from holdback.trace.marks.patterns import Secret
from holdback.trace.marks.run import is_stamped, result_beside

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
    allowance: AllowedTokens | None = None
    distillation: Distillation | None = None
    not_priced: str | None = None
    is_marked: bool = False
    marked_for: str | None = None
    has_secret: bool = False

    @property
    def runs(self) -> list[PlanResult | VerifyResult | AuditResult]:
        return [run for run in (self.plan, self.verification, self.audit) if run]

    @property
    def threat(self) -> policy.ThreatModel:
        return policy.ThreatModel(
            deployment=deployment_named(self.options.deployment),
            fingerprint=self.model.fingerprint if self.model else None,
            private_layers=self.layers,
            outputs=self.options.outputs,
            base=self.base_status,
            is_gate=True,
            allowance=self.allowance,
        )

    def assess(self, *, beyond_answers: bool = False) -> Assessment:
        threat = replace(self.threat, beyond_answers=beyond_answers)
        return policy.assess(threat, self.runs, filter(None, [self.equality]), filter(None, [self.distillation]))

    def price(self) -> Requirement:
        return next(each for each in self.assess().requirements if each.kind == "answers")


def run_check(
    options: CheckOptions,
    run: Run,
    earlier: EarlierCheck | None = None,
    key: str | None = None,
    served: Callable[[Model], Model] | None = None,
) -> CheckResult:
    """`key` is the one to call the server with, in place of that in the environment.

    `served` gives the model whose answers the customer gets, if that is not the owner's as it is.
    """
    if options.deployment == "split":
        # Its customers run the head themselves, whatever a file that also serves `hosted` says.
        options = replace(options, outputs="logits")
    evidence = _Evidence(options)
    if options.deployment == "whole":
        _check_weights(evidence, run)
    else:
        evidence.allowance = read_allowance(options.keys, options.usage)
        if served:
            evidence.allowance = replace(evidence.allowance, has_adapters=False)
        if options.plan is not None:
            plan = read_plan(options.plan)
            evidence.options = options.with_flags(**inherited_flags(plan, options))
            evidence.plan = _as_evidence(plan, evidence.options)
            if served:
                evidence.plan = replace(evidence.plan, distillation=None, price=None)
        if options.deployment == "api":
            _check_server(evidence, run, key)
        else:
            _check_published(evidence, run)
        # Under torchrun the first process writes the result, and trains the students alone.
        if is_main_process():
            _check_price(evidence, run, served)
            if served and evidence.price().verdict == "holds":
                _check_price_without_adapter(evidence, run)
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
        allowance=evidence.allowance,
        distillation=evidence.distillation,
        not_priced=evidence.not_priced,
        is_marked=evidence.is_marked,
        marked_for=evidence.marked_for,
        has_secret=evidence.has_secret,
        previous=earlier,
    )


def earlier_check(path: Path, options: CheckOptions) -> EarlierCheck:
    fix = f"Give --previous the folder of a `holdback check --deployment {options.deployment}` run."
    result = read_result(latest_result(path), CheckResult, fix=fix)
    if result.deployment != options.deployment:
        raise InputError(f"{path} holds a check of the {result.deployment} deployment", fix)
    return EarlierCheck(model=result.model, date=result.date, assessment=policy.assess_check(result))


def _as_evidence(plan: PlanResult, options: CheckOptions) -> PlanResult:
    """A copy in the plan counts in any case. A failure there says nothing of another base, student or data."""
    names = ["base", "no_base", "data"]
    if options.student:
        names.append("student")
    asked, planned = vars(options.settings()), vars(plan.settings)
    if plan.distillation is None or all(asked[name] == planned.get(name) for name in names):
        return plan
    return replace(plan, distillation=replace(plan.distillation, check="other-settings"))


def _inner(options: CheckOptions, kind: type[Inner], **given: Any) -> Inner:
    """The options of a run inside the check: those that both have, and `given`."""
    return kind.of({"model": options.model, **options.changed(), **given})


def _open(options: CheckOptions, run: Run, *, stream: bool) -> Model:
    loading = replace(options.loading.with_base(options.base), stream=stream)
    return open_victim(options.model, loading, options.data, run.progress)


def _check_weights(evidence: _Evidence, run: Run) -> None:
    """They always leak. All that is left to find out is whether they still need a mark."""
    model = _open(evidence.options, run, stream=True)
    evidence.model = model.summary
    if marking := result_beside(model.weights_source.folder.resolve()):
        evidence.is_marked = True
        evidence.marked_for = marking.customer
    elif secret := find_secret("mark", evidence.options.keys):
        evidence.has_secret = True
        evidence.is_marked = is_stamped(model, Secret(secret.encode()))


def _check_server(evidence: _Evidence, run: Run, key: str | None) -> None:
    """The weights tell the audit the sizes that its costs rest on."""
    options = evidence.options
    inner = _inner(
        options, AuditOptions, target=options.url, weights=options.model, dtype="auto", budget=options.max_requests
    )
    address = replace(checked_address(inner.target, inner.server), key=key)
    evidence.audit = audit_server(inner, address, run, options.base.names)
    evidence.model = evidence.audit.model
    plan = evidence.plan
    if plan and (evidence.model is None or plan.model.fingerprint != evidence.model.fingerprint):
        cause = f"The plan in {options.plan} was made for other weights ({plan.model.name})"
        raise InputError(cause, "Plan this model, or leave out --plan.")
    if options.keys and evidence.allowance:
        evidence.allowance = as_enforced(evidence.allowance, options.keys, address, inner.server, options.usage)


def _check_published(evidence: _Evidence, run: Run) -> None:
    options = evidence.options
    # Layers that are compared once need not stay in memory while the attacks train.
    victim = _open(options, run, stream=True)
    evidence.model = victim.summary
    if named := options.private is not None or options.plan is not None:
        evidence.layers = private_layers(options.private, options.plan, victim.summary)
    bases = find_bases(victim, options.base, (), run.progress)
    evidence.base_status = bases.status
    evidence.equality = _equality(victim, bases, evidence.layers if named else None)
    del victim, bases
    if not named and evidence.equality:
        evidence.layers = evidence.equality.private_layers
    elif not named:
        seeds = PlanOptions.offered()["seeds"].default
        evidence.plan = make_plan(_inner(options, PlanOptions, seeds=seeds, fit_tokens=0, distil_tokens=0), run)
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
    so_far = evidence.assess(beyond_answers=True)
    if so_far.verdict != "inconclusive":
        return False
    is_unconfirmed = any(each.check == "unconfirmed-base" for each in so_far.requirements)
    is_the_base = evidence.equality is not None and evidence.equality.equal
    return not (is_unconfirmed and is_the_base and so_far.deployment == "hosted")


def _check_price(evidence: _Evidence, run: Run, served: Callable[[Model], Model] | None) -> None:
    """The short student first. The full one is trained only if the verdict still depends on it."""
    options = evidence.options
    leak = evidence.assess().cheapest_leak
    logprobs = policy.logprobs_given(evidence.threat, evidence.runs)
    if not options.keep_going:
        price = evidence.price()
        planned = evidence.plan.distillation if evidence.plan else None
        if price.verdict == "holds" or price.check in ("unconfirmed-keys", "untested-adapter"):
            return
        if price.verdict == "leaks" and planned and planned.top_logprobs <= logprobs:
            return
        if leak and leak.query_tokens == 0:
            evidence.not_priced = "a copy costs no query, so no student was trained; --keep-going trains one"
            return
    if evidence.model is None:
        evidence.not_priced = "a student needs the model's Hugging Face folder, and MODEL is a GGUF file"
        return
    victim = _open(options, run, stream=False)
    bases = find_bases(victim, options.base, (), run.progress)
    evidence.base_status = bases.status
    student = choose_student(victim, bases, options.student)
    if student is None:
        evidence.not_priced = NO_STUDENT
        return
    pricing = Pricing(
        served(victim) if served else victim, student, options.data, options.seed, run.cache("distil"), run.progress
    )
    tokens = options.budget or DEFAULT_BUDGET
    if evidence.allowance and evidence.allowance.tokens is not None:
        tokens = min(tokens, max(1, evidence.allowance.tokens))

    if not options.keep_going:
        if leak and (obstacle := pricing.obstacle_to_short()):
            evidence.not_priced = f"{obstacle}, and the verdict is known without it; --keep-going trains one"
            return
        try:
            evidence.distillation = pricing.short(logprobs, up_to=0 if leak else tokens)
        except HoldbackError as error:
            if leak is None:
                raise
            evidence.not_priced = error.cause
        if evidence.assess().verdict == "leaks":
            return
    enough = GOOD_COPY if options.keep_going else HALF
    evidence.distillation = pricing.full(tokens, logprobs, enough, free_prompts=True)


def _check_price_without_adapter(evidence: _Evidence, run: Run) -> None:
    """An adapter can make a model harder to copy. Its customer knows it, and on some servers can leave it out."""
    with_adapter, evidence.distillation = evidence.distillation, None
    _check_price(evidence, run, None)
    if evidence.price().verdict == "holds":
        evidence.distillation = with_adapter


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
        yield "attacks on the published layers: their outcome was known without training; --keep-going runs them all"
    if options.url and options.deployment != "api":
        yield f"server: in the {options.deployment} deployment the last layer is published, so --url was not audited"
    if evidence.distillation:
        yield from evidence.distillation.not_tried
    if evidence.not_priced:
        yield f"{DISTIL}: {evidence.not_priced}"
