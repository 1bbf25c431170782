"""What an owner must know before a split is published or served. Every verdict here is the policy's."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from holdback.core.errors import InputError
from holdback.core.results import ModelSummary, read_result
from holdback.core.words import layer_ranges, name_layers
from holdback.decide import policy
from holdback.decide.attack_results import COPIED, AttackResult
from holdback.decide.check.result import CheckResult
from holdback.decide.verify.result import VerifyResult
from holdback.ship.bundles import Manifest
from holdback.ship.serve.options import ServeOptions


@dataclass(frozen=True)
class Preflight:
    notes: list[str]
    warning: str | None = None


def threat_to(manifest: Manifest) -> policy.ThreatModel:
    return policy.ThreatModel(
        deployment="split",
        fingerprint=manifest.model.fingerprint,
        private_layers=manifest.private_layers,
        base=manifest.base_status,
        beyond_answers=True,
    )


def read_verified(folder: str, model: ModelSummary, layers: Sequence[int]) -> VerifyResult | CheckResult:
    fix = f"Give --verified the --out of: {_check_command(layers)}"
    kinds: tuple[type[VerifyResult | CheckResult], ...] = (VerifyResult, CheckResult)
    result = read_result(Path(folder).expanduser(), *kinds, fix=fix)
    if result.model is None:
        fault = "is for a server, and for no model"
    elif result.model.fingerprint != model.fingerprint:
        fault = f"is for other weights ({result.model.name})"
    else:
        return result
    raise InputError(f"The run in {folder} {fault}", fix)


def preflight(options: ServeOptions, manifest: Manifest, total: int | None) -> Preflight:
    """Raises `InputError` unless the split holds or the leak is accepted. `total` is the tokens that all keys allow."""
    allowed = f"Sum of all keys' quotas: {'unlimited' if total is None else f'{total:,} tokens'}."
    equalities, layers = [manifest.base_equality] if manifest.base_equality else [], manifest.private_layers
    advice = []
    if any(equality.equal for equality in equalities) and not options.mark:
        advice = ["Querying this server is the only way to copy this hardened split. Add --mark to trace such a copy."]
    if options.verified is None:
        unmeasured = "Cost to copy the private layers: not measured; `holdback verify` measures it."
        return Preflight([unmeasured, allowed, *advice])
    result = read_verified(options.verified, manifest.model, layers)
    assessment = policy.assess(threat_to(manifest), [result], equalities)
    runs = [run for run in policy.unpacked([result]) if isinstance(run, VerifyResult)]
    attacks = [attack for run in runs if run.private_layers == layers for attack in run.attacks]
    attacks = [attack for attack in attacks if attack.needs_boundary and attack.recovery is not None]
    notes = [*_mismatches(runs, layers), *map(_cost, attacks), allowed]
    if assessment.verdict != "holds":
        if not options.accept_leak:
            raise InputError(
                f"{assessment.reason} That is by the run in {options.verified}. {' '.join(notes)}",
                "Use --whole, keep more layers private, or pass --accept-leak."
                if assessment.verdict == "leaks"
                else f"Run `{_check_command(layers)}`, use --whole, or pass --accept-leak.",
            )
        return Preflight([*notes, assessment.reason, "It is served because of --accept-leak.", *advice])
    budget = min((attack.query_tokens for attack in attacks), default=0)
    warning = f"The split was shown to hold for {budget:,} query tokens only, and customers can get more."
    return Preflight([*notes, assessment.reason, *advice], warning if total is None or total > budget else None)


def _mismatches(runs: Sequence[VerifyResult], layers: tuple[int, ...]) -> list[str]:
    if runs and all(run.private_layers != layers for run in runs):
        return [f"That run is for {name_layers(runs[0].private_layers)} private, not {name_layers(layers)}."]
    if runs and all(run.settings.deployment != "split" for run in runs):
        return ["That run is for a hosted deployment, which gives out no hidden states."]
    return []


def _check_command(layers: Sequence[int]) -> str:
    return f"holdback check MODEL --deployment split --private {layer_ranges(layers)}"


def _cost(attack: AttackResult) -> str:
    start = f"Cost to copy the private layers ({attack.name} attack):"
    if attack.tokens_to_copy is not None:
        return f"{start} {attack.tokens_to_copy:,} tokens for {COPIED:.0%} recovery."
    return f"{start} over {attack.query_tokens:,} tokens, which recovered {attack.recovery:.0%}."
