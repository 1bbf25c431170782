"""One pass over the owner's matrices and a suspect's, which gathers the evidence of origin and of a weight mark."""

import functools
import statistics
from collections.abc import Sequence

from holdback.auditing.served import tokens_of
from holdback.core.progress import Progress
from holdback.trace.marks.evidence import SAMPLED_WEIGHTS, Term, sampled_rows, weight_term
from holdback.trace.marks.patterns import Secret
from holdback.trace.marks.weights import layer_matrices
from holdback.trace.match.ancestors import Ancestors, ancestor_layer
from holdback.trace.match.decision import RELATED, RESIZED_EMBEDDING, UNRELATED, WeightEvidence
from holdback.trace.match.lineage import Descent, cosine
from holdback.trace.match.pairing import (
    MatricesOf,
    Pair,
    Place,
    as_matrix,
    embedding_fit,
    ends_of,
    pair_up,
    places_in,
    shared_tokens,
)
from holdback.trace.match.result import Lineage
from holdback.trace.match.suspect import Suspect

_END_TOKENS = 4096


class WeightComparison:
    def __init__(self, suspect: Suspect, ancestors: Ancestors, secret: Secret | None, progress: Progress) -> None:
        self._suspect, self._owner, self._ancestors = suspect, suspect.owner, ancestors
        self._places = places_in(self._owner.architecture)
        self._compared: list[Place] = []
        self._found: list[Place] = []
        self._similarities: list[float] = []
        self._rearranged = 0
        self._has_more_matrices = suspect.matrices.depth > self._owner.architecture.depth
        self._descents = [Descent() for _ in ancestors.usable]
        self._ancestor_layer = functools.lru_cache(len(ancestors.usable))(ancestor_layer)
        markable = layer_matrices(self._owner.weights)
        self._markable = {(matrix.layer, matrix.name): matrix for matrix in markable}
        self._marked_rows = sampled_rows(secret, markable, SAMPLED_WEIGHTS) if secret else {}
        self.mark_terms: list[Term] = []

        aligned = MatricesOf(suspect.aligned) if suspect.aligned else None
        with progress.bar("Comparing the weights", len(self._places)) as advance:
            for pair in pair_up(MatricesOf(self._owner.weights), self._places, suspect.matrices, aligned):
                self._add(pair)
                advance(1)
        if self._undone:
            for descent in self._descents:
                descent.drop_misaligned()
        if self._found and ancestors.usable:
            self._add_ends()

    def evidence(self) -> WeightEvidence:
        ancestors, suspect = self._ancestors, self._suspect
        controls = [
            descent.as_control(base.name, public=base.is_public)
            for base, descent in zip(ancestors.usable, self._descents, strict=True)
        ]
        if ancestors.untuned_from:
            controls.insert(0, ancestors.untuned_from)
        is_alike = self._similarity is not None and self._similarity >= RELATED
        return WeightEvidence(
            similarity=self._similarity,
            highest_similarity=max(self._similarities, default=None),
            share_compared=self._share(self._compared),
            share_found=self._share(self._found),
            has_more_matrices=self._has_more_matrices,
            same_width=suspect.matrices.width == self._owner.architecture.width,
            embedding_is_unrelated=self._embedding_is_unrelated(),
            # It takes another pass over both models, so it is tested only where it can decide.
            is_exact_copy=is_alike and ancestors.ancestry != "known" and suspect.equals_the_owner(),
            ancestry=ancestors.ancestry,
            controls=tuple(controls),
            base_is_assumed=suspect.base_is_assumed,
            has_other_models=bool(suspect.other_models),
        )

    def lineage(self) -> Lineage:
        missing = set(self._places) - set(self._found)
        return Lineage(
            undone=self._undone,
            matrices=len(self._similarities),
            similarity=self._similarity,
            share_compared=self._share(self._compared),
            share_found=self._share(self._found),
            not_found=tuple(sorted({place.name for place in missing})),
            rearranged=self._rearranged,
            embedding_fit=self._embedding_fit,
        )

    def _add(self, pair: Pair) -> None:
        place, own, theirs = pair.place, pair.own, pair.theirs
        self._compared.append(place)
        self._has_more_matrices |= pair.among_others
        if theirs is None:
            return
        similarity = cosine(own, theirs)
        self._similarities.append(similarity)
        matrix = self._markable.get((place.layer, place.name))
        if matrix and self._marked_rows:
            self.mark_terms.append(weight_term(matrix, self._marked_rows[matrix], own, theirs))
        if similarity < UNRELATED:
            return
        self._found.append(place)
        self._rearranged += pair.rearranged
        for base, descent in zip(self._ancestors.usable, self._descents, strict=True):
            tensor = self._ancestor_layer(base, place.layer).get(place.name)
            if tensor is not None and tensor.numel() == place.size:
                before = as_matrix(tensor, self._owner.architecture.width)
                if before.shape == own.shape:
                    descent.add(own, theirs, before)

    def _add_ends(self) -> None:
        """The embedding and the head, on some of the tokens that the two models share."""
        suspect, own_tokens = self._suspect, tokens_of(self._owner.tokenizer)
        size = self._owner.architecture.vocabulary_size
        shared = shared_tokens(own_tokens[:size], suspect.tokens or own_tokens)
        their_ends = ends_of(suspect.weights) if suspect.weights else [suspect.matrices.embedding()]
        versions = [(their_ends, shared)]
        if suspect.aligned:
            in_place = {own: own for own in shared}
            versions.append((ends_of(suspect.aligned), in_place if suspect.is_renumbered else shared))
        own_ends = ends_of(self._owner.weights)
        for base, descent in zip(self._ancestors.usable, self._descents, strict=True):
            base_ends = ends_of(base.weights)
            for ends, ids in versions:
                for own, theirs, before in zip(own_ends, ends, base_ends, strict=False):
                    rows = [row for row, their_row in ids.items() if their_row < len(theirs) and row < len(before)]
                    if rows and own.shape[1] == theirs.shape[1] == before.shape[1]:
                        rows = rows[:: -(-len(rows) // _END_TOKENS)]
                        descent.add_end(own[rows], theirs[[ids[row] for row in rows]], before[rows])

    def _share(self, places: Sequence[Place]) -> float:
        return sum(place.size for place in places) / max(1, sum(place.size for place in self._places))

    @property
    def _similarity(self) -> float | None:
        return statistics.median(self._similarities) if self._similarities else None

    @property
    def _undone(self) -> tuple[str, ...]:
        alignment = self._suspect.alignment
        return alignment.changes if alignment and alignment.outcome == "aligned" else ()

    def _embedding_is_unrelated(self) -> bool:
        if alignment := self._suspect.alignment:
            return alignment.outcome == "unrelated"
        return self._embedding_fit is not None and self._embedding_fit < RESIZED_EMBEDDING

    @functools.cached_property
    def _embedding_fit(self) -> float | None:
        suspect = self._suspect
        if suspect.alignment:
            return None
        own = MatricesOf(self._owner.weights).embedding()
        return embedding_fit(own, tokens_of(self._owner.tokenizer), suspect.matrices.embedding(), suspect.tokens)
