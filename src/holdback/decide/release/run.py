"""One run of the gate: test what each customer really gets, judge each deployment once, and apply the rule."""

import datetime
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from holdback.auditing.server.session import checked_address
from holdback.core.errors import InputError
from holdback.core.options import command_line
from holdback.core.results import ModelSummary, Versions, read_result, worst
from holdback.core.run import Run, latest_result
from holdback.core.words import layer_ranges
from holdback.decide.assessment import Assessment
from holdback.decide.check.options import CONFIG_FILE, CheckOptions
from holdback.decide.check.result import CheckResult
from holdback.decide.check.run import run_check
from holdback.decide.release import rule
from holdback.decide.release.copies import examine_copy
from holdback.decide.release.options import Delivery
from holdback.decide.release.result import CopyEvidence, CustomerEvidence, EarlierOutcome, ReleaseResult
from holdback.decide.release.servers import usage_now
from holdback.decide.release.visits import OpenHalf, ServerVisit, Visitor, are_counted_apart
from holdback.dialects.credentials import CALLER_KEY, read_key
from holdback.guarding.keys import Keys, keys_path
from holdback.guarding.secret_files import find_secret
from holdback.model.inputs import open_victim
from holdback.trace.marks.patterns import Secret

_SHARE_OF_QUOTA = 0.2
"""Of what a key has left, for an audit."""
_TOKENS_A_REQUEST = 20
"""About what one request of an audit costs."""
_REQUESTS_WITHOUT_GUARD = 300
"""Such a server fails whatever its audit finds, so that need only list the first open channels."""


def run_release(options: CheckOptions, run: Run, deliveries: Sequence[Delivery], open_half: OpenHalf) -> ReleaseResult:
    _refuse_unusable(options)
    previous = _earlier_outcomes(options.previous) if options.previous else None
    keys = Keys(keys_path(options.keys)) if options.keys else None
    has_secret = bool(find_secret("mark", options.keys))
    model, copies, visits = _test_deliveries(options, run, deliveries, keys, open_half)

    checks = _Checks(options, run, visits)
    evidence = {each.name: CustomerEvidence(**vars(each), copy_evidence=copies.get(each.name)) for each in deliveries}
    if with_weights := [each.name for each in deliveries if each.deployment == "whole"]:
        place = checks.add(options.with_flags(deployment="whole"))
        for name in with_weights:
            evidence[name] = replace(evidence[name], check=place, assessment=checks.results[place].assessment)
    for group in _sharing_a_deployment(visits):
        place, published = checks.add_served(group)
        for name in (each.delivery.name for each in group):
            evidence[name] = replace(
                evidence[name],
                check=place,
                assessment=checks.results[place].assessment,
                published=None if published is None else checks.results[published].assessment,
            )
    refuse_crossed_layers({name: each.assessment for name, each in evidence.items()})
    for visit in visits:
        name = visit.delivery.name
        evidence[name] = replace(
            evidence[name],
            copy_evidence=visit.bundle,
            server_evidence=replace(visit.evidence, spent=visit.spent_since()),
            adapter=visit.adaptation.evidence,
        )

    today = datetime.date.today()
    customers = tuple(rule.judge(each, today) for each in evidence.values())
    config = None if options.config == CONFIG_FILE else options.config
    return ReleaseResult(
        command=command_line("check", options.model, config=config, **options.changed()),
        versions=Versions.installed(),
        not_tried=tuple(dict.fromkeys(_not_tried(deliveries, checks.results))),
        settings=options.settings(),
        model=model,
        verdict=worst(each.verdict for each in customers),
        passes=rule.all_pass(customers),
        judged_on=today.isoformat(),
        customers=customers,
        checks=tuple(checks.results),
        short_audits=tuple(checks.short_audits),
        has_secret=has_secret,
        unlisted_keys=tuple(each.name for each in keys.customers if each.name not in evidence) if keys else (),
        previous=previous,
    )


def _refuse_unusable(options: CheckOptions) -> None:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("Under torchrun, each process would spend the customers' quotas", "Run it without torchrun.")
    options.refuse(("url",), "is for one deployment", "Give each customer their own `url`, or add --deployment.")
    options.refuse(("outputs",), "would take your word for what a server gives out")
    if options.adversary_budget < CheckOptions.offered()["adversary_budget"].default:
        options.refuse(("adversary_budget",), "is below its default, and would let an open shortcut pass")


def refuse_crossed_layers(assessments: Mapping[str, Assessment | None]) -> None:
    """Anyone can put two sets of published layers together, and neither's check covers that."""
    private = {
        name: set(each.private_layers)
        for name, each in assessments.items()
        if each and each.deployment in ("hosted", "split")
    }
    if private and set.intersection(*private.values()) not in private.values():
        raise InputError(
            f"Layers that are private for one of {', '.join(private)} are published for another, so together they "
            "give away more than was judged",
            "Keep the same layers private for all of them.",
        )


def _earlier_outcomes(folder: str) -> tuple[EarlierOutcome, ...]:
    fix = "Give --previous the folder of a check with customers."
    earlier = read_result(latest_result(Path(folder).expanduser()), ReleaseResult, fix=fix)
    return tuple(EarlierOutcome(name=each.name, verdict=each.verdict, passes=each.passes) for each in earlier.customers)


def _test_deliveries(
    options: CheckOptions, run: Run, deliveries: Sequence[Delivery], keys: Keys | None, open_half: OpenHalf
) -> tuple[ModelSummary, dict[str, CopyEvidence], list[ServerVisit]]:
    """The model is closed again afterwards, since the attacks open it themselves and need the memory."""
    # Bad input is refused before the model is opened, and before anything is sent.
    addresses = {each: checked_address(each.url, options.server) for each in deliveries if each.url}
    paths = {each.name: each.copy for each in deliveries if each.deployment == "whole" and each.copy}
    # A deployment that holds needs no mark, but a copy cannot be judged without the secret.
    secret = Secret.from_environment(options.keys) if paths or find_secret("mark", options.keys) else None
    on_record = [each.name for each in keys.records] if keys else []
    names = list(dict.fromkeys([*(each.name for each in deliveries), *on_record]))

    # Rounding in bfloat16 is as large as a mark.
    dtype = options.loading.dtype.replace("auto", "float32")
    loading = replace(options.loading.with_base(options.base), stream=True, dtype=dtype)
    owner = open_victim(options.model, loading, options.data, run.progress)
    copies = {}
    for name, path in paths.items():
        assert secret
        copies[name] = examine_copy(path, name, owner, names, secret, options.base, run.progress)
    visitor = Visitor(
        options=options, owner=owner, keys=keys, names=names, secret=secret, open_half=open_half, progress=run.progress
    )
    return owner.summary, copies, [visitor.visit(delivery, address) for delivery, address in addresses.items()]


def _sharing_a_deployment(visits: Sequence[ServerVisit]) -> list[list[ServerVisit]]:
    """Those whose server can be called, and for a split whose bundle is of this model."""
    groups: dict[object, list[ServerVisit]] = {}
    for visit in visits:
        lacks_bundle = visit.delivery.deployment == "split" and not visit.half
        if visit.evidence.access in ("keyed", "open") and not lacks_bundle:
            groups.setdefault(visit.deployment, []).append(visit)
    return list(groups.values())


class _Checks:
    """One for each deployment. They share the run's cache, so that no student is trained twice."""

    def __init__(self, options: CheckOptions, run: Run, visits: Sequence[ServerVisit]) -> None:
        self._options, self._run = options, run
        self._counted_apart = are_counted_apart([each for each in visits if each.usage_before])
        self.results: list[CheckResult] = []
        self.short_audits: list[int] = []

    def add(self, options: CheckOptions, caller: ServerVisit | None = None, key: str | None = None) -> int:
        """Returns its place in `results`."""
        served = caller.adaptation.apply if caller else None
        self.results.append(run_check(options, self._run, key=key, served=served))
        return len(self.results) - 1

    def add_served(self, group: Sequence[ServerVisit]) -> tuple[int, int | None]:
        """The places of the deployment's check and, for a split, of that of its published layers."""
        caller = max(group, key=lambda each: each.left)
        # The keys file bounds a copy only where the servers were seen to keep to it.
        is_bounded = not self._counted_apart and all(each.evidence.limit == "counted" for each in group)
        options = self._options.with_flags(
            deployment=caller.delivery.deployment,
            url=caller.delivery.url,
            served_model=caller.server.served_model,
        )
        if not is_bounded:
            options = options.with_flags(keys=None, usage=None)
        if caller.adaptation.apply:
            # A plan's price is that of the model without their adapter.
            options = options.with_flags(plan=None)
        if options.deployment == "api":
            return self._add_api(options, caller), None
        if private := layer_ranges(caller.half.private_layers) if caller.half else caller.delivery.private:
            options = options.with_flags(private=private, plan=None)
        published = self.add(options.with_flags(deployment="hosted")) if options.deployment == "split" else None
        return self.add(options, caller), published

    def _add_api(self, options: CheckOptions, caller: ServerVisit) -> int:
        """One audit serves all the customers of a server. The owner's own key spares their quotas."""
        if caller.usage_before is None:
            short = options.with_flags(max_requests=min(options.max_requests, _REQUESTS_WITHOUT_GUARD))
            return self.add(short, caller, caller.address.key if caller.evidence.access == "keyed" else "")
        own_key = read_key(CALLER_KEY)
        # Only their own key reaches a customer's adapter.
        may_use_own = own_key and own_key != caller.address.key and not caller.adaptation.apply
        if may_use_own and usage_now(replace(caller.address, key=own_key), caller.server):
            return self.add(options, caller, own_key)
        affordable = int(min(options.max_requests, max(1, _SHARE_OF_QUOTA * caller.left / _TOKENS_A_REQUEST)))
        place = self.add(options.with_flags(max_requests=affordable), caller, caller.address.key)
        audit = self.results[place].audit
        sent = audit.server_findings.traffic.requests if audit and audit.server_findings else 0
        if affordable < options.max_requests and sent >= affordable:
            self.short_audits.append(place)
        return place


def _not_tried(deliveries: Sequence[Delivery], checks: Sequence[CheckResult]) -> Iterator[str]:
    deployments = {each.deployment for each in deliveries}
    for check in checks:
        yield from check.not_tried
    if deployments - {"whole"}:
        yield "marks in copies: each mark was looked for in what the customer gets, and not in a model trained on that"
        yield "other addresses: only each customer's `url` was called, and not the server behind it"
    if deployments & {"api", "hosted"}:
        yield "versions: a server that runs another version of this model, or its base, may pass for one that runs it"
    if "hosted" in deployments:
        yield "the published files: hosted was judged on this model's layers, and not on the files that you publish"
