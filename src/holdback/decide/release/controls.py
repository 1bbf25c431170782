"""The controls of OWASP AISVS 1.0, chapter C11, that bear on copying a model, and what a release shows of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from holdback.core.results import worst
from holdback.decide.release import rule
from holdback.decide.release.result import CustomerResult

Standing = Literal["met", "not met", "partly tested", "not tested"]

_NO_SERVER = "No customer calls a server."
_ALERTS = "With keys, holdback's guard logs alerts on harvesting. None was tested."
_RESPONSE = "An alert stops no key. Acting on one is your own procedure."


@dataclass(frozen=True)
class AisvsControl:
    number: str
    demand: str
    standing: Standing
    basis: str


def controls_of(customers: Sequence[CustomerResult]) -> list[AisvsControl]:
    served = [each for each in customers if each.deployment != "whole"]
    return [
        AisvsControl("11.2.2", "Limits are sized to what a copy takes", *_limits(served)),
        AisvsControl("11.3.1", "Queries are watched for extraction", "not tested", _ALERTS if served else _NO_SERVER),
        AisvsControl("11.3.2", "The model's raw outputs are not given out", *_raw_outputs(served)),
        AisvsControl("11.3.3", "Marks can identify a copy", *_marks(customers)),
        AisvsControl(
            "11.3.4", "Suspected extraction gets a response", "not tested", _RESPONSE if served else _NO_SERVER
        ),
    ]


def _limits(served: Sequence[CustomerResult]) -> tuple[Standing, str]:
    if not served:
        return "not tested", _NO_SERVER
    if any({"open", "no-limit", "uncounted", "above-file"} & set(each.obstacles) for each in served):
        return "not met", "A caller is not held to their quota."
    if any(each.verdict == "leaks" and _price_verdict(each) == "leaks" for each in served):
        return "not met", "The quotas allow enough tokens for a copy."
    is_counted = all(each.server_evidence and each.server_evidence.limit == "counted" for each in served)
    if is_counted and all(each.verdict == "holds" and each.passes for each in served):
        return "met", "All quotas together gave no copy. Requests a minute were not tested."
    return "not tested", "The quotas could not be compared with the cost of a copy."


def _price_verdict(customer: CustomerResult) -> str:
    requirements = customer.assessment.requirements if customer.assessment else ()
    return worst(each.verdict for each in requirements if each.kind == "answers")


def _raw_outputs(served: Sequence[CustomerResult]) -> tuple[Standing, str]:
    if not served:
        return "not tested", _NO_SERVER
    if any(each.deployment == "split" for each in served):
        return "not met", "A split gives out hidden states."
    if any("shortcut" in each.obstacles for each in served):
        return "not met", "A server gives away the model's last layer."
    audited = [each for each in served if each.deployment == "api"]
    if audited == list(served) and all(worst(r.verdict for r in rule.must_hold(each)) == "holds" for each in audited):
        return "met", "No server gave a shortcut to the model's last layer."
    return "not tested", "Not every server was audited to the end."


def _marks(customers: Sequence[CustomerResult]) -> tuple[Standing, str]:
    if all(each.traceable and each.deployment == "whole" for each in customers):
        return "met", "Each mark was found in the weights as shipped. No altered copy was tested."
    if all(each.traceable for each in customers):
        return "partly tested", (
            "Each mark was found in what is given out. No copy was tested, and one from few tokens may not show it."
        )
    if any(each.marks and not each.traceable for each in customers):
        return "not met", "What a customer gets does not name them."
    return "not tested", "Not every customer's mark could be looked for."
