"""The defence `marked`: a customer's mark on the boundary, and the test of each copy for it."""

from collections.abc import Sequence

import torch

from holdback.core.errors import InputError
from holdback.defences.defence import DEFENCES, Defence
from holdback.defences.records import TraceRecord
from holdback.model.batches import Row
from holdback.model.opening import Model
from holdback.model.stitching import StitchedModel
from holdback.trace.marks.evidence import BehaviourTests, Runner, corrected, z_scores
from holdback.trace.marks.patterns import (
    CALIBRATION_TOKENS,
    BoundaryMark,
    Pattern,
    Secret,
    built_in_rows,
    calibrate_boundary,
    first_tokens,
    token_features,
)
from holdback.trace.match.result import FOUND_BELOW
from holdback.trace.options import EVIDENCE_TOKENS, MARK_KL


@DEFENCES.register
class MarkedBoundary(Defence):
    name = "marked"
    description = "adds a customer's mark to the boundary, as `serve` can; its strength is the KL that it may cost"
    default_strength = MARK_KL
    needs_customer = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._secret = Secret.from_environment()
        self._customer = self.customer or "customer"
        self._pattern = Pattern(self._secret, self._customer)

    def prepare(self, victim: Model, rows: Sequence[Row]) -> None:
        if not (exposed := self.exposed()):
            raise InputError(
                "With these private layers there is no boundary to mark", "Name some, such as --private 0."
            )
        self._victim = victim
        self._rows = first_tokens([*rows, *built_in_rows(victim, EVIDENCE_TOKENS)], EVIDENCE_TOKENS)
        features = token_features(self._secret, victim.parts.shell(victim.weights).get_input_embeddings().weight)
        # The marks of several boundaries may add up in step.
        budget = (self.strength or MARK_KL) / len(exposed) ** 2
        sample = first_tokens(self._rows, CALIBRATION_TOKENS)
        sizes = {at: calibrate_boundary(victim.weights, victim.parts, at, sample, budget).strength for at in exposed}
        self._marks = {layer: BoundaryMark(self._pattern, features, size) for layer, size in sizes.items()}

    def perturb(self, layer: int, states: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return self._marks[layer](states, ids)

    def examine(self, surrogate: StitchedModel) -> Sequence[TraceRecord]:
        """The p-values are corrected as `match` corrects them for one customer when it is not told the boundary."""
        victim = self._victim
        copy = Runner(surrogate)
        owner = BehaviourTests(Runner(StitchedModel.whole(victim.weights)), self._secret, self.exposed(), {})
        tests = owner.of(self._rows, copy, copy)
        comparisons = 2 * victim.architecture.depth
        scores = list(zip(tests, z_scores(tests, self._pattern), strict=True))

        def record(source: str) -> TraceRecord:
            z = max(score for test, score in scores if test.source == source)
            p_value = corrected(z, comparisons)
            return TraceRecord(test=source, customer=self._customer, z=z, p_value=p_value, found=p_value < FOUND_BELOW)

        return [record("states"), record("outputs")]

    def secret_digest(self) -> str:
        return self._pattern.identity
