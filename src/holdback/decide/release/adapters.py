"""The model that one customer's key gets: the owner's, with their admitted adapter if they have one."""

from collections.abc import Callable
from dataclasses import dataclass

from holdback.core.errors import InputError
from holdback.decide.release.result import AdapterEvidence
from holdback.guarding.keys import Customer, Keys
from holdback.guarding.sealed import sealed_folder
from holdback.model.added_lora import read_added_lora
from holdback.model.opening import Model


@dataclass(frozen=True)
class Adaptation:
    evidence: AdapterEvidence | None = None
    apply: Callable[[Model], Model] | None = None
    """From the owner's model to this customer's. None if they get the owner's."""


def adaptation_of(customer: Customer, keys: Keys, owner: Model, served_model: str | None) -> Adaptation:
    admitted = customer.adapter
    others = set(customer.adapters or ())
    if admitted:
        others.discard(admitted.name)
    elif served_model and owner.source.has_adapter:
        # The adapter that the server knows by this name may be the very one that is being released.
        others.discard(served_model)
    if others:
        problem = f"Their key may use {', '.join(sorted(others))}, which is in their adapters and was not admitted"
        return Adaptation(AdapterEvidence(name=min(others), standing="unjudged", problem=problem))
    if admitted is None:
        return Adaptation()
    try:
        lora = read_added_lora(sealed_folder(keys, customer, owner.summary.fingerprint), owner.architecture)
    except InputError as error:
        return Adaptation(AdapterEvidence(name=admitted.name, standing="unjudged", problem=error.cause))
    return Adaptation(
        AdapterEvidence(name=admitted.name, standing="retrained" if admitted.retrained else "as-is"), lora.on
    )
