"""What one defence publishes, and what an attacker can work out from that with no query."""

from collections.abc import Sequence

from holdback.attacks.attack import AttackerAccess
from holdback.core.cache import digest
from holdback.core.words import layer_ranges, name_layers
from holdback.decide import policy
from holdback.decide.assessment import Assessment
from holdback.decide.attack_results import AttackResult
from holdback.decide.engine.testbed import Testbed
from holdback.defences.defence import Defence, PrivateLayers
from holdback.defences.hardened import compare_with_base, nearest
from holdback.defences.records import BaseEquality
from holdback.model.alignment import Alignment, align
from holdback.model.base_models import BaseModel

_LONGEST_RANGES_IN_NAME = 150
"""A file name holds 255 bytes."""


class Release:
    def __init__(self, testbed: Testbed, defence: Defence) -> None:
        self.defence = defence
        self.public = defence.public(testbed.victim.weights)
        self._testbed = testbed
        self._alignments: dict[BaseModel, Alignment] = {}
        self._equalities: dict[BaseModel, BaseEquality] = {}

    @property
    def is_control(self) -> bool:
        """In the control nothing is published, not even the embedding and the head."""
        return not self.public.has_shell

    @property
    def defence_name(self) -> str | None:
        """None if the private layers are the only defence."""
        if isinstance(self.defence, PrivateLayers):
            return None
        if self.defence.strength is None:
            return self.defence.name
        return f"{self.defence.name} at {self.defence.strength:g}"

    @property
    def label(self) -> str:
        private = "everything" if self.is_control else name_layers(self.public.private)
        return f"{private} private and {self.defence_name}" if self.defence_name else f"{private} private"

    @property
    def folder(self) -> str:
        """Of its work in the cache, and of its saved surrogates."""
        ranges = "everything" if self.is_control else layer_ranges(self.public.private)
        if len(ranges) >= _LONGEST_RANGES_IN_NAME:
            ranges = digest(ranges)
        return f"private-{ranges}-{self.defence.name}" if self.defence_name else f"private-{ranges}"

    @property
    def bases(self) -> Sequence[BaseModel]:
        """The control has none, since it compares training from nothing with itself."""
        return () if self.is_control else self._testbed.bases.usable

    @property
    def gives_boundary(self) -> bool:
        """Whether a customer sees the hidden states that the private layers hand on."""
        return self._testbed.is_split and bool(self.defence.exposed())

    def access(self, base: BaseModel | None = None, seed: int = 0) -> AttackerAccess:
        aligned_base = self.alignment(base).reference if base else None
        return AttackerAccess(self.public, aligned_base, self.gives_boundary, seed)

    def assess(self, attacks: Sequence[AttackResult]) -> Assessment:
        testbed = self._testbed
        return policy.assess_attacks(self.threat, attacks, testbed.conditions, self.equality, testbed.bases.ancestry)

    @property
    def threat(self) -> policy.ThreatModel:
        testbed = self._testbed
        return policy.ThreatModel(
            deployment="split" if testbed.is_split else "hosted",
            fingerprint=testbed.victim.summary.fingerprint,
            private_layers=None if self.is_control else self.public.private,
            outputs=testbed.options.outputs,
            base=testbed.bases.status,
            defence=self.defence_name,
            beyond_answers=True,
        )

    @property
    def equality(self) -> BaseEquality | None:
        """With the nearest base. It compares the model's files, so it is None if the defence publishes others."""
        weights = self._testbed.victim.weights
        if self.defence.deployed(weights) is not weights:
            return None
        return nearest(self.equality_with(base) for base in self.bases)

    def equality_with(self, base: BaseModel) -> BaseEquality:
        if base not in self._equalities:
            self._equalities[base] = compare_with_base(self._testbed.victim, base.model, self.public.private)
        return self._equalities[base]

    def alignment(self, base: BaseModel) -> Alignment:
        if base not in self._alignments:
            self._testbed.progress.note(f"Aligning the published weights with {base.name}")
            published = [index for index in range(self.public.architecture.depth) if index not in self.public.private]
            self._alignments[base] = align(self.public, base.weights, published)
        return self._alignments[base]
