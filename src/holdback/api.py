"""The public functions. Each imports its work when it is called, so that `--help` needs no torch."""

import datetime
import functools
import math
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from holdback.auditing.options import AuditOptions
from holdback.auditing.result import AuditResult
from holdback.commands import command
from holdback.core.errors import InputError
from holdback.core.option_groups import LoadOptions
from holdback.core.options import PathLike
from holdback.core.results import Result
from holdback.core.run import REPORT_FILE, Run, is_main_process
from holdback.customers.options import AddOptions, CustomerOptions, ListOptions, SetOptions
from holdback.customers.result import CustomerStatus
from holdback.decide import policy
from holdback.decide.check.config import configured, deliveries_in
from holdback.decide.check.options import CONFIG_FILE, CheckOptions, no_deployment
from holdback.decide.check.result import CheckResult
from holdback.decide.ci_files import check_ci_paths, write_ci_files
from holdback.decide.plan.options import PlanOptions
from holdback.decide.plan.result import PlanResult
from holdback.decide.release.ci_files import write_release_ci_files
from holdback.decide.release.result import ReleaseResult
from holdback.decide.release.sign_off import refuse_foreign_sign_off, write_sign_off
from holdback.decide.verify.options import SweepOptions, VerifyOptions
from holdback.decide.verify.result import SweepResult, VerifyResult
from holdback.guarding.options import AlertOptions, GuardOptions
from holdback.papers.options import ReproductionOptions
from holdback.papers.result import ReproductionResult
from holdback.reports import ReportOptions, load_result, write_page, write_report
from holdback.ship.harden.options import HardenOptions
from holdback.ship.harden.result import HardenResult
from holdback.ship.serve.options import ServeOptions
from holdback.ship.split.options import JoinOptions, SplitOptions
from holdback.ship.split.result import JoinResult, SplitResult, TuneResult
from holdback.ship.tune.options import TuneOptions
from holdback.trace.marks.result import MarkResult, TextMarkResult
from holdback.trace.match.result import MatchResult
from holdback.trace.options import MarkOptions, MatchOptions

JobOptions = TypeVar("JobOptions")
JobResult = TypeVar("JobResult", bound=Result)


@command("Decide", PlanOptions)
def plan(options: PlanOptions, run: Run) -> PlanResult:
    """Find out what each kind of customer can be given, and how. Start here."""
    from holdback.decide.plan.run import make_plan

    return _execute(functools.partial(make_plan, show_advice=True), options, run)


@command("Decide", CheckOptions, gives_verdict=True, read_file=configured)
def check(options: CheckOptions, run: Run) -> CheckResult | ReleaseResult:
    """Judge each customer in holdback.toml and write a page to sign, or judge one deployment.

    A key for a server is read from HOLDBACK_API_KEY.
    """
    run.refuse_folder(options.plan, "plan")
    check_ci_paths(options.junit, options.sarif)
    if not options.deployment:
        return _check_customers(options, run)
    from holdback.decide.check.run import earlier_check, run_check

    earlier = earlier_check(Path(options.previous).expanduser(), options) if options.previous else None
    result = _execute(functools.partial(run_check, earlier=earlier), options, run)
    if is_main_process():
        write_ci_files(result, result.assessment, options.junit, options.sarif, options.config)
    return result


@command("Protect", AddOptions, folder="none")
def customer_add(options: AddOptions, run: Run) -> str:
    """Give a customer a new key.

    It makes the file of keys and your secrets too, if they are not there. With --adapter, it first tests a LoRA that
    they tuned on the public base, and trains your own from it, to serve to them alone.
    """
    from holdback.customers.run import add_customer

    return add_customer(options, run)


@command("Protect", ListOptions, folder="none")
def customer_list(options: ListOptions, run: Run) -> list[CustomerStatus]:
    """Show each customer's quota, usage, alerts and marked copies."""
    from holdback.customers.run import list_customers

    return list_customers(options)


@command("Protect", SetOptions, folder="none")
def customer_set(options: SetOptions, run: Run) -> None:
    """Change a customer's limits, or admit a new adapter for them."""
    from holdback.customers.run import change_customer

    change_customer(options, run)


@command("Protect", CustomerOptions, folder="none")
def customer_rotate(options: CustomerOptions, run: Run) -> str:
    """Replace a customer's key with a new one."""
    from holdback.customers.run import rotate_key

    return rotate_key(options, run.progress)


@command("Protect", CustomerOptions, folder="none")
def customer_revoke(options: CustomerOptions, run: Run) -> None:
    """Take a customer's key away, and keep them on record."""
    from holdback.customers.run import revoke_customer

    revoke_customer(options, run.progress)


def _check_customers(options: CheckOptions, run: Run) -> ReleaseResult:
    deliveries = deliveries_in(options.config)
    if not deliveries:
        raise no_deployment("")
    if run.out:
        refuse_foreign_sign_off(run.out)
    from holdback.decide.release.run import run_release
    from holdback.ship.serve.as_customer import open_public_half

    result = _execute(functools.partial(run_release, deliveries=deliveries, open_half=open_public_half), options, run)
    if run.out:
        write_sign_off(result, run.out)
    write_release_ci_files(result, options.junit, options.sarif, options.config or CONFIG_FILE)
    return result


@command("Protect", MarkOptions, folder="required")
def mark(options: MarkOptions, run: Run) -> MarkResult | TextMarkResult:
    """Write a copy of a model that names its customer, or a mark for the guard to put on answers.

    Your secret is read from HOLDBACK_MARK_KEY, or from beside the keys file.
    """
    run.refuse_folder(options.model, "model")
    if options.text:
        from holdback.trace.marks.text_run import mark_text

        return _execute(mark_text, options, run)
    from holdback.trace.marks.run import mark_model

    return _execute(mark_model, options, run)


@command("Protect", GuardOptions, folder="none")
def guard(options: GuardOptions, run: Run) -> None:
    """Run a proxy that limits each key, and keeps a server's last layer from leaking.

    It runs until SIGINT or SIGTERM.
    """
    from holdback.guarding.listening import Listening, require_extra

    listening = Listening.of(options.listen.flags())
    require_extra("guard")
    from holdback.guarding.app import guarding

    options = replace(options, alerts=_with_price(options.alerts))
    with listening.bound() as listener, guarding(options, run.progress) as app:
        listening.run(app, listener, run.progress)


@command("Protect", HardenOptions, folder="required")
def harden(options: HardenOptions, run: Run) -> HardenResult:
    """Move a fine-tune into its first layers, so that the rest is the public base."""
    run.refuse_folder(options.model, "model")
    run.refuse_folder(options.base.first, "base")
    from holdback.ship.harden.run import harden_model

    return _execute(harden_model, options, run)


@command("Ship", ServeOptions, folder="none")
def serve(options: ServeOptions, run: Run) -> None:
    """Serve a model's answers behind the guard, or the private layers of a split.

    It runs until SIGINT or SIGTERM.
    """
    if options.show_usage:
        from holdback.guarding.usage import print_usage

        print_usage(options.keys or "", options.usage)
        return
    from holdback.guarding.listening import Listening, is_loopback, require_extra

    listening = Listening.of(options.listen.flags())
    require_extra("serve")
    with listening.bound() as listener:
        if options.keys is None and not is_loopback(listener):
            cause = f"Without keys, anyone who can reach {listening.host} could use the model"
            raise InputError(cause, "Add --keys FILE.")
        from holdback.ship.serve.app import serving

        with serving(options, run.progress) as app:
            listening.run(app, listener, run.progress)


@command("Ship", SplitOptions, folder="required", gives_verdict=True)
def split(options: SplitOptions, run: Run) -> SplitResult:
    """Write a model as a public and a private bundle.

    If publishing the public one would leak, neither is written.
    """
    run.refuse_folder(options.plan, "plan")
    for folder in options.verified:
        run.refuse_folder(folder, "verification")
    from holdback.ship.split.run import split_model

    return _execute(split_model, options, run)


@command("Ship", JoinOptions, folder="required")
def join(options: JoinOptions, run: Run) -> JoinResult:
    """Put two bundles together into the original model, bit for bit."""
    from holdback.ship.split.run import join_bundles

    return _execute(join_bundles, options, run)


@command("Ship", TuneOptions, folder="required")
def tune(options: TuneOptions, run: Run) -> TuneResult:
    """Train a LoRA on a public model, or fine-tune the public layers of a split."""
    from holdback.ship.tune.run import tune_public

    return _execute(tune_public, options, run)


@command("Trace", MatchOptions, gives_verdict=True)
def match(options: MatchOptions, run: Run) -> MatchResult:
    """Tell whether a suspect model is yours, and whose copy it is.

    A suspect's server is sent stretches of --data, and no key but HOLDBACK_SUSPECT_KEY.
    """
    run.refuse_folder(options.url, "suspect")
    from holdback.trace.match.run import match_suspect, suspect_address

    address = suspect_address(options)
    return _execute(lambda options, run: match_suspect(options, address, run.progress), options, run)


@command("Measure", VerifyOptions, gives_verdict=True)
def verify(options: VerifyOptions, run: Run) -> VerifyResult:
    """Run the attacks against a choice of private layers."""
    run.refuse_folder(options.plan, "plan")
    check_ci_paths(options.junit)
    from holdback.decide.verify.run import run_verification

    result = _execute(run_verification, options, run)
    if is_main_process():
        write_ci_files(result, policy.assess_verification(result), options.junit)
    return result


@command("Measure", SweepOptions, gives_verdict=True)
def sweep(options: SweepOptions, run: Run) -> SweepResult:
    """Compare many choices of private layers, by default against finetune."""
    from holdback.decide.verify.sweep import run_sweep

    return _execute(run_sweep, options, run)


@command("Measure", AuditOptions, gives_verdict=True)
def audit(options: AuditOptions, run: Run) -> AuditResult:
    """Measure what a model's outputs, or a server's replies, give away about its last layer.

    A key for a server is read from HOLDBACK_API_KEY.
    """
    if not options.is_server:
        from holdback.auditing.local.run import audit_model

        return _execute(audit_model, options, run)
    from holdback.auditing.server.run import audit_server
    from holdback.auditing.server.session import checked_address

    address = checked_address(options.target, options.server)
    return _execute(lambda options, run: audit_server(options, address, run), options, run)


@command("Measure", ReproductionOptions)
def reproduce(options: ReproductionOptions, run: Run) -> ReproductionResult:
    """Run one of the papers' experiments, and test its claims."""
    from holdback.papers.run import find_experiment, run_experiment

    return _execute(functools.partial(run_experiment, find_experiment(options)), options, run)


def report(run: PathLike, *more: PathLike, deployment: str | None = None, out: PathLike | None = None) -> Path:
    """Draw a run's page again from its stored result, or join several runs into a release decision.

    The page goes to the file `out` or else, for one run, beside its result and, for several, to `release.html`.
    Returns its path.
    """
    options = ReportOptions.of({"runs": (run, *more), "deployment": deployment, "out": out})
    return Path(write_report(options).page)


def load(
    public: PathLike,
    url: str,
    *,
    api_key: str | None = None,
    wait: float = 60.0,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
) -> Any:
    """A transformers model whose public layers come from `public`, and whose private ones run on the server at `url`.

    `public` is a bundle's folder or hub name. `api_key` defaults to the variable `HOLDBACK_API_KEY`. If the server
    stops answering, a call tries again for `wait` seconds and then raises `RunError`.
    """
    if not isinstance(wait, int | float) or not 0 <= wait < math.inf:
        raise InputError(f"wait is {wait!r}", "Give a number of seconds, 0 or more.")
    from holdback.ship.bundles import open_bundle
    from holdback.ship.halves.loading import load_public
    from holdback.ship.serve.client import SplitClient

    bundle = open_bundle(os.fspath(public), "public")
    client = SplitClient(url, bundle.manifest.split_id, api_key, wait)
    client.about()
    loading = LoadOptions(device=device, dtype=str(dtype).removeprefix("torch."), trust_remote_code=trust_remote_code)
    return load_public(bundle, bundle.weights(loading), client)


def _with_price(alerts: AlertOptions) -> AlertOptions:
    """Puts the tokens that bought half of the model in place of the plan that measured them."""
    if alerts.plan is None:
        return alerts
    result = load_result(alerts.plan)
    distillation = getattr(result, "distillation", None)
    if distillation is None:
        cause = f"The run in {alerts.plan} did not measure what a copy costs"
        raise InputError(cause, "Give --plan a run of `holdback plan` that did, or give --alert-tokens.")
    if distillation.tokens_to_50 is None:
        cause = f"No student in {alerts.plan} reached 50% recovery, so that run gives no price"
        raise InputError(cause, "Give --alert-tokens instead.")
    return AlertOptions(alert_tokens=max(1, distillation.tokens_to_50))


def _execute(job: Callable[[JobOptions, Run], JobResult], options: JobOptions, run: Run) -> JobResult:
    """Claims the run folder, does the job, and writes its result and page there."""
    with run.claimed():
        result = replace(job(options, run), date=datetime.date.today().isoformat())
        if run.out and is_main_process():
            run.write_result(result)
            write_page([result], run.out / REPORT_FILE)
    return result
