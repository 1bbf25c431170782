"""Whether hidden states may be served, and what the owner should know before they are."""

from collections.abc import Sequence
from pathlib import Path

from holdback.deployment.bundles.manifest import Manifest
from holdback.errors import InputError
from holdback.results.copying import COPIED, CopierResult
from holdback.results.layers import layer_ranges, name_layers
from holdback.results.storage import read_result
from holdback.results.verify import VerifyResult
from holdback.settings.serve import ServeSettings
from holdback.web.keys import Customer


def clear_to_serve(settings: ServeSettings, manifest: Manifest, customers: Sequence[Customer]) -> list[str]:
    """The lines to print. Raises `InputError` unless a result holds for this split or the leak is accepted."""
    quotas = [customer.quota for customer in customers if customer.quota is not None]
    total = sum(quotas) if len(quotas) == len(customers) else None
    allowed = "Sum of all keys' quotas: " + (
        "unlimited, as there are no keys." if total is None else f"{total:,} tokens."
    )
    if settings.verified is None:
        return ["Cost to copy the private layers: not measured; `holdback verify` measures it.", allowed]
    result = _result_for(settings.verified, manifest)
    copiers = [each for each in result.copiers if each.name.startswith("boundary") and each.recovery is not None]
    if not any(copier.name == "boundary" for copier in copiers):
        raise InputError(f"The run in {settings.verified} did not run the boundary copier", _verify_fix(manifest))
    verdicts = {result.verdict, *(copier.verdict for copier in result.copiers)}
    lines = [_cost(copier) for copier in copiers] + [allowed]
    if verdicts != {"holds"}:
        finding = "leaks" if "leaks" in verdicts else "is inconclusive"
        if not settings.accept_leak:
            raise InputError(
                f"This split {finding}, by the run in {settings.verified}. {' '.join(lines)}",
                "Use --whole, keep more layers private, or pass --accept-leak.",
            )
        return [*lines, f"This split {finding}, and is served because of --accept-leak."]
    names = ", ".join(copier.name for copier in result.copiers)
    lines.append(f"The split holds at ε = {result.settings.epsilon:g} against these copiers alone: {names}.")
    budget = min(copier.query_tokens for copier in copiers)
    if total is None or total > budget:
        lines.append(f"Warning: the split was shown to hold for {budget:,} tokens only, and customers can get more.")
    return lines


def _result_for(folder: str, manifest: Manifest) -> VerifyResult:
    result = read_result(Path(folder).expanduser())
    if not isinstance(result, VerifyResult):
        fault = f"is a {result.kind} result"
    elif result.model.fingerprint != manifest.model.fingerprint:
        fault = f"is for other weights ({result.model.name})"
    elif result.private_layers != manifest.private_layers:
        fault = f"is for {name_layers(result.private_layers)} private, not {name_layers(manifest.private_layers)}"
    elif result.settings.deployment != "split":
        fault = "is for a hosted deployment, which gives out no hidden states"
    else:
        return result
    raise InputError(f"The run in {folder} {fault}", _verify_fix(manifest))


def _verify_fix(manifest: Manifest) -> str:
    return f"Give --verified the --out of: holdback verify MODEL --private {layer_ranges(manifest.private_layers)}"


def _cost(copier: CopierResult) -> str:
    start = f"Cost to copy the private layers ({copier.name} copier):"
    if copier.tokens_to_copy is not None:
        return f"{start} {copier.tokens_to_copy:,} tokens for {COPIED:.0%} recovery."
    return f"{start} over {copier.query_tokens:,} tokens, which recovered {copier.recovery:.0%}."
