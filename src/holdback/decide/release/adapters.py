"""The model that one customer's key gets: the owner's, with their admitted adapter if they have one."""

from collections.abc import Callable, Collection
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


def adaptation_of(customer: Customer | None, keys: Keys | None, owner: Model, offered: Collection[str]) -> Adaptation:
    """`offered` is the adapters that the server lists to their key.

    None is taken for the model that is being released, even if that is an adapter: a server gives only a name, and two
    adapters of one base can answer too much alike to be told apart.
    """
    admitted = customer.adapter if customer else None
    others = {*offered, *(customer.adapters or () if customer else ())}
    if admitted:
        others.discard(admitted.name)
    if others:
        problem = f"Their key may use {', '.join(sorted(others))}, which was not admitted"
        return Adaptation(AdapterEvidence(name=min(others), standing="unjudged", problem=problem))
    if not (customer and keys and admitted):
        return Adaptation()
    try:
        lora = read_added_lora(sealed_folder(keys, customer, owner.summary.fingerprint), owner.architecture)
    except InputError as error:
        return Adaptation(AdapterEvidence(name=admitted.name, standing="unjudged", problem=error.cause))
    return Adaptation(
        AdapterEvidence(name=admitted.name, standing="retrained" if admitted.retrained else "as-is"), lora.on
    )
