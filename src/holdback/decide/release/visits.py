"""Calling each customer's server as that customer, to see what they really get."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from holdback.core.errors import InputError
from holdback.core.option_groups import ServerOptions
from holdback.core.progress import Progress
from holdback.data import Example
from holdback.decide.check.options import CheckOptions
from holdback.decide.release.adapters import Adaptation, adaptation_of
from holdback.decide.release.copies import untested_files
from holdback.decide.release.options import Delivery
from holdback.decide.release.result import CopyEvidence, Resemblance, ServerEvidence
from holdback.decide.release.served_model import compare_with_server
from holdback.decide.release.servers import StatedUsage, limit_of, offered_adapters, try_access, usage_now
from holdback.decide.release.tracing import Sample, Tracer
from holdback.dialects.credentials import CALLER_KEY, read_key
from holdback.dialects.transport import Address
from holdback.guarding.keys import Keys
from holdback.model.batches import Row
from holdback.model.inputs import read_corpus
from holdback.model.opening import Model
from holdback.trace.marks.patterns import Secret

_SHARE_OF_QUOTA = 0.2
"""Of what a key has left, to look for its mark. Testing which model is served takes up to a quarter as much."""
_MOST_COST = 200_000
_PROMPT_ROWS = 256


@dataclass(frozen=True, kw_only=True)
class PublicHalf:
    """A split as its customer has it."""

    fingerprint: str | None
    """Of the model that it was cut from. None if it has been tuned since."""
    private_layers: tuple[int, ...]
    files: tuple[Path, ...]
    states_of: Callable[[Row], torch.Tensor]
    """Asks the server for the hidden states of a row."""


OpenHalf = Callable[[str, str, str], PublicHalf]
"""From a public bundle, its server's address and a key. Bundles belong to `ship`, which lies above this package."""


@dataclass(kw_only=True)
class ServerVisit:
    delivery: Delivery
    address: Address
    """With their key."""
    server: ServerOptions
    adaptation: Adaptation
    evidence: ServerEvidence
    usage_before: StatedUsage | None
    half: PublicHalf | None = None
    bundle: CopyEvidence | None = None

    @property
    def left(self) -> float:
        usage = self.usage_before
        return usage.left if usage and usage.left is not None else float("inf")

    @property
    def deployment(self) -> tuple[object, ...]:
        """The same for all customers who get the same."""
        delivery = self.delivery
        layers = self.half.private_layers if self.half else delivery.private
        own_model = delivery.name if self.adaptation.apply else None
        return delivery.deployment, self.address.origin, self.address.api, self.server.served_model, layers, own_model

    def spent_since(self) -> int | None:
        """Their own traffic in that time counts too."""
        after = usage_now(self.address, self.server) if self.usage_before else None
        return after.spent - self.usage_before.spent if self.usage_before and after else None


@dataclass(kw_only=True)
class Visitor:
    options: CheckOptions
    owner: Model
    keys: Keys | None
    names: Sequence[str]
    """All the customers whose marks are looked for."""
    secret: Secret | None
    open_half: OpenHalf
    progress: Progress
    _examples: list[Example] = field(default_factory=list)
    _resemblances: dict[object, Resemblance] = field(default_factory=dict)

    def visit(self, delivery: Delivery, address: Address) -> ServerVisit:
        self.progress.note(f"Calling {delivery.url} as {delivery.name}")
        key = self.keys.key_of(delivery.name) if self.keys else read_key(CALLER_KEY)
        address = replace(address, key=key or "")
        record = next((each for each in self.keys.records if each.name == delivery.name), None) if self.keys else None
        served_model = delivery.served_model or self.options.server.served_model
        adaptation = Adaptation()
        if delivery.deployment != "split":
            offered = offered_adapters(address, self.options.server) if key else []
            adaptation = adaptation_of(record, self.keys, self.owner, offered)
        if adaptation.apply and adaptation.evidence:
            served_model = adaptation.evidence.name
        server = replace(self.options.server, served_model=served_model)

        admission = try_access(address, delivery.name, server, states=delivery.deployment == "split")
        visit = ServerVisit(
            delivery=delivery,
            address=address,
            server=server,
            adaptation=adaptation,
            evidence=ServerEvidence(access=admission.access, problem=admission.problem),
            usage_before=admission.usage,
        )
        if delivery.deployment == "split":
            self._open_bundle(visit)
        if admission.access == "keyed":
            self._test(visit, record.quota if record else None)
        return visit

    def _open_bundle(self, visit: ServerVisit) -> None:
        folder, url = visit.delivery.copy, visit.delivery.url
        assert folder
        assert url
        try:
            half = self.open_half(folder, url, visit.address.key or "")
        except InputError as error:
            visit.bundle = CopyEvidence(likeness="unreadable", problem=error.cause)
            return
        is_same = half.fingerprint == self.owner.summary.fingerprint
        others = untested_files(Path(folder), half.files)
        visit.bundle = CopyEvidence(likeness="same" if is_same else "other", other_weights=others)
        visit.half = half if is_same else None

    def _test(self, visit: ServerVisit, filed_quota: int | None) -> None:
        model = visit.adaptation.apply(self.owner) if visit.adaptation.apply else self.owner
        tracer = Tracer(
            model=model, examples=self._text(), names=self.names, secret=self.secret, progress=self.progress
        )
        most = int(min(_MOST_COST, _SHARE_OF_QUOTA * visit.left))
        resemblance = None
        if not most:
            sample = Sample(tokens=0, problem="Their quota is spent, so nothing could be asked as them")
        elif visit.delivery.deployment != "split":
            sample = tracer.in_answers(visit.address, visit.server, most, self.options.seed)
            resemblance = self._resemblance(visit, model, most // 4)
        elif visit.half:
            sample = tracer.in_states(visit.half.states_of, visit.half.private_layers[-1], most)
        else:
            sample = Sample(tokens=0)
        before = visit.usage_before
        visit.evidence = ServerEvidence(
            access="keyed",
            limit=limit_of(before, visit.spent_since(), sample.tokens, filed_quota),
            quota=before.quota if before else None,
            monthly_quota=before.monthly_quota if before else None,
            marks=sample.marks,
            mark_tokens=sample.tokens,
            resemblance=resemblance,
            spent_in_all=before.spent if before else None,
            problem=sample.problem,
        )

    def _resemblance(self, visit: ServerVisit, model: Model, most_tokens: int) -> Resemblance:
        known = self._resemblances.get(visit.deployment)
        if known is None or not known.is_tested:
            rows = [each.ids for each in self._text()]
            known = compare_with_server(model, rows, visit.address, visit.server, most_tokens)
            self._resemblances[visit.deployment] = known
        return known

    def _text(self) -> list[Example]:
        if not self._examples:
            options = self.options
            corpus = read_corpus(options.data, self.owner, seed=options.seed, rows=_PROMPT_ROWS)
            self._examples = list(corpus.examples)
        return self._examples


def are_counted_apart(visits: Sequence[ServerVisit]) -> bool:
    """Whether two servers take one key and each keeps its own count, so that the key gets its quota twice."""
    addresses = {(each.address.origin, each.address.api): each.address for each in visits}.values()
    for visit in visits:
        stated = [usage_now(replace(address, key=visit.address.key), visit.server) for address in addresses]
        if len({usage.spent for usage in stated if usage}) > 1:
            return True
    return False
